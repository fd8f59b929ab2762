//! Compiles the kernel for a GPU that need not be present: for the back ends, and for `msccl kernel`
//! and `doctor`. All go through [`Compiler`], so a cache that one fills is found by the others.

mod arch;
mod clang;
mod nvrtc;
#[cfg(test)]
mod ordering;
mod python;
pub(crate) mod rocm;
mod rtc;
mod usage;

pub use arch::Arch;
pub(crate) use arch::{AmdGpu, Family};
pub use msccl_base::cache::private_directory as cache_directory;
pub use usage::Usage;

use clang::Clang;
use msccl_base::{Error, Result, cache, parts};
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
    /// Cubins or AMD code objects: one for all routines, or one for each.
    pub images: Vec<Vec<u8>>,
    pub routines: Vec<Usage>,
}

impl Compiler {
    /// For a GPU that may be another machine's. It is the compiler that a job on this one would use,
    /// or else any that knows the GPU.
    pub fn find(arch: Arch) -> Result<Compiler> {
        Compiler::for_this_driver(arch).or_else(|_| Compiler::suiting(arch, None))
    }

    /// One whose images this machine's driver loads, if it has a driver.
    pub fn for_this_driver(arch: Arch) -> Result<Compiler> {
        let is_nvidia = matches!(arch, Arch::Nvidia(_));
        Compiler::suiting(arch, is_nvidia.then(crate::cuda::version).and_then(Result::ok))
    }

    /// NVRTC for NVIDIA. For AMD it is hipRTC, or clang if there is none that knows the GPU.
    fn suiting(arch: Arch, cuda_driver: Option<(u32, u32)>) -> Result<Compiler> {
        let tool = match arch {
            Arch::Nvidia(capability) => nvrtc::find(capability, cuda_driver).map(Tool::Rtc),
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

    /// Compiles afresh into one image, and leaves the cache alone.
    pub fn compile(&self, spec: &KernelSpec) -> Result<Kernel> {
        self.kernel(&self.run_each(&[self.source(spec, &Routine::ALL)])?)
    }

    /// Makes sure that the cache has the module that a call of this type and op loads, and gives
    /// its entry's path.
    pub fn precompile(&self, spec: &KernelSpec) -> Result<(Kernel, PathBuf)> {
        let key = [&*self.identity(), &self.source(spec, &Routine::ALL)];
        let (output, path) = cache::kept(&key, || self.run_apart(spec))?;
        Ok((self.kernel(&output)?, path))
    }

    /// What a back end loads: an image of each routine.
    pub(crate) fn images(&self, spec: &KernelSpec) -> Result<Vec<Vec<u8>>> {
        let key = [&*self.identity(), &self.source(spec, &Routine::ALL)];
        Ok(images_in(&cache::cached(&key, || self.run_apart(spec))?))
    }

    fn source(&self, spec: &KernelSpec, routines: &[Routine]) -> String {
        self.enclosed(spec.in_flavour(self.arch.fp8()).source(routines))
    }

    /// A compiler uses one core, so each routine gets a run of its own.
    fn run_apart(&self, spec: &KernelSpec) -> Result<Vec<u8>> {
        self.run_each(&Routine::ALL.map(|routine| self.source(spec, &[routine])))
    }

    /// Compiles the sources side by side. Gives each one's log and then its image, every part after
    /// its length, so that the cache keeps them all.
    fn run_each(&self, sources: &[String]) -> Result<Vec<u8>> {
        let outputs = std::thread::scope(|scope| {
            let start =
                |source| std::thread::Builder::new().spawn_scoped(scope, move || self.run(source));
            let threads: Vec<_> = sources.iter().map(String::as_str).map(start).collect();
            let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| {
                let ended = thread.map_err(Error::system("start a thread"))?.join();
                ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(finish).collect::<Result<Vec<(String, Vec<u8>)>>>()
        })?;
        Ok(parts::join(outputs.iter().flat_map(|(log, image)| [log.as_bytes(), image])))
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
        format!("an image a routine, {self} {build} {}", self.options().join(" "))
    }

    /// Gives the log and the image.
    fn run(&self, source: &str) -> Result<(String, Vec<u8>)> {
        let (log, image) = match self.tool {
            Tool::Rtc(rtc) => rtc.compile(source, &self.options()),
            Tool::Clang(clang) => clang.compile(source, &self.options()),
        }?;
        let arch = self.arch;
        let failed = || format!("{self} cannot compile the kernel for {arch}:\n{}", log.trim_end());
        let image = image.ok_or_else(|| Error::device(failed()))?;
        Ok((log, image))
    }

    fn kernel(&self, output: &[u8]) -> Result<Kernel> {
        let log: String = parts::split(output).step_by(2).map(String::from_utf8_lossy).collect();
        let usage = |routine: Routine| {
            Usage::from_log(self.arch, routine, &log).ok_or_else(|| {
                Error::device(format!("{self} reported no registers for {}", routine.symbol()))
            })
        };
        let routines = Routine::ALL.into_iter().map(usage).collect::<Result<_>>()?;
        Ok(Kernel { images: images_in(output), routines })
    }
}

fn images_in(output: &[u8]) -> Vec<Vec<u8>> {
    parts::split(output).skip(1).step_by(2).map(<[u8]>::to_vec).collect()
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
