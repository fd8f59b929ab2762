//! Compiles the kernel for NVIDIA GPUs. It needs NVRTC, but no GPU.

use crate::device::cache::cached;
use crate::{Error, Result};
use cudarc::nvrtc::{result, sys};
use msccl_kernels::KernelSpec;
use std::ffi::{CStr, CString};

pub(crate) fn version() -> Result<String> {
    // SAFETY: loading NVRTC runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::device(
            "cannot load NVRTC (libnvrtc.so); install the CUDA toolkit or `pip install \
             nvidia-cuda-nvrtc`, and put its lib folder on LD_LIBRARY_PATH",
        ));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(Error::device)?;
    Ok(format!("NVRTC {major}.{minor}"))
}

/// `arch` is as `sm_90`.
pub(crate) fn compile(spec: &KernelSpec, arch: &str) -> Result<Vec<u8>> {
    let source = spec.source();
    // A fused multiply-add would round differently from the CPU.
    let options = [&format!("-arch={arch}"), "-std=c++17", "--fmad=false", "-default-device"];
    cached(&[&version()?, &options.join(" "), &source], || Program::new(&source)?.compile(&options))
}

struct Program {
    handle: sys::nvrtcProgram,
    _source: CString,
}

impl Program {
    fn new(source: &str) -> Result<Self> {
        let source = CString::new(source).map_err(Error::device)?;
        let handle = result::create_program(&source, Some(c"msccl.cu")).map_err(Error::device)?;
        Ok(Program { handle, _source: source })
    }

    fn compile(&self, options: &[&str]) -> Result<Vec<u8>> {
        // SAFETY: the program is live, the log ends in a zero, and the image has the size asked for.
        unsafe {
            if let Err(error) = result::compile_program(self.handle, options) {
                let log = result::get_program_log(self.handle).map_err(Error::device)?;
                let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
                return Err(Error::device(format!("cannot compile the kernel: {error}\n{log}")));
            }
            let mut bytes = 0;
            sys::nvrtcGetCUBINSize(self.handle, &mut bytes).result().map_err(Error::device)?;
            let mut image = vec![0u8; bytes];
            sys::nvrtcGetCUBIN(self.handle, image.as_mut_ptr().cast())
                .result()
                .map_err(Error::device)?;
            Ok(image)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this owns the program.
        let _ = unsafe { result::destroy_program(self.handle) };
    }
}
