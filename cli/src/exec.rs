//! `msccl exec`: becomes another program, which finds our library wherever it looks for NCCL or RCCL.

use crate::failure::{Failure, Outcome};
use crate::output;
use msccl_executor::Backend;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

const PRELOAD: &str = "LD_PRELOAD";
/// These servers open NCCL by its path, which a preload does not catch.
const PATH_VARIABLES: [&str; 2] = ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl exec -- torchrun --nproc-per-node 8 train.py
  MSCCL_XML_FILES=my.xml NCCL_DEBUG=INFO msccl exec -- python serve.py")]
pub struct Args {
    /// The library [default: libnccl.so beside this command, or librccl.so for AMD GPUs]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Outcome {
    let library = args.library()?;
    let mut preload = OsString::from(&library);
    if let Some(others) = std::env::var_os(PRELOAD).filter(|it| !it.is_empty()) {
        preload.extend([":".into(), others]);
    }
    let program = &args.command[0];
    let error = Command::new(program)
        .args(&args.command[1..])
        .env(PRELOAD, preload)
        .envs(PATH_VARIABLES.map(|name| (name, &library)))
        .exec();
    output::note(format_args!("error: cannot run `{}`: {error}", program.display()));
    // These are the statuses that a shell gives.
    Err(Failure::Reported(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

/// The two files differ only in their sonames. It goes by the kernel's drivers, since asking a GPU's
/// runtime would delay the program, and would load the system's copy where the program has its own.
fn library_name() -> &'static str {
    let backend =
        msccl_base::variables::get("MSCCL_BACKEND").unwrap_or_default().trim().to_ascii_lowercase();
    let is_amd = match backend.as_str() {
        "hip" => true,
        "cuda" => false,
        _ => Backend::Hip.has_kernel_driver() && !Backend::Cuda.has_kernel_driver(),
    };
    if is_amd { "librccl.so" } else { "libnccl.so" }
}

impl Args {
    /// The loader passes over a preload that it cannot use, and the program would then run on NCCL.
    fn library(&self) -> Outcome<PathBuf> {
        let path = match &self.library {
            Some(path) => std::path::absolute(path),
            None => std::env::current_exe().map(|command| command.with_file_name(library_name())),
        };
        let path =
            path.map_err(|error| Failure::Usage(format!("cannot find the library: {error}")))?;
        let refuse = |problem: &str| {
            Failure::Usage(format!("cannot preload `{}`: {problem}", path.display()))
        };
        if path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            return Err(refuse(
                "the loader cuts a path at a space or a colon; link to it from another folder, \
                 and name the link with --library",
            ));
        }
        if !path.is_file() {
            return Err(refuse(
                "there is no such file; the pymsccl wheel has one beside its command, and \
                 `cargo build --release` makes one to name with --library",
            ));
        }
        // SAFETY: it is the library that the user means to run, and this process is about to end.
        #[allow(unsafe_code)]
        let loaded = unsafe {
            libloading::Library::new(&path)
                .and_then(|it| it.get::<*const ()>("mscclLoadAlgo").map(drop))
        };
        loaded.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            refuse(&format!("it is not msccl's library ({cause})"))
        })?;
        Ok(path)
    }
}
