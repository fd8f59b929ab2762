//! Finds the path between each two ranks of a host. Peer access is used where the driver has it and
//! NCCL_P2P_LEVEL allows it, and host memory everywhere else.

use super::Job;
use crate::Result;
use msccl_compiler::Rank;
use msccl_devices::{DeviceInternals, PeerAccess};
use msccl_topology::{PathKind, Topology};
use msccl_wiring::{Path, Paths};
use std::collections::BTreeSet;

/// The ranks to which a rank finds its path less than ideal, which may include itself, each with what its peer access allows.
pub(super) type Report = Vec<(usize, Option<msccl_devices::Path>)>;

/// This rank's own view. Peer access within the process is enabled on the way.
pub(super) fn survey(job: &Job<'_>, topology: Option<&Topology>) -> Result<Report> {
    let Job { device, rank, cards, hosts, this_host, options, .. } = *job;
    let (driver, own) = (device.driver(), &cards[rank]);
    if driver.gpu().is_none() {
        return Ok(Report::new());
    }
    let gpus: BTreeSet<_> = hosts.ranks_with(rank).map(|it| &cards[it].device.identity).collect();
    let default = || this_host.default_peer_level(device.backend(), gpus.len());
    let level = options.machine.peer_level.unwrap_or_else(default);
    let routes = topology.map(|it| (it, it.routes_from(it.part_of(rank))));
    let access_to = |peer: usize| -> Result<Option<msccl_devices::Path>> {
        let other = &cards[peer];
        let has_nvlink = || this_host.has_nvlink(&own.device, &other.device);
        // `is_near` says that the pair counts as joined by NVLink or xGMI, for NCCL_P2P_LEVEL.
        let (mut path, is_near) = match driver.check_path(&other.device)? {
            PeerAccess::Yes(path) => (path, path.whole_lines),
            PeerAccess::ByUnknownLink { has_native_atomics } => {
                let whole_lines = has_native_atomics && has_nvlink();
                // Peer access is right over any link, so without NVML the atomics may stand for NVLink.
                let is_guess = has_native_atomics && !this_host.has_detected(&own.device);
                if is_guess {
                    options.log.unhonoured(
                        "LL128 is not used between GPUs: it is safe only over NVLink, and NVML \
                         (libnvidia-ml.so.1) has not shown this host's links",
                    );
                }
                (msccl_devices::Path { whole_lines, coherent: true }, whole_lines || is_guess)
            }
            PeerAccess::Unknown(path) if !this_host.denies_access(&own.device, &other.device) => {
                let whole_lines = has_nvlink();
                (msccl_devices::Path { whole_lines, ..path }, whole_lines)
            }
            _ => return Ok(None),
        };
        let kind = match &routes {
            Some((topology, routes)) if !is_near || options.machine.described.is_some() => {
                topology.path(&routes.to(topology.part_of(peer))).kind
            }
            _ => PathKind::Nvl,
        };
        // IPC handles stay within a container. Only arenas of virtual memory need none.
        let is_foreign = other.container != own.container;
        path.coherent &= !is_foreign;
        if !level.admits(kind) || (is_foreign && !driver.releases_pages()) {
            return Ok(None);
        }
        let is_local = other.process == own.process && other.device != own.device;
        let enabled = if is_local { driver.enable_peer(&other.device) } else { Ok(()) };
        Ok(enabled.inspect_err(|error| job.warn_of_detour(peer, error)).ok().map(|()| path))
    };
    let peers = hosts.ranks_with(rank).filter(|&peer| peer != rank);
    let mut report = peers.map(|it| Ok((it, access_to(it)?))).collect::<Result<Report>>()?;
    // An eager dispatch uses LL128 within the rank's own memory, which not every GPU can do.
    if let PeerAccess::Yes(path) = driver.check_path(&own.device)? {
        report.push((rank, Some(path)));
    }
    report.retain(|it| it.1 != Some(msccl_devices::Path::IDEAL));
    Ok(report)
}

/// Takes each rank's report. A pair's path allows only what holds in both directions.
pub(super) fn narrow<'a>(paths: &mut Paths, reports: impl Iterator<Item = &'a Report>) {
    for (rank, report) in reports.enumerate() {
        for &(peer, access) in report {
            let (one, other) = (Rank::new(rank), Rank::new(peer));
            let path = match (paths.between(one, other), access) {
                (Path::Peer { whole_lines, coherent }, Some(it)) => Path::Peer {
                    whole_lines: whole_lines && it.whole_lines,
                    coherent: coherent && it.coherent,
                },
                _ => Path::HostMemory,
            };
            paths.set(one, other, path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poor_pair_leaves_the_other_paths_alone() {
        let mut paths = Paths::one_host(4);
        let access = |whole_lines, coherent| Some(msccl_devices::Path { whole_lines, coherent });
        let reports = [
            vec![(2, access(false, true)), (3, None)],
            vec![],
            vec![(0, access(true, false))],
            vec![(0, access(false, true))],
        ];
        narrow(&mut paths, reports.iter());
        let poor = Path::Peer { whole_lines: false, coherent: false };
        let from_first = [1, 2, 3].map(|peer| paths.between(Rank(0), Rank(peer)));
        assert_eq!(from_first, [Path::IDEAL, poor, Path::HostMemory]);
    }
}
