//! clang as a HIP compiler, for a machine with no hipRTC that knows its GPU.

use crate::{Error, Result};
use std::process::Command;
use std::sync::LazyLock;

/// Every ROCm loads version 4 of the code object; clang's own default needs ROCm 6.3.
pub(super) const OPTIONS: &str = "-x hip --cuda-device-only --no-gpu-bundle-output -nogpulib \
                                  -nogpuinc -mcode-object-version=4";

pub(super) struct Clang {
    command: String,
    pub name: String,
    pub major: u32,
    /// Tells builds of one version apart.
    pub build: String,
}

impl Clang {
    /// The newest on `PATH`.
    pub fn find() -> Option<&'static Clang> {
        static NEWEST: LazyLock<Option<Clang>> = LazyLock::new(|| {
            let numbered = (17..=30).map(|major| format!("clang-{major}"));
            let commands = numbered.chain(["clang", "amdclang"].map(str::to_owned));
            commands.filter_map(Clang::called).max_by_key(|clang| clang.major)
        });
        NEWEST.as_ref()
    }

    fn called(command: String) -> Option<Clang> {
        let banner = Command::new(&command).arg("--version").output().ok()?.stdout;
        let build = String::from_utf8_lossy(&banner).lines().next()?.to_owned();
        let version = build.split_once("clang version ")?.1.split(' ').next()?;
        let major = version.split('.').next()?.parse().ok()?;
        Some(Clang { command, name: format!("clang {version}"), major, build })
    }

    /// The log, and the image if there is one.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<(String, Option<Vec<u8>>)> {
        let run = || {
            let folder = tempfile::tempdir()?;
            let [input, output] = ["msccl.hip", "msccl.co"].map(|name| folder.path().join(name));
            std::fs::write(&input, source)?;
            let mut command = Command::new(&self.command);
            let ended = command.args(options).arg(input).arg("-o").arg(&output).output()?;
            let image = ended.status.success().then(|| std::fs::read(output)).transpose()?;
            Ok((String::from_utf8_lossy(&ended.stderr).into_owned(), image))
        };
        run().map_err(Error::system(format_args!("run {}", self.command)))
    }
}
