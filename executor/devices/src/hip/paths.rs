//! What an AMD GPU may do with another's memory.

use super::{Hip, bus_id, device_count, library, sys};
use crate::toolchain::{AmdGpu, Family};
use crate::{DeviceInfo, Error, Path, PeerAccess, Result};
use msccl_base::variables;
use std::ffi::c_int;

const DIRECT_SWITCH: &str = "MSCCL_XGMI_DIRECT";

/// What joins two ranks' GPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    SameGpu,
    Xgmi { hops: u32 },
    Pcie,
}

/// `None` where messages must go through host memory.
fn path_over(link: Link, family: Family) -> Option<Path> {
    // RCCL relies on whole lines on the same GPUs and links.
    let has_lines = matches!(family, Family::Cdna2 | Family::Cdna3);
    match link {
        Link::SameGpu => Some(Path { whole_lines: has_lines, coherent: true }),
        // Users' buffers are cached. LLVM's memory model for gfx942 gives the write-back and the
        // invalidation that order them between GPUs. On older GPUs, peers have read stale data.
        Link::Xgmi { hops: 1 } if family != Family::Rdna => {
            Some(Path { whole_lines: has_lines, coherent: family == Family::Cdna3 })
        }
        Link::Xgmi { .. } if family != Family::Rdna => {
            Some(Path { whole_lines: false, coherent: false })
        }
        // On the others, a peer's writes over PCIe wait in the host data path until a register
        // flushes that. RCCL does so after each step, and this kernel does not.
        _ => has_lines.then_some(Path { whole_lines: false, coherent: false }),
    }
}

/// Whether the variables let ranks on different GPUs touch each other's buffers.
pub fn xgmi_direct(lookup: impl Fn(&str) -> Option<String>) -> Result<bool> {
    let is_on = variables::switch(&lookup(DIRECT_SWITCH).unwrap_or_default());
    Ok(is_on.map_err(|it| Error::usage(format!("{DIRECT_SWITCH}: {it}")))?.unwrap_or(true))
}

impl AmdGpu {
    /// `None` where messages must go through host memory. Predictions ask this too.
    pub fn path_over(&self, link: Link, xgmi_direct: bool) -> Option<Path> {
        let may_be_direct = xgmi_direct || link == Link::SameGpu;
        path_over(link, self.family).map(|it| Path { coherent: it.coherent && may_be_direct, ..it })
    }
}

impl Hip {
    pub(super) fn access_to(&self, peer: &DeviceInfo) -> Result<PeerAccess> {
        let xgmi_direct = xgmi_direct(variables::get)?;
        let over = |link| self.gpu.path_over(link, xgmi_direct);
        if peer.identity == self.info.identity {
            return Ok(over(Link::SameGpu).map_or(PeerAccess::No, PeerAccess::Yes));
        }
        let Some(other) = ordinal_of(peer)? else {
            // The link to a hidden GPU is unknown, so it counts as the poorest.
            return Ok(over(Link::Pcie).map_or(PeerAccess::No, PeerAccess::Unknown));
        };
        let (mut reaches, mut kind, mut hops) = (0, 0, 0);
        hip!(hipDeviceCanAccessPeer(&mut reaches, self.device, other))?;
        if reaches == 0 {
            return Ok(PeerAccess::No);
        }
        hip!(hipExtGetLinkTypeAndHopCount(self.device, other, &mut kind, &mut hops))?;
        let is_xgmi = kind == sys::HSA_AMD_LINK_INFO_TYPE_XGMI;
        let path = over(if is_xgmi { Link::Xgmi { hops } } else { Link::Pcie });
        Ok(path.map_or(PeerAccess::No, PeerAccess::Yes))
    }
}

/// `None` for a GPU that this process does not see. Asking by bus id would then fail, and a failure
/// replaces the application's last error.
fn ordinal_of(peer: &DeviceInfo) -> Result<Option<c_int>> {
    for ordinal in 0..device_count()? as c_int {
        if bus_id(ordinal)? == peer.identity {
            return Ok(Some(ordinal));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_gets_what_its_caches_and_links_allow() {
        let row = |family| {
            let links = [Link::SameGpu, Link::Xgmi { hops: 1 }, Link::Xgmi { hops: 2 }, Link::Pcie];
            links.map(|link| {
                match path_over(link, family).map(|it| (it.whole_lines, it.coherent)) {
                    Some((true, true)) => "LL128, direct",
                    Some((true, false)) => "LL128",
                    Some((false, true)) => "direct",
                    Some((false, false)) => "peer",
                    None => "host",
                }
            })
        };
        assert_eq!(row(Family::Vega), ["direct", "peer", "peer", "host"]);
        assert_eq!(row(Family::Cdna2), ["LL128, direct", "LL128", "peer", "peer"]);
        assert_eq!(row(Family::Cdna3), ["LL128, direct", "LL128, direct", "peer", "peer"]);
        assert_eq!(row(Family::Rdna), ["direct", "host", "host", "host"]);
    }
}
