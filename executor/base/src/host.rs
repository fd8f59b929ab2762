//! Identifies this host and this process, so that ranks can tell which of them share either.

use crate::{Error, ErrorKind, Result};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

fn kernel_value(name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
    text.unwrap_or_default().trim().to_owned()
}

pub fn name() -> String {
    kernel_value("hostname")
}

/// Equal on the ranks of one host.
pub fn identity() -> String {
    name() + &kernel_value("random/boot_id")
}

fn namespace(kind: &str) -> u64 {
    std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |it| it.ino())
}

/// Equal on a host's processes that see each other in `/proc`, and share their IPC.
pub fn container() -> u64 {
    let mount = std::fs::metadata("/proc").map_or(0, |it| it.dev());
    let namespaces = ["pid", "ipc", "user"].map(namespace);
    namespaces.into_iter().fold(mount, |all, one| all.rotate_left(16) ^ one)
}

/// Equal on a host's processes that can hand each other descriptors over abstract sockets: those of
/// one network namespace and one user.
pub fn socket_domain() -> (u64, u32) {
    // SAFETY: the call takes nothing, and cannot fail.
    (namespace("net"), unsafe { libc::geteuid() })
}

/// The kernel's list of the cores on which this thread may run.
pub fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default().to_owned()
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::new(ErrorKind::System, format!("cannot get random bytes: {cause}"))
    })?;
    Ok(bytes)
}

/// Equal on ranks of one process. Process numbers repeat across containers, and a fork keeps the
/// random part, so it takes both.
pub fn process_token() -> Result<u64> {
    static RANDOM: OnceLock<Result<[u8; 8]>> = OnceLock::new();
    let random = RANDOM.get_or_init(random).clone()?;
    Ok(u64::from_le_bytes(random) ^ u64::from(std::process::id()))
}

/// A process of this host. Its start time tells it from a later one with the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub number: u32,
    pub started: u64,
}

impl Process {
    pub fn this() -> Result<Process> {
        let stat =
            Stat::read("/proc/self".as_ref()).map_err(Error::system("read /proc/self/stat"))?;
        Ok(Process { number: std::process::id(), started: stat.started })
    }

    /// True as soon as none of its threads will run again, since dumping core or closing a GPU can
    /// take seconds more. False if that cannot be told, as when this process has no descriptor left.
    pub fn has_ended(self) -> bool {
        let is_gone = |error: std::io::Error| error.kind() == std::io::ErrorKind::NotFound;
        let folder = PathBuf::from(format!("/proc/{}", self.number));
        match Stat::read(&folder) {
            Ok(stat) if stat.started != self.started => true,
            Ok(stat) if !stat.is_dying => false,
            // The main thread may have ended alone.
            Ok(_) => folder.join("task").read_dir().map_or_else(is_gone, |threads| {
                threads
                    .flatten()
                    .all(|it| Stat::read(&it.path()).map_or_else(is_gone, |it| it.is_dying))
            }),
            Err(error) => is_gone(error),
        }
    }
}

/// What the kernel says of a thread.
struct Stat {
    started: u64,
    is_dying: bool,
}

impl Stat {
    fn read(folder: &Path) -> std::io::Result<Stat> {
        const EXITING_OR_KILLED: u64 = 0x4 | 0x400;
        let stat = std::fs::read(folder.join("stat"))?;
        // The name before these fields may hold any character.
        let fields =
            String::from_utf8_lossy(stat.rsplit(|&byte| byte == b')').next().unwrap_or_default());
        let number = |at| fields.split_whitespace().nth(at).and_then(|it| it.parse().ok());
        let (flags, started): (u64, _) =
            number(6).zip(number(19)).ok_or(std::io::ErrorKind::InvalidData)?;
        Ok(Stat { started, is_dying: flags & EXITING_OR_KILLED != 0 || fields.starts_with(" Z") })
    }
}
