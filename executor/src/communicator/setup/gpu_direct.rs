//! Decides whether data crosses the network from GPU memory to GPU memory, or is staged in the hosts'.
//!
//! A put needs both ends, and a schedule goes at the pace of its slowest pair. So all ranks have GPUDirect or none
//! has. Each first says what it knows to stand in its way, since the arenas' layout depends on that. If nothing does
//! anywhere, they register their slots and try it.

use super::Job;
use super::cards::Card;
use crate::inbox::Inbox;
use crate::machine::ThisHost;
use crate::network::{Hosts, Port, PortSettings};
use crate::{Backend, Device, Options, Result};
use msccl_devices::DeviceInternals;
use msccl_transport::bootstrap::{Bootstrap, share};
use msccl_transport::ucx::{Devices, MemoryType};
use msccl_wiring::Crossing;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
enum Obstacle {
    /// The hardware or a variable rules it out.
    RuledOut(String),
    /// It should have worked, so the user is warned.
    Failed(String),
}

impl Obstacle {
    fn of(outcome: Result<()>) -> Option<Obstacle> {
        outcome.err().map(|it| Obstacle::Failed(it.to_string()))
    }
}

/// What a rank tells the others of its port.
#[derive(Serialize, Deserialize)]
pub(super) struct PortOffer {
    address: Vec<u8>,
    obstacle: Option<Obstacle>,
}

/// What all ranks know of the network before they make their arenas.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    /// The type of the memory that they are to register, if none knows of an obstacle.
    pub puts: Option<MemoryType>,
    /// How data crosses without puts.
    pub staging: Crossing,
}

impl Survey {
    /// The crossing that the arenas are laid out for. They serve the other too, if the trial of puts fails.
    pub fn planned(&self) -> Crossing {
        if self.puts.is_some() { Crossing::GpuDirect } else { self.staging }
    }
}

/// Called by all ranks if any data crosses the network.
pub(super) fn survey(
    bootstrap: &mut Bootstrap,
    (device, this_host): (&Device, &ThisHost),
    (cards, hosts): (&[Card], &Hosts),
    options: &Options,
) -> Result<Survey> {
    let staging = |has_rdma: bool| match device.driver().gpu() {
        None => Crossing::ZeroCopy,
        Some(_) if has_rdma || options.cuts_as_for_rdma => Crossing::Staged,
        Some(_) => Crossing::Tcp,
    };
    if device.backend() == Backend::Cpu {
        let puts = options.puts_to_host_memory.then_some(MemoryType::Host);
        return Ok(Survey { puts, staging: staging(false) });
    }
    let devices = this_host.network_devices(device, &options.machine, &options.log);
    let distance = || this_host.distance_to(device.driver().info(), &devices, &options.machine);
    let own = (!devices.may_reach_gpus())
        .then(|| "it uses no RDMA port".into())
        .or_else(|| device.driver().check_gpu_direct().err().map(|it| it.to_string()))
        .or_else(|| options.machine.gpu_direct.obstacle(distance()))
        .map(Obstacle::RuledOut)
        .or_else(|| Obstacle::of(MemoryType::Cuda.check_ucx()));
    let (obstacles, lacks_ports): (Vec<_>, Vec<_>) =
        share(bootstrap, Ok((own, devices.rdma_ports.is_empty())))?.into_iter().unzip();
    let is_staged = tell_of_first(&obstacles, bootstrap.rank(), (cards, hosts), options);
    let puts = (!is_staged).then_some(MemoryType::Cuda);
    Ok(Survey { puts, staging: staging(!lacks_ports.contains(&true)) })
}

pub(super) fn open_port(
    job: &Job<'_>,
    bootstrap: &Bootstrap,
    inbox: Option<Arc<Inbox>>,
) -> Result<(Port, PortOffer)> {
    let Job { device, rank, layout, this_host, options, network, .. } = *job;
    let devices = this_host.network_devices(device, &options.machine, &options.log);
    let devices = Devices { own_address: bootstrap.own_address(), ..devices };
    let (device, signer, options) = (device.clone(), bootstrap.signer(), options.clone());
    let network_peers = job.cards.len() - job.domains.ranks_with(rank).count();
    let settings = PortSettings { device, devices, rank, network_peers, signer, options };
    let (port, registered) = Port::open(settings, (layout, inbox), network.puts)?;
    let address = port.address()?;
    Ok((port, PortOffer { address, obstacle: Obstacle::of(registered) }))
}

/// Called by all ranks, with each one's offer. It introduces them to the port, which keeps its slots in the GPU's
/// memory only if all ports do.
pub(super) fn agree(
    bootstrap: &mut Bootstrap,
    job: &Job<'_>,
    port: &mut Port,
    offers: Vec<PortOffer>,
) -> Result<()> {
    let Job { rank, cards, hosts, options, .. } = *job;
    let introduce = |port: &mut Port, addresses: &[Vec<u8>]| {
        for (card, address) in cards.iter().zip(addresses) {
            // SAFETY: the address is that of the rank's port.
            unsafe { port.introduce(&card.host_name, address) };
        }
    };
    let (addresses, mut obstacles): (Vec<_>, Vec<_>) =
        offers.into_iter().map(|it| (it.address, it.obstacle)).unzip();
    if obstacles.iter().all(Option::is_none) {
        introduce(port, &addresses);
        if job.network.puts.is_none() {
            return Ok(());
        }
        obstacles = share(bootstrap, Ok(Obstacle::of(port.try_puts(cards[0].nonce))))?;
    }
    if tell_of_first(&obstacles, rank, (cards, hosts), options) {
        let addresses = share(bootstrap, port.give_up_puts().and_then(|()| port.address()))?;
        introduce(port, &addresses);
    } else {
        options
            .log
            .info(rank, "data for other hosts goes from GPU memory to GPU memory, by GPUDirect");
    }
    Ok(())
}

/// Takes each rank's obstacle. True if there is any.
fn tell_of_first(
    obstacles: &[Option<Obstacle>],
    rank: usize,
    (cards, hosts): (&[Card], &Hosts),
    Options { log, .. }: &Options,
) -> bool {
    const STAGED: &str = "data for other hosts is staged in host memory";
    let found = obstacles.iter().enumerate().filter_map(|(peer, it)| Some((peer, it.as_ref()?)));
    // A failure is worth mending only if it is all that stands in the way.
    let Some((peer, obstacle)) = found.min_by_key(|it| matches!(it.1, Obstacle::Failed(_))) else {
        return false;
    };
    let name = format!("rank {peer} on {}", cards[peer].host_name);
    match obstacle {
        Obstacle::RuledOut(reason) => {
            log.info(rank, format_args!("{STAGED}, since {name} has no GPUDirect: {reason}"));
        }
        Obstacle::Failed(reason) if hosts.first_with(rank) == rank => log.unhonoured(format_args!(
            "{STAGED}, since GPUDirect fails for {name}: {reason}; it needs UCX 1.21 with its CUDA and verbs \
             modules, and dma-buf or nvidia-peermem; NCCL_NET_GDR_LEVEL=LOC asks for staging"
        )),
        Obstacle::Failed(_) => {}
    }
    true
}
