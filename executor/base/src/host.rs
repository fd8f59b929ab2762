//! Who this host and this process are.

use crate::{Error, Result};
use std::io::Read;
use std::sync::OnceLock;

fn kernel_value(name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
    text.unwrap_or_default().trim().to_owned()
}

pub fn name() -> String {
    kernel_value("hostname")
}

/// Equal on ranks that can share memory.
pub fn identity() -> String {
    name() + &kernel_value("random/boot_id")
}

/// The kernel's list of the cores on which this thread may run.
pub fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default().to_owned()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    std::fs::File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .map_err(Error::system("read /dev/urandom"))?;
    Ok(bytes)
}

/// Equal on ranks of one process. Process numbers repeat across containers, and a fork keeps the
/// random part, so it takes both.
pub fn process_token() -> Result<u64> {
    static RANDOM: OnceLock<Result<[u8; 8]>> = OnceLock::new();
    let random = RANDOM.get_or_init(random).clone()?;
    Ok(u64::from_le_bytes(random) ^ u64::from(std::process::id()))
}
