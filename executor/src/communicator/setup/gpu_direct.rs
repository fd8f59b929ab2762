//! Decides whether data crosses the network from GPU memory to GPU memory, or is staged in the hosts'.
//!
//! A put needs both ends, and a schedule goes at the pace of its slowest pair. So all ranks have GPUDirect or none
//! has. Each says what stands in its own way, and if nothing does anywhere, they try it.

use super::Job;
use crate::inbox::Inbox;
use crate::network::{Port, PortSettings};
use crate::{Backend, Result};
use msccl_devices::DeviceInternals;
use msccl_transport::bootstrap::{Bootstrap, share};
use msccl_transport::ucx::{Devices, MemoryType};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Serialize, Deserialize)]
enum Obstacle {
    /// The job has no GPU, or no data crosses the network.
    NoUse,
    /// The hardware or a variable rules it out.
    RuledOut(String),
    /// It should have worked, so the user is warned.
    Failed(String),
}

/// What a rank tells the others of its port.
#[derive(Serialize, Deserialize)]
pub(super) struct PortOffer {
    address: Vec<u8>,
    obstacle: Option<Obstacle>,
}

fn memory_to_register(
    job: &Job<'_>,
    devices: &Devices,
) -> std::result::Result<MemoryType, Obstacle> {
    let Job { device, layout, this_host, options, .. } = *job;
    match device.backend() {
        _ if !layout.networked => return Err(Obstacle::NoUse),
        Backend::Cpu if options.puts_to_host_memory => return Ok(MemoryType::Host),
        Backend::Cpu => return Err(Obstacle::NoUse),
        _ => {}
    }
    let distance = this_host.distance_to(device.driver().info(), devices, &options.machine);
    let obstacle = (!devices.may_reach_gpus())
        .then(|| "it uses no RDMA port".into())
        .or_else(|| device.driver().check_gpu_direct().err().map(|it| it.to_string()))
        .or_else(|| options.machine.gpu_direct.obstacle(distance));
    obstacle.map(Obstacle::RuledOut).map_or(Ok(MemoryType::Cuda), Err)
}

/// Opens the rank's port, with GPUDirect if nothing on this rank stands in its way.
pub(super) fn open_port(
    job: &Job<'_>,
    bootstrap: &Bootstrap,
    inbox: Option<Arc<Inbox>>,
) -> Result<(Port, PortOffer)> {
    let Job { device, rank, layout, this_host, options, .. } = *job;
    let devices = this_host.network_devices(device, &options.machine, &options.log);
    let devices = Devices { own_address: bootstrap.own_address(), ..devices };
    let memory = memory_to_register(job, &devices);
    let (device, signer, options) = (device.clone(), bootstrap.signer(), options.clone());
    let settings = PortSettings { device, devices, rank, signer, options };
    let (port, registered) = Port::open(settings, (layout, inbox), memory.clone().ok())?;
    let obstacle = memory.err().or(registered.err().map(|it| Obstacle::Failed(it.to_string())));
    let address = port.address()?;
    Ok((port, PortOffer { address, obstacle }))
}

/// Called by all ranks, with each one's offer. It introduces them to the port, which keeps its slots in the GPU's
/// memory only if all ports do.
pub(super) fn agree(
    bootstrap: &mut Bootstrap,
    job: &Job<'_>,
    port: &mut Port,
    offers: Vec<PortOffer>,
) -> Result<()> {
    let introduce = |port: &mut Port, addresses: &[Vec<u8>]| {
        for (card, address) in job.cards.iter().zip(addresses) {
            // SAFETY: the address is that of the rank's port.
            unsafe { port.introduce(&card.host_name, address) };
        }
    };
    let (mut addresses, mut obstacles): (Vec<_>, Vec<_>) =
        offers.into_iter().map(|it| (it.address, it.obstacle)).unzip();
    let has_any_registered = obstacles.iter().any(Option::is_none);
    if obstacles.iter().all(Option::is_none) {
        introduce(port, &addresses);
        let failure = port.try_puts(job.cards[0].nonce).err();
        obstacles = share(bootstrap, Ok(failure.map(|it| Obstacle::Failed(it.to_string()))))?;
    }
    tell(job, &obstacles);
    if obstacles.iter().any(Option::is_some) {
        if has_any_registered {
            addresses = share(bootstrap, port.give_up_puts().and_then(|()| port.address()))?;
        }
        introduce(port, &addresses);
    }
    Ok(())
}

fn tell(job: &Job<'_>, obstacles: &[Option<Obstacle>]) {
    const STAGED: &str = "data for other hosts is staged in host memory";
    let (log, rank) = (&job.options.log, job.rank);
    let found = obstacles.iter().enumerate().filter_map(|(peer, it)| Some((peer, it.as_ref()?)));
    // A failure is worth mending only if it is all that stands in the way.
    let first = found.min_by_key(|it| matches!(it.1, Obstacle::Failed(_)));
    let name = |peer: usize| format!("rank {peer} on {}", job.cards[peer].host_name);
    match first {
        None => {
            log.info(rank, "data for other hosts goes from GPU memory to GPU memory, by GPUDirect")
        }
        Some((peer, Obstacle::RuledOut(reason))) => {
            log.info(
                rank,
                format_args!("{STAGED}, since {} has no GPUDirect: {reason}", name(peer)),
            );
        }
        Some((peer, Obstacle::Failed(reason))) if job.hosts.first_with(rank) == rank => {
            log.unhonoured(format_args!(
                "{STAGED}, since GPUDirect fails for {}: {reason}; it needs UCX 1.21 with its CUDA and verbs \
                 modules, and dma-buf or nvidia-peermem; NCCL_NET_GDR_LEVEL=LOC asks for staging",
                name(peer)
            ));
        }
        Some(_) => {}
    }
}
