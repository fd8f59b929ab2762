//! Finds the hosts that share an NVLink domain, and so can map each other's arenas.
//!
//! NVML says which GPUs the fabric joins, but not whether this job may use it: that takes the IMEX daemon on
//! each host, and a channel that all its processes may open. So the ranks try it with one page each. That
//! comes before the arenas are made, because their layout depends on the outcome.

use super::cards::Card;
use crate::log::Log;
use crate::network::Hosts;
use crate::{Device, Error, Result};
use msccl_devices::{BufferInternals, DeviceInternals, Export, MemoryKind};
use msccl_transport::bootstrap::{Bootstrap, share};

/// Called by all ranks, which all get the same. It is as `hosts`, but the hosts of a domain that works
/// count as one.
pub(super) fn find(
    bootstrap: &mut Bootstrap,
    device: &Device,
    (cards, hosts): (&[Card], &Hosts),
    log: &Log,
) -> Result<Hosts> {
    let rank = bootstrap.rank();
    let claimed =
        hosts.joined(&cards.iter().map(|it| it.nvlink_domain.as_ref()).collect::<Vec<_>>());
    if claimed == *hosts {
        return Ok(claimed);
    }
    // The first rank of each other host stands for that host.
    let is_partner = |&peer: &usize| hosts.apart(rank, peer) && hosts.first_with(peer) == peer;
    let partners: Vec<_> = claimed.ranks_with(rank).filter(is_partner).collect();
    let make_page = || {
        let page = device.allocate_as(1, MemoryKind::Fabric)?;
        page.export().map(|export| (page, export))
    };
    let page = (!partners.is_empty()).then(make_page).transpose();
    let own_export = page.as_ref().ok().and_then(Option::as_ref).map(|it| it.1.clone());
    let exports: Vec<Option<Export>> = share(bootstrap, Ok(own_export))?;

    let map_page = |&peer: &usize| {
        // A partner without a page tells of that itself.
        let outcome = exports[peer].as_ref().map(|it| device.import(it)).transpose();
        let name = &cards[peer].host_name;
        outcome.err().map(|error| format!("cannot import from rank {peer} on {name}: {error}"))
    };
    let describe = |error: &Error| format!("cannot export its memory: {error}");
    let obstacle = page.as_ref().err().map(describe).or_else(|| partners.iter().find_map(map_page));
    // Each page lives until this meeting has shown that all are done with it.
    let obstacles = share(bootstrap, Ok(obstacle))?;
    drop(page);

    let first_obstacle =
        |of| claimed.ranks_with(of).find_map(|it| Some((it, obstacles[it].as_ref()?)));
    if let Some((peer, obstacle)) = first_obstacle(rank).filter(|_| hosts.first_with(rank) == rank)
    {
        log.unhonoured(format_args!(
            "the network carries data between hosts that share an NVLink domain, since rank {peer} on {} \
             {obstacle}; check that IMEX runs on every host (nvidia-imex-ctl -N) and that all ranks may open \
             one channel in /dev/nvidia-caps-imex-channels; NCCL_MNNVL_ENABLE=0 asks for the network",
            cards[peer].host_name
        ));
    }
    let working = |of| first_obstacle(of).is_none().then(|| claimed.first_with(of));
    Ok(hosts.joined(&(0..cards.len()).map(working).collect::<Vec<_>>()))
}
