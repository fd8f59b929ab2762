//! UCX aborts the process when it cannot open a socket, so it must not meet the limit on descriptors.

use crate::{Error, ErrorKind, Result};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};

/// More than a worker opens for itself, or for a connection in both directions.
const SPARE: usize = 24;

/// Comes before UCX is asked for a worker or a connection. As NCCL does, it raises the soft limit to the hard one.
pub(super) fn make_room() -> Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Nofile);
    // A failure shows below, if it matters.
    let _ = setrlimit(Nofile, Rlimit { current: maximum, maximum });
    let opened: std::result::Result<Vec<_>, _> =
        (0..SPARE).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect();
    opened.map(drop).map_err(|cause| {
        let limit = getrlimit(Nofile).current.unwrap_or(u64::MAX);
        let message = format!(
            "UCX has too few descriptors left for its sockets: {cause}; raise their limit of {limit} (ulimit -Hn)"
        );
        Error::new(ErrorKind::System, message)
    })
}
