//! How a command fails, and the exit status that says so.

use crate::{output, report};
use msccl_algorithms::LoadError;
use msccl_selection::SelectError;

pub const EXIT_STATUS: &str = "Exit status: 0 success; 1 a schedule was rejected, a result was \
    wrong or a run failed; 2 wrong usage or an unreadable file.";

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// A result was wrong or a run failed.
    Failed(String),
    /// Wrong usage, or a file that cannot be read or written.
    Usage(String),
    Load(LoadError),
    /// The command has already said why it ends with this status.
    Reported(u8),
}

impl Failure {
    pub fn status(&self) -> u8 {
        match self {
            Failure::Failed(_) | Failure::Load(LoadError::Rejected(_)) => 1,
            Failure::Usage(_) | Failure::Load(_) => 2,
            Failure::Reported(status) => *status,
        }
    }

    /// Tells the user on standard error, and gives the exit status.
    pub fn report(&self) -> u8 {
        match self {
            Failure::Failed(message) | Failure::Usage(message) => {
                output::note(format_args!("error: {message}"));
            }
            Failure::Load(LoadError::Rejected(it)) => report::show(&it.diagnostics, &it.sources),
            Failure::Load(error) => output::note(format_args!("error: {error}")),
            Failure::Reported(_) => {}
        }
        self.status()
    }
}

impl From<LoadError> for Failure {
    fn from(error: LoadError) -> Self {
        Failure::Load(error)
    }
}

impl From<SelectError> for Failure {
    fn from(error: SelectError) -> Self {
        match error {
            SelectError::Load { cause: cause @ LoadError::Rejected(_), .. } => Failure::Load(cause),
            SelectError::Compile(message) => Failure::Failed(message),
            other => Failure::Usage(other.to_string()),
        }
    }
}
