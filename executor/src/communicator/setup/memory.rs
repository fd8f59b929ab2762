//! Allocates the memory that peers write to, and exchanges the handles by which they map it.

use super::Job;
use super::gpu_direct::{self, PortOffer};
use super::paths::{self, Report};
use crate::communicator::arenas::{Arena, Arenas};
use crate::communicator::registration::{Directory, Neighbour, Windows};
use crate::communicator::watch::{Peer, Presence};
use crate::inbox::Inbox;
use crate::network::Port;
use crate::{Address, Backend, Error, Result};
use msccl_compiler::Rank;
use msccl_devices::{BufferInternals, DeviceInternals, Export, HostMemory, MemoryKind};
use msccl_topology::Topology;
use msccl_transport::bootstrap::{Bootstrap, share, share_part};
use msccl_wiring::{Crossing, Path, Paths};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// What a rank offers before the paths are known.
#[derive(Serialize, Deserialize)]
struct ArenaOffer {
    address: Address,
    /// If another process of its host or of its NVLink domain is to map it. It may have failed, and the
    /// ranks of its host then reach this one through host memory.
    arena: Option<std::result::Result<Export, String>>,
    /// If any rank of its host is in another process.
    presence: Option<Export>,
    /// If any host has several processes.
    directory: Option<Export>,
    report: Report,
}

/// What a rank offers to the peers that cannot store to its arena.
#[derive(Default, Serialize, Deserialize)]
struct InboxOffer {
    address: Address,
    export: Option<Export>,
    /// If there are several hosts.
    port: Option<PortOffer>,
}

/// All that a rank has made and mapped.
pub(super) struct Memory {
    pub paths: Paths,
    pub peers: Vec<Peer>,
    /// As [`msccl_wiring::Executable::place`] takes them.
    pub addresses: Vec<Address>,
    pub port: Option<Port>,
    pub windows: Option<Windows>,
    pub arenas: Arenas,
}

impl Memory {
    /// Called by all ranks. Either all fail or none does.
    pub fn share(
        bootstrap: &mut Bootstrap,
        job: &Job<'_>,
        topology: Option<&Topology>,
    ) -> Result<Memory> {
        let ((mut arenas, directory), offers) = share_part(bootstrap, offer_arena(job, topology))?;
        let mut paths = job.hosts.ideal_paths(job.domains, job.network.staging);
        paths::narrow(&mut paths, offers.iter().map(|it| &it.report));

        let imported = import_arenas(job, &paths, &offers, &mut arenas);
        let (peers, failures) = match (job.has_processes || job.domains != job.hosts, imported) {
            (false, imported) => (imported?.0, Vec::new()),
            (true, imported) => share_part(bootstrap, imported)?,
        };
        paths::narrow(&mut paths, failures.iter());
        arenas.retain(|peer| !paths.between(Rank::new(job.rank), Rank::new(peer)).uses_inbox());

        let ((inbox, mut port), mut inboxes) =
            match paths.any(Path::uses_inbox) || job.hosts.are_several() {
                true => share_part(bootstrap, offer_inbox(job, &paths, bootstrap))?,
                false => Default::default(),
            };
        if let Some(port) = &mut port {
            let offers = inboxes.iter_mut().filter_map(|it| it.port.take()).collect();
            gpu_direct::agree(bootstrap, job, port, offers)?;
        }
        let gpu_slots = port.as_ref().and_then(|it| it.mailbox.gpu_slots);
        if gpu_slots.is_some() {
            paths = paths.with_crossing(Crossing::GpuDirect);
        }
        let path_to = |peer| paths.between(Rank::new(job.rank), Rank::new(peer));
        let connect = || {
            let mut addresses = Vec::new();
            for (peer, offer) in offers.iter().enumerate() {
                addresses.push(match (path_to(peer), &port) {
                    (Path::Peer { .. }, _) => arenas.imported(peer).unwrap_or(offer.address),
                    (Path::Network(_), Some(port)) => port.mailbox.outbox,
                    _ => reach_inbox(job, peer, &inboxes[peer])?,
                });
            }
            addresses.extend(inbox.as_ref().map(|it| it.on_device));
            addresses.extend(gpu_slots.iter().flat_map(|it| [it.inbox(), it.outbox()]));
            let open = |mut directory: Directory| {
                let shares_buffers = paths.may_share_buffers();
                for (number, peer) in job.hosts.ranks_with(job.rank).enumerate() {
                    if let Some((export, presence)) =
                        offers[peer].directory.as_ref().zip(peers[peer].presence.clone())
                        && shares_buffers
                        && path_to(peer).is_direct()
                        && !job.is_local(peer)
                    {
                        directory.add(Neighbour::new((peer, number), export, presence)?);
                    }
                }
                Windows::new(directory)
            };
            Ok((addresses, directory.map(open).transpose()?))
        };
        let connected: Result<_> = { connect }();
        share(bootstrap, connected.as_ref().map(drop).map_err(Clone::clone))?;
        let (addresses, windows) = connected?;

        // Every peer has mapped what it needs, so a communicator keeps no descriptor.
        arenas.own.buffer().end_export();
        inbox.iter().for_each(|it| it.end_export());
        windows.iter().for_each(Windows::end_export);
        peers[job.rank].presence.iter().flat_map(|it| it.buffer()).for_each(|it| it.end_export());
        Ok(Memory { paths, peers, addresses, port, windows, arenas })
    }
}

fn offer_arena(
    job: &Job<'_>,
    topology: Option<&Topology>,
) -> Result<((Arenas, Option<Directory>), ArenaOffer)> {
    let Job { device, rank, cards, hosts, layout, team, options, .. } = *job;
    // An arena is open to the GPUs whose access has been enabled before it is made.
    let report = paths::survey(job, topology)?;
    if hosts.ranks_with(rank).any(|peer| cards[peer].container != cards[rank].container) {
        HostMemory::serve_other_containers()?;
    }
    let one_process = hosts.ranks_with(rank).all(|peer| job.is_local(peer));
    // On the CPU, shared memory takes a descriptor, of which a thousand threads would have too few.
    let private = one_process && device.driver().gpu().is_none();
    let has_fabric_peers = job.fabric_peers().next().is_some();
    let kind = match (private, has_fabric_peers) {
        (true, _) => MemoryKind::Private,
        (false, false) => MemoryKind::Polled,
        (false, true) => MemoryKind::Fabric,
    };
    let arena = Arc::new(Arena::new(device, layout, kind)?);
    let presence = Arc::new(Presence::new(!one_process)?);
    // All ranks must agree on whether buffers may be withheld, so all have a directory or none has.
    let number = hosts.ranks_with(rank).take_while(|&peer| peer != rank).count();
    let directory = || Directory::new(device, (rank, number), &options.log);
    let directory = job.has_processes.then(directory).transpose()?;
    let export = match one_process && !has_fabric_peers {
        true => None,
        // ROCm's IPC fails on many hosts whose kernel driver is of another release.
        false if device.backend() == Backend::Hip => {
            Some(arena.buffer().export().map_err(|it| it.to_string()))
        }
        false => Some(Ok(arena.buffer().export()?)),
    };
    let offer = ArenaOffer {
        address: arena.buffer().address(),
        arena: export,
        presence: if one_process { None } else { presence.export()? },
        directory: directory.as_ref().map(Directory::export).transpose()?,
        report,
    };
    team.enrol(rank, (Arc::clone(&arena), Arc::clone(&presence)));
    Ok(((Arenas::new(device, arena, presence), directory), offer))
}

/// Also reports the peers whose arenas the GPU's driver refuses, as it may for a GPU that it hides.
fn import_arenas(
    job: &Job<'_>,
    paths: &Paths,
    offers: &[ArenaOffer],
    arenas: &mut Arenas,
) -> Result<(Vec<Peer>, Report)> {
    let (mut peers, mut failures) = (Vec::<Peer>::new(), Report::new());
    for (peer, offer) in offers.iter().enumerate() {
        let name = &*job.cards[peer].host_name;
        let previous = peers.last().filter(|it| *it.host == *name);
        let host = previous.map_or_else(|| name.into(), |it| Arc::clone(&it.host));
        let path = paths.between(Rank::new(job.rank), Rank::new(peer));
        let presence = match (&offer.arena, &offer.presence) {
            _ if path.is_network() => None,
            (Some(Ok(arena)), _) if job.hosts.apart(job.rank, peer) => {
                // No page of its host can be mapped here, so the proxy fills in one that stands for it.
                let presence = Arc::new(Presence::new(false)?);
                arenas.import(peer, arena, &presence).map_err(|error| {
                    Error::device(format!(
                        "cannot map the arena of rank {peer} on {name} over NVLink: {error}; check \
                         IMEX, or set NCCL_MNNVL_ENABLE=0 to use the network"
                    ))
                })?;
                Some(presence)
            }
            (Some(arena), Some(page)) if !job.is_local(peer) => {
                let presence = Arc::new(Presence::import(page)?);
                let import =
                    || arenas.import(peer, arena.as_ref().map_err(Error::device)?, &presence);
                match (!path.uses_inbox()).then(import) {
                    Some(Err(error)) if job.device.driver().gpu().is_some() => {
                        job.warn_of_detour(peer, &error);
                        failures.push((peer, None));
                    }
                    outcome => outcome.unwrap_or(Ok(()))?,
                }
                Some(presence)
            }
            _ => job.team.presence(peer),
        };
        peers.push(Peer { host, presence });
    }
    Ok((peers, failures))
}

type Receiving = (Option<Arc<Inbox>>, Option<Port>);

fn offer_inbox(
    job: &Job<'_>,
    paths: &Paths,
    bootstrap: &Bootstrap,
) -> Result<(Receiving, InboxOffer)> {
    let Job { device, rank, hosts, layout, options, .. } = *job;
    let uses_it = |&peer: &usize| paths.between(Rank::new(rank), Rank::new(peer)).uses_inbox();
    let senders: Vec<_> = hosts.ranks_with(rank).filter(uses_it).collect();
    let make = || Inbox::new(device, layout, senders.iter().any(|&it| !job.is_local(it)));
    let inbox =
        (!senders.is_empty() || layout.is_networked()).then(make).transpose()?.map(Arc::new);
    inbox.iter().for_each(|it| job.team.keep(Arc::clone(it)));
    if !senders.is_empty() {
        let ranks = msccl_topology::abridge(senders.iter().map(usize::to_string), ", ");
        options
            .log
            .info(rank, format_args!("through host memory, without peer access: ranks {ranks}"));
    }
    let open =
        || gpu_direct::open_port(job, bootstrap, inbox.clone().filter(|_| layout.is_networked()));
    let (port, port_offer) = hosts.are_several().then(open).transpose()?.unzip();
    let offer = InboxOffer {
        address: inbox.as_ref().map_or(0, |it| it.on_device),
        export: inbox.as_ref().map(|it| it.export()).transpose()?.flatten(),
        port: port_offer,
    };
    Ok(((inbox, port), offer))
}

/// Gives the place to which this rank stores for a `peer` of its host.
fn reach_inbox(job: &Job<'_>, peer: usize, offer: &InboxOffer) -> Result<Address> {
    let Some(export) = offer.export.as_ref().filter(|_| !job.is_local(peer)) else {
        return Ok(offer.address);
    };
    let inbox = Arc::new(Inbox::import(job.device, export)?);
    job.team.keep(Arc::clone(&inbox));
    Ok(inbox.on_device)
}
