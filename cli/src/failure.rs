//! How a command fails, and the exit status that says so.

use crate::output;
use msccl::{Error, Rejection};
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
    Rejected(Rejection),
    /// The command has already said why it ends with this status.
    Reported(u8),
}

impl Failure {
    pub fn status(&self) -> u8 {
        match self {
            Failure::Failed(_) | Failure::Rejected(_) => 1,
            Failure::Usage(_) => 2,
            Failure::Reported(status) => *status,
        }
    }

    /// Tells the user on standard error, and gives the exit status.
    pub fn report(&self) -> u8 {
        match self {
            Failure::Failed(message) | Failure::Usage(message) => {
                output::note(format_args!("error: {message}"));
            }
            Failure::Rejected(rejection) => output::diagnostics(&rejection.diagnostics()),
            Failure::Reported(_) => {}
        }
        self.status()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Rejected(rejection) => Failure::Rejected(rejection),
            Error::Failed(message) => Failure::Failed(message),
            other => Failure::Usage(other.to_string()),
        }
    }
}

impl From<SelectError> for Failure {
    fn from(error: SelectError) -> Self {
        Error::from(error).into()
    }
}
