//! The paths that the HIP back end would find between a machine's GPUs.

use msccl_compiler::Rank;
use msccl_devices::AmdLink;
use msccl_devices::toolchain::Arch;
use msccl_topology::{PathKind, Topology};
use msccl_wiring::{Path, Paths};

/// A description in TOML has no key for the kind of its GPUs, so the presets' are listed here.
const PRESET_TARGETS: [(&str, &str); 2] = [("mi250", "gfx90a"), ("mi300x", "gfx942")];

/// Takes from each path what AMD's GPUs do not allow over its link. Other GPUs keep their paths.
pub(super) fn narrow(
    paths: &mut Paths,
    (host_name, topology): (&str, &Topology),
    ranks: usize,
    xgmi_direct: bool,
) {
    let of_preset = PRESET_TARGETS.iter().find(|it| it.0 == host_name).map(|it| it.1);
    for rank in (0..ranks).map(Rank::new) {
        let part = topology.part_of(rank);
        let target = topology.graph()[part].hardware.arch.as_deref().or(of_preset);
        let Some(Ok(Arch::Amd(gpu))) = target.map(str::parse) else { continue };
        let routes = topology.routes_from(part);
        for peer in paths.on_host_of(rank).collect::<Vec<_>>() {
            let before @ Path::Peer { whole_lines, coherent } = paths.between(rank, peer) else {
                continue;
            };
            let route = routes.to(topology.part_of(peer));
            let link = match topology.path(&route).kind {
                _ if route.is_empty() => AmdLink::SameGpu,
                PathKind::Nvl | PathKind::Nvb => AmdLink::Xgmi { hops: route.len() as u32 },
                _ => AmdLink::Pcie,
            };
            let path = gpu.path_over(link, xgmi_direct).map_or(Path::HostMemory, |it| Path::Peer {
                whole_lines: whole_lines && it.whole_lines,
                coherent: coherent && it.coherent,
            });
            if path != before {
                paths.set(rank, peer, path);
            }
        }
    }
}
