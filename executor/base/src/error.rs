//! The executor's one error type.

use std::fmt;

/// The result of the executor's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum ErrorKind {
    /// An argument of this call.
    InvalidArgument,
    /// A setting, a schedule, or calls that do not fit together.
    InvalidUsage,
    /// The GPU's driver or compiler.
    Device,
    /// The operating system.
    System,
    /// A peer that died or did not answer in time.
    Remote,
    /// The communicator was aborted.
    Aborted,
}

/// Why a call of the executor has failed. `Display` gives the message.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[warn(missing_docs)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

#[warn(missing_docs)]
impl Error {
    /// Whose fault it is, which also decides the `ncclResult_t` of the C interface.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error of this kind, with this message.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Error { kind, message: message.to_string() }
    }

    /// An error of the kind [`ErrorKind::InvalidArgument`].
    pub fn argument(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// An error of the kind [`ErrorKind::InvalidUsage`].
    pub fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    /// An error of the kind [`ErrorKind::Device`].
    pub fn device(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    /// An error of the kind [`ErrorKind::Remote`].
    pub fn remote(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Remote, message)
    }

    /// For `map_err`: turns an I/O error into one of the kind [`ErrorKind::System`], which reads "cannot
    /// `action`: cause".
    pub fn system(action: impl fmt::Display) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::new(ErrorKind::System, format!("cannot {action}: {cause}"))
    }
}

/// No state here is left half-changed by a panic, so a poisoned lock is still good.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
