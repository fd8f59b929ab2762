//! Result codes, the last error, and the guard around every entry point.

use crate::comm::Handle;
use crate::group;
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_executor::internal::log_warning;
use msccl_executor::{Error, ErrorKind};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

/// The release of NCCL whose interface this is: 2.32.7.
const VERSION: c_int = 23207;

/// `ncclResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum Status {
    Success = 0,
    Device = 1,
    System = 2,
    Internal = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    Remote = 6,
    InProgress = 7,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    message: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: Status, message: impl fmt::Display) -> Self {
        Failure { status, message: message.to_string() }
    }

    pub fn argument(message: impl fmt::Display) -> Self {
        Self::new(Status::InvalidArgument, message)
    }

    pub fn usage(message: impl fmt::Display) -> Self {
        Self::new(Status::InvalidUsage, message)
    }

    /// Makes this the last error.
    pub fn remember(&self) {
        lock(LAST_ERROR.get()).clone_from(&self.message);
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidArgument => Status::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Aborted => Status::InvalidUsage,
            ErrorKind::Device => Status::Device,
            ErrorKind::System => Status::System,
            ErrorKind::Remote => Status::Remote,
            _ => Status::Internal,
        };
        Failure::new(status, error)
    }
}

/// One for the process, as in NCCL: frameworks often ask from another thread than the one that failed.
static LAST_ERROR: PerProcess<Mutex<String>> = PerProcess::new();

/// Runs the body of the entry point `name`.
#[inline]
pub fn entry(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    entry_with_status(name, || body().map(|()| Status::Success))
}

/// For an entry point that may leave work in progress.
#[inline]
pub fn entry_with_status(name: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    without_panic(body).unwrap_or_else(|failure| report(name, failure))
}

#[inline]
pub fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Failure::new(Status::Internal, format_args!("a fault in msccl itself: {text}")))
    })
}

#[cold]
fn report(name: &str, cause: Failure) -> Status {
    let failure = Failure::new(cause.status, format_args!("{name}: {cause}"));
    failure.remember();
    log_warning(&failure);
    group::spoil(failure);
    cause.status
}

/// Where the caller wants a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::argument(format_args!("`{name}` is null")))
}

pub fn unsigned(value: c_int, name: &str) -> Result<usize> {
    value.try_into().map_err(|_| Failure::argument(format_args!("`{name}` is {value}, below 0")))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<c_int>) -> Status {
    entry("ncclGetVersion", || {
        required(version, "version")?.write(VERSION);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(result: c_int) -> *const c_char {
    let text = match result {
        0 => c"no error",
        1 => c"the GPU's driver or compiler failed (NCCL_DEBUG=WARN says more)",
        2 => c"a system call failed (NCCL_DEBUG=WARN says more)",
        3 => c"internal error in msccl (NCCL_DEBUG=WARN says more)",
        4 => c"invalid argument (NCCL_DEBUG=WARN says more)",
        5 => c"invalid usage (NCCL_DEBUG=WARN says more)",
        6 => c"another rank failed or did not answer (NCCL_DEBUG=WARN says more)",
        7 => c"in progress",
        8 => c"timed out",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

/// The text is the calling thread's own copy, so a later error elsewhere cannot free it.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: Handle) -> *const c_char {
    thread_local!(static COPY: RefCell<CString> = RefCell::default());
    let text = CString::new(lock(LAST_ERROR.get()).replace('\0', " ")).unwrap_or_default();
    let keep = |copy: &RefCell<CString>| {
        copy.replace(text);
        copy.borrow().as_ptr()
    };
    COPY.try_with(keep).unwrap_or(c"".as_ptr())
}

/// Each new communicator reads the log's variables afresh, so there is nothing to reset.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        extern "C" fn faulty(index: usize) -> Status {
            entry("faulty", || [Ok(())][index].clone())
        }
        assert!(matches!(faulty(1), Status::Internal));
        let message = lock(LAST_ERROR.get()).clone();
        assert!(message.starts_with("faulty: a fault in msccl itself: index out"), "{message}");
    }
}
