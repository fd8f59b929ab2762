//! The HIP runtime, loaded at run time so that one build serves machines with and without it.

use super::sys::*;
use crate::toolchain::rocm;
use crate::{Error, Result};
use libloading::os::unix::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulonglong, c_void};
use std::sync::OnceLock;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// A function is `None` if the runtime is older than it.
        #[allow(non_snake_case)]
        pub(super) struct Runtime {
            $(pub $name: Option<unsafe extern "C" fn($($argument),*) -> $result>,)*
        }

        impl Runtime {
            fn of(library: &'static Library) -> Runtime {
                // SAFETY: these are the functions' types, and the library is never unloaded.
                unsafe { Runtime { $($name: library.get(stringify!($name)).ok().map(|it| *it),)* } }
            }
        }
    };
}

include!("functions.rs");

/// A failure is not remembered, since the application may load its own runtime later.
pub(super) fn runtime() -> Result<&'static Runtime> {
    static LOADED: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = LOADED.get() {
        return Ok(runtime);
    }
    let library = rocm::open(rocm::RUNTIME).map_err(|cause| {
        Error::device(format!(
            "cannot load the HIP runtime ({cause}); install ROCm or PyTorch for ROCm, or name \
             ROCm's folder in ROCM_PATH"
        ))
    })?;
    Ok(LOADED.get_or_init(|| Runtime::of(library)))
}

pub(super) fn lacks(function: &str) -> Error {
    Error::device(format!("the HIP runtime lacks {function}; install a newer ROCm"))
}

impl Runtime {
    /// Makes a call, and gives its code.
    ///
    /// The runtime keeps each thread's last error, and from HIP 7 on even through calls that succeed.
    /// An application would take our failure for its own, so that is cleared. But if the application
    /// has an error that it has yet to ask for, nothing is cleared, or it would never learn of it.
    pub fn sparing_last_error(&self, call: impl FnOnce() -> hipError_t) -> hipError_t {
        // SAFETY: neither function takes an argument.
        let ask =
            |function: Option<unsafe extern "C" fn() -> _>| function.map(|it| unsafe { it() });
        let earlier = ask(self.hipPeekAtLastError);
        let code = call();
        if code != hipSuccess && earlier == Some(hipSuccess) {
            ask(self.hipGetLastError);
        }
        code
    }

    pub fn failure(&self, function: &str, code: hipError_t) -> Error {
        // SAFETY: the name is a static string, even for a code that the runtime does not know.
        let name = self.hipGetErrorName.map(|it| unsafe { CStr::from_ptr(it(code)) });
        let name = name.map_or(code.to_string().into(), CStr::to_string_lossy);
        Error::device(format!("{function} failed with {name}"))
    }
}
