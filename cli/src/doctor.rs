//! `msccl doctor`: the drivers, compilers and GPUs that are here, and how to get the others.
//! With `--test`, also whether calls between the GPUs give the right data.

mod stages;
mod sweep;

use crate::failure::{Failure, Outcome};
use crate::output;
use msccl_devices::DeviceInternals;
use msccl_devices::toolchain::{self, Arch, Compiler};
use msccl_executor::{Backend, Communicator, Device, Error, Options};
use serde::Serialize;
use stages::Tested;
use std::fmt::Display;

/// What a compiler is sought for on a machine without an NVIDIA GPU. Every NVRTC knows it.
const ANY_NVIDIA: Arch = Arch::Nvidia(90);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl doctor
  msccl doctor --json
  msccl doctor --test
  torchrun --nnodes 2 --nproc-per-node 8 --no-python msccl doctor --test")]
pub struct Args {
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    test: stages::TestArgs,
}

#[derive(Serialize)]
struct Finding {
    /// A back end, or `all`.
    backend: String,
    item: String,
    found: bool,
    /// What was found, or what to do.
    detail: String,
}

#[derive(Default)]
struct Survey {
    findings: Vec<Finding>,
    gpus: usize,
    unusable_gpus: usize,
}

pub fn run(args: &Args) -> Outcome {
    let tested = match args.test.run()? {
        Tested::Elsewhere => return Ok(()),
        Tested::No => None,
        Tested::Yes(stages) => Some(stages),
    };
    let mut survey = Survey::default();
    survey.examine(Backend::Cuda);
    survey.examine(Backend::Hip);
    let cache = toolchain::cache_directory().map(|it| it.display().to_string());
    survey.add("all", "kernel cache", cache);
    let (auto, unusable) = (Backend::detect().to_string(), survey.unusable_gpus);

    let failed = tested.iter().flatten().filter(|it| !it.passed).count();
    let is_ok = unusable == 0 && failed == 0;
    let mut report = serde_json::json!({"auto": auto, "ok": is_ok, "findings": survey.findings});
    if let Some(stages) = &tested {
        args.test.write_report(&mut report, stages)?;
    }

    if args.json {
        output::json(&report)?;
    } else {
        let row = |it: &Finding| {
            let verdict = if it.found { "ok" } else { "missing" };
            [&it.backend, &it.item, verdict, &it.detail].map(str::to_owned)
        };
        let rows: Vec<_> = survey.findings.iter().map(row).collect();
        output::to_stdout(|out| output::table(out, &rows))?;
        output::line(format_args!("\n--backend auto runs on {auto}"))?;
        tested.iter().try_for_each(|stages| args.test.show(stages))?;
    }
    match (unusable, failed) {
        (0, 0) => Ok(()),
        (0, _) => Err(Failure::Failed("the test has failed".into())),
        _ => Err(Failure::Failed(format!("{unusable} of {} GPUs cannot be used", survey.gpus))),
    }
}

impl Survey {
    fn add(
        &mut self,
        backend: impl Display,
        item: impl Display,
        outcome: Result<String, impl Display>,
    ) {
        let (backend, item, found) = (backend.to_string(), item.to_string(), outcome.is_ok());
        let detail = outcome.unwrap_or_else(|cause| cause.to_string());
        self.findings.push(Finding { backend, item, found, detail });
    }

    fn examine(&mut self, backend: Backend) {
        let compiler = |arch| Compiler::for_this_driver(arch).map(|it| it.to_string());
        let driver = backend.driver_version();
        let has_driver = driver.is_ok();
        self.add(backend, "driver", driver);
        if backend == Backend::Cuda {
            let first = Device::open(backend, 0).ok().and_then(|it| it.arch());
            self.add(backend, "compiler", compiler(first.unwrap_or(ANY_NVIDIA)));
        } else {
            Arch::amd().for_each(|it| self.add(backend, format!("{it} compiler"), compiler(it)));
        }
        match backend.device_count() {
            _ if !has_driver => {}
            Err(error) => self.add(backend, "GPU", Err(error)),
            Ok(0) => self.add(backend, "GPU", Err(no_gpu(backend))),
            Ok(count) => (0..count).for_each(|ordinal| {
                let gpu = usable_gpu(backend, ordinal);
                self.gpus += 1;
                self.unusable_gpus += usize::from(gpu.is_err());
                self.add(backend, format!("GPU {ordinal}"), gpu);
            }),
        }
    }
}

fn no_gpu(backend: Backend) -> &'static str {
    match backend {
        Backend::Cuda => "none is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES",
        _ => "none is visible; see that you can open /dev/kfd, and HIP_VISIBLE_DEVICES",
    }
}

/// A communicator compiles and loads a kernel, and allocates every kind of memory.
fn usable_gpu(backend: Backend, ordinal: usize) -> Result<String, Error> {
    let device = Device::open(backend, ordinal)?;
    Communicator::local(std::slice::from_ref(&device), &Options::default())?;
    let arch = device.arch().map(|arch| format!(" ({arch})")).unwrap_or_default();
    Ok(format!("{}{arch}", device.name()))
}
