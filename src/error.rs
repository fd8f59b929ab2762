//! How a call of this crate fails.

use crate::Diagnostic;
use msccl_algorithms::LoadError;
use msccl_compiler::Sources;
use msccl_selection::SelectError;
use std::{fmt, io};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call of this crate has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A schedule is at fault, or cannot be written in the form or format that was asked for.
    #[error("{0}")]
    Rejected(Rejection),
    /// A file could not be read.
    #[error("cannot read `{path}`: {cause}")]
    Unreadable {
        /// The path as it was given.
        path: String,
        /// What the system said.
        cause: io::Error,
    },
    /// An argument, a variable or a file other than a schedule is not valid.
    #[error("{0}")]
    Usage(String),
    /// The request is valid, and could not be carried out, as for lack of memory.
    #[error("{0}")]
    Failed(String),
}

/// Why a schedule was rejected. `Display` gives a line for each error, with its place.
#[derive(Clone)]
pub struct Rejection(pub(crate) Box<msccl_algorithms::Rejection>);

impl Rejection {
    /// The faults that were found: at least one error, and any warnings.
    pub fn diagnostics(&self) -> Vec<Diagnostic> {
        Diagnostic::all(&self.0.diagnostics, &self.0.sources)
    }

    #[doc(hidden)]
    pub fn diagnostics_with_spans(&self) -> (&[msccl_compiler::Diagnostic], &Sources) {
        (&self.0.diagnostics, &self.0.sources)
    }

    /// As [`Schedule::files`](crate::Schedule::files).
    pub fn files(&self) -> impl Iterator<Item = &str> {
        crate::source::files_among(&self.0.sources)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `unwrap` shows this, so it has the faults and not the whole program.
impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.diagnostics().iter().try_for_each(|diagnostic| write!(f, "\n{diagnostic}"))
    }
}

impl Error {
    #[doc(hidden)]
    pub fn rejected(diagnostics: Vec<msccl_compiler::Diagnostic>, sources: &Sources) -> Error {
        let sources = sources.clone();
        let rejection = msccl_algorithms::Rejection { diagnostics, sources, program: None };
        Error::Rejected(Rejection(Box::new(rejection)))
    }
}

#[doc(hidden)]
impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Rejected(rejection) => Error::Rejected(Rejection(rejection)),
            LoadError::Unreadable { path, cause } => Error::Unreadable { path, cause },
            LoadError::Usage(message) => Error::Usage(message),
        }
    }
}

#[doc(hidden)]
impl From<SelectError> for Error {
    fn from(error: SelectError) -> Self {
        match error {
            SelectError::Load { cause: cause @ LoadError::Rejected(_), .. } => cause.into(),
            SelectError::Compile(message) => Error::Failed(message),
            other => Error::Usage(other.to_string()),
        }
    }
}
