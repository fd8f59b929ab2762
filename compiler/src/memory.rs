//! Refuses a compile that this process has no memory for, before an allocation fails or the
//! kernel ends the process.

use crate::{Code, Diagnostic};

/// Peak bytes for each message or local assignment of a source, to lower and prove one placement.
pub const BYTES_TO_LOWER: u64 = 350;
/// Peak bytes for each chunk that a program reads or writes, to optimise, wire and check it.
pub const BYTES_TO_PREPARE: u64 = 220;
/// Less than this is not worth asking the system about.
const ALWAYS_FITS: u64 = 256 << 20;

/// Fails with [`Code::Limit`] if compiling `name` would take more than the memory that is left.
pub fn check(name: &str, bytes: u64) -> Result<(), Box<Diagnostic>> {
    let Some(left) = (bytes > ALWAYS_FITS).then(bytes_left).flatten().filter(|&it| it < bytes)
    else {
        return Ok(());
    };
    let message = format!(
        "compiling `{name}` takes about {} MiB of memory, and {} MiB are left",
        bytes >> 20,
        left >> 20
    );
    let help = "use fewer ranks or chunks, or a schedule with fewer messages";
    Err(Diagnostic::error(Code::Limit, message).help(help).into())
}

/// The least that the host, the process's limits and its control groups allow.
fn bytes_left() -> Option<u64> {
    let kibibytes = |path: &str, label| Some(number_after(path, label)? << 10);
    let under = |limit, used| {
        let limit = number_after("/proc/self/limits", limit)?;
        Some(limit.saturating_sub(kibibytes("/proc/self/status", used)?))
    };
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let in_groups = std::path::Path::new(group).ancestors().map(|group| {
        let file = |name| format!("/sys/fs/cgroup{}/memory.{name}", group.display());
        // Cached files count against the limit too, but give way.
        Some(number_after(&file("max"), "")?.saturating_sub(number_after(&file("stat"), "anon ")?))
    });
    let of_process = [under("Max address space", "VmSize:"), under("Max data size", "VmData:")];
    in_groups.chain(of_process).chain([kibibytes("/proc/meminfo", "MemAvailable:")]).flatten().min()
}

/// `None` also where the file has a word such as `unlimited` there.
fn number_after(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
