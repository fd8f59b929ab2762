//! Compiles the kernel for a GPU that need not be present: for the back ends, and for `msccl kernel`
//! and `doctor`. All go through [`Compiler`], so a cache that one fills is found by the others.

mod arch;
mod clang;
#[cfg(test)]
mod ordering;
mod rtc;
mod usage;

#[cfg(feature = "hip")]
pub(crate) use arch::AmdGpu;
pub use arch::Arch;
pub use msccl_base::cache::private_directory as cache_directory;
pub use usage::Usage;

use clang::Clang;
use msccl_base::{Error, Result, cache};
use msccl_kernels::{KernelSpec, Routine};
use rtc::Rtc;
use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Copy)]
enum Tool {
    Rtc(&'static Rtc),
    Clang(&'static Clang),
}

/// A compiler, set up for one architecture.
#[derive(Clone, Copy)]
pub struct Compiler {
    tool: Tool,
    arch: Arch,
}

/// The module for one type and op.
pub struct Kernel {
    /// A cubin, or an AMD code object.
    pub image: Vec<u8>,
    pub routines: Vec<Usage>,
}

impl Compiler {
    /// NVRTC for NVIDIA. For AMD it is hipRTC, or clang if there is none that knows the GPU.
    pub fn find(arch: Arch) -> Result<Compiler> {
        let tool = match arch {
            Arch::Nvidia(_) => Rtc::nvrtc().map(Tool::Rtc).ok_or_else(|| {
                Error::device(
                    "cannot find NVRTC (libnvrtc.so); install the CUDA toolkit, or `pip install \
                     nvidia-cuda-nvrtc`",
                )
            }),
            Arch::Amd(gpu) => {
                // Asked for a GPU that is newer than itself, hipRTC crashes.
                let hiprtc = Rtc::hiprtc().filter(|it| !it.is_older_than(gpu.least_rocm));
                let clang = || Clang::find().filter(|it| it.major >= gpu.least_clang);
                let (major, minor) = gpu.least_rocm;
                hiprtc.map(Tool::Rtc).or_else(|| clang().map(Tool::Clang)).ok_or_else(|| {
                    Error::device(format!(
                        "cannot find a compiler for {arch}; install hipRTC (libhiprtc.so) of ROCm \
                         {major}.{minor} or newer, or clang and lld {} or newer",
                        gpu.least_clang
                    ))
                })
            }
        };
        Ok(Compiler { tool: tool?, arch })
    }

    /// Compiles afresh, and leaves the cache alone.
    pub fn compile(&self, spec: &KernelSpec) -> Result<Kernel> {
        self.kernel(&self.run(&self.source(spec))?)
    }

    /// Makes sure that the cache has the module that a call of this type and op loads, and gives
    /// its entry's path.
    pub fn precompile(&self, spec: &KernelSpec) -> Result<(Kernel, PathBuf)> {
        let source = self.source(spec);
        let (output, path) = cache::kept(&[&self.identity(), &source], || self.run(&source))?;
        Ok((self.kernel(&output)?, path))
    }

    /// What a back end loads.
    pub(crate) fn image(&self, spec: &KernelSpec) -> Result<Vec<u8>> {
        let source = self.source(spec);
        let output = cache::cached(&[&self.identity(), &source], || self.run(&source))?;
        Ok(split(&output).1.to_vec())
    }

    fn source(&self, spec: &KernelSpec) -> String {
        self.enclosed(spec.in_flavour(self.arch.fp8()).source())
    }

    fn enclosed(&self, source: String) -> String {
        match self.arch {
            Arch::Nvidia(_) => source,
            // hipRTC puts a prelude before it, whose global names differ in each release.
            Arch::Amd(_) => format!("namespace msccl {{\n{source}}}\n"),
        }
    }

    /// Neither vendor's may fuse a multiply and an add, which would round unlike the CPU.
    fn options(&self) -> Vec<String> {
        let arch = self.arch;
        let common = match arch {
            Arch::Nvidia(_) => format!("-arch={arch} --fmad=false -default-device -Xptxas=-v"),
            Arch::Amd(_) => format!(
                "--offload-arch={arch} -O3 -ffp-contract=off -Rpass-analysis=kernel-resource-usage"
            ),
        };
        let own = match self.tool {
            Tool::Rtc(rtc) => rtc.options,
            Tool::Clang(_) => clang::OPTIONS,
        };
        format!("-std=c++17 {common} {own}").split_whitespace().map(str::to_owned).collect()
    }

    /// All that an image depends on, but the source.
    fn identity(&self) -> String {
        let build = match self.tool {
            Tool::Rtc(rtc) => &rtc.build,
            Tool::Clang(clang) => &clang.build,
        };
        format!("{self} {build} {}", self.options().join(" "))
    }

    /// Gives the log, a zero and the image, so that the cache keeps both.
    fn run(&self, source: &str) -> Result<Vec<u8>> {
        let (log, image) = match self.tool {
            Tool::Rtc(rtc) => rtc.compile(source, &self.options()),
            Tool::Clang(clang) => clang.compile(source, &self.options()),
        }?;
        let arch = self.arch;
        let failed = || format!("{self} cannot compile the kernel for {arch}:\n{}", log.trim_end());
        let image = image.ok_or_else(|| Error::device(failed()))?;
        Ok([log.replace('\0', "").as_bytes(), &[0], &image].concat())
    }

    fn kernel(&self, output: &[u8]) -> Result<Kernel> {
        let (log, image) = split(output);
        let log = String::from_utf8_lossy(log);
        let usage = |routine: Routine| {
            Usage::from_log(self.arch, routine, &log).ok_or_else(|| {
                Error::device(format!("{self} reported no registers for {}", routine.symbol()))
            })
        };
        let routines = Routine::ALL.into_iter().map(usage).collect::<Result<_>>()?;
        Ok(Kernel { image: image.to_vec(), routines })
    }
}

fn split(output: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = output.splitn(2, |&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// Its name and version.
impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.tool {
            Tool::Rtc(rtc) => &rtc.name,
            Tool::Clang(clang) => &clang.name,
        })
    }
}
