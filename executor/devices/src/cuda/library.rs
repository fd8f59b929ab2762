//! NVIDIA's driver, loaded at run time by the name that the driver's package gives it.
//!
//! The bindings' own loader tries `libcuda.so` first. That name is for linking, and the toolkit's
//! `stubs` folder has a file of it whose every function fails. So the bindings give only the types of
//! the functions, and their addresses come from here.

use crate::{Error, Result};
use cudarc::driver::sys::CUresult;
use libloading::Library;
use std::ffi::c_void;
use std::sync::{LazyLock, OnceLock};

const NAME: &str = "libcuda.so.1";

/// The type of one of the bindings' functions.
pub(super) trait Binding {
    /// The same, as the library exports it.
    type Exported: Copy;
}

macro_rules! bindings {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Binding for unsafe fn($first, $($rest),*) -> CUresult {
            type Exported = unsafe extern "C" fn($first, $($rest),*) -> CUresult;
        }
        bindings!($($rest)*);
    };
}

bindings!(A B C D E F G H I J K);

fn library() -> Result<&'static Library> {
    // SAFETY: loading the driver runs only its own initialisers.
    static LOADED: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(NAME) }.ok());
    LOADED.as_ref().ok_or_else(|| {
        Error::device(format!(
            "cannot load NVIDIA's driver ({NAME}); install one for CUDA 12.8 or newer"
        ))
    })
}

/// One of the driver's functions, which is looked up at its first call.
pub(super) struct Symbol(&'static str, OnceLock<Result<usize>>);

impl Symbol {
    pub const fn new(name: &'static str) -> Symbol {
        Symbol(name, OnceLock::new())
    }

    /// # Safety
    /// `_binding` is the bindings' function of the same name.
    #[inline]
    pub unsafe fn typed_as<F: Binding>(&self, _binding: F) -> Result<F::Exported> {
        let find = || {
            // SAFETY: the address is only passed on.
            let found = unsafe { library()?.get::<*const c_void>(self.0) };
            let lacks = |_| Error::device(format!("NVIDIA's driver ({NAME}) lacks {}", self.0));
            found.map(|address| *address as usize).map_err(lacks)
        };
        let address = self.1.get_or_init(find).as_ref().map_err(Error::clone)?;
        // SAFETY: as the caller promises, and the library is never unloaded.
        Ok(unsafe { std::mem::transmute_copy(address) })
    }
}
