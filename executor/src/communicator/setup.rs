//! Start-up, in three meetings: who the ranks are, where their memory is, and what they have loaded.
//! After the last, no call needs a meeting.

use super::arenas::{Arena, Arenas};
use super::control::Control;
use super::launcher::Launcher;
use super::registration::{Directory, Windows};
use super::team::Team;
use super::watch::{Faults, Peer, Presence, Watched};
use super::{Communicator, State};
use crate::network::{Hosts, Port};
use crate::{Address, Device, Error, Options, Result};
use msccl_algorithms::{Fabric, Selector};
use msccl_base::host;
use msccl_compiler::limits;
use msccl_devices::BufferInternals;
use msccl_devices::DeviceInternals;
use msccl_devices::{DeviceInfo, Export, MemoryKind, Path};
use msccl_kernels::records::MAX_THREADS;
use msccl_kernels::{Fp8Flavour, Routine};
use msccl_transport::bootstrap::{Bootstrap, share_part};
use msccl_wiring::{ArenaLayout, Budget};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

#[derive(Serialize, Deserialize)]
struct Card {
    /// What must be equal on all ranks, by name.
    terms: Vec<(String, String)>,
    host: String,
    /// What messages call the host.
    host_name: String,
    process: u64,
    /// Rank 0's are the communicator's secret and its name.
    nonce: u64,
    name: u32,
    wished_blocks: Option<u32>,
    /// The cores on which the rank may run.
    cores: String,
    device: DeviceInfo,
    /// Of the whole GPU.
    budget: Option<Budget>,
}

#[derive(Serialize, Deserialize)]
struct Memory {
    arena: Address,
    /// If any rank of its host is in another process.
    export: Option<Export>,
    presence: Option<Export>,
    /// If any host has several processes.
    directory: Option<Export>,
    /// Its address on the network, if there are several hosts.
    port: Option<Vec<u8>>,
    /// The ranks of its host to which its path is less than ideal.
    poor_paths: Vec<(usize, Path)>,
}

pub(super) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if !(1..=limits::RANKS).contains(&ranks) {
        return Err(Error::argument(format!(
            "a communicator has 1 to {} ranks, not {ranks}",
            limits::RANKS
        )));
    }
    if rank >= ranks {
        return Err(Error::argument(format!("rank {rank} is not one of {ranks} ranks")));
    }
    Ok(())
}

pub(super) fn set_up(
    mut bootstrap: Bootstrap,
    device: &Device,
    options: &Options,
) -> Result<Communicator> {
    let (rank, interrupt) = (bootstrap.rank(), bootstrap.interrupt().clone());
    let (launcher, cards) = share_part(&mut bootstrap, introduce(device, options))?;
    let mut options = options.clone();
    let given_name = options.name.as_ref().map(|name| format!(" ({})", name.escape_debug()));
    options.log.communicator =
        Some(format!("{:08x}{}", cards[0].name, given_name.unwrap_or_default()));
    let options = &options;
    check_alike(cards.iter().map(|card| &card.terms))?;
    let hosts = Hosts::new(&cards.iter().map(|card| card.host.as_str()).collect::<Vec<_>>());
    let (ranks, own) = (cards.len(), &cards[rank]);
    let is_near = |peer: usize| cards[peer].process == own.process;
    let (budget, ranks_per_gpu) = agree_on_budget(&cards, options);
    let layout = ArenaLayout::new(ranks, budget.as_ref(), hosts.are_several());
    let team = Team::find(cards[0].nonce);

    let offered = offer_memory(device, &cards, rank, &layout, &team, options);
    let ((mut mapped, directory, mut port), memories) = share_part(&mut bootstrap, offered)?;
    let poor = memories
        .iter()
        .enumerate()
        .flat_map(|(rank, it)| it.poor_paths.iter().map(move |&(peer, path)| (rank, peer, path)));
    let paths = hosts.paths(budget.is_none(), poor.clone());
    let fabric = Fabric {
        nodes: hosts.nodes(),
        cpu: budget.is_none(),
        ranks_per_gpu,
        ll128: budget.is_some()
            && 2 * poor.clone().filter(|it| !it.2.whole_lines).count()
                < hosts.pairs_within().max(1),
        direct: poor.clone().all(|it| it.2.coherent),
        blocks: budget.map_or(Fabric::cpu(ranks).blocks, |it| it.resident(it.warp_lanes) as usize),
        ..Fabric::new(ranks)
    };

    let mut equip = || {
        let (mut arenas, mut directories, mut peers) = (Vec::new(), Vec::new(), Vec::<Peer>::new());
        for (peer, memory) in memories.iter().enumerate() {
            let name = &*cards[peer].host_name;
            let host = peers
                .last()
                .filter(|it| *it.host == *name)
                .map_or_else(|| name.into(), |it| Arc::clone(&it.host));
            if let Some((port, address)) = port.as_mut().zip(memory.port.as_ref())
                && hosts.apart(rank, peer)
            {
                // SAFETY: the address is that of the peer's port.
                unsafe { port.connect(peer, &cards[peer].host_name, address) }?;
                arenas.push(port.mailbox.outbox);
                peers.push(Peer { host, presence: None });
                directories.push(None);
                continue;
            }
            let mut presence = team.presence(peer);
            arenas.push(match (&memory.export, &memory.presence) {
                (Some(arena), Some(page)) if !is_near(peer) => mapped.import(
                    peer,
                    arena,
                    presence.insert(Arc::new(Presence::import(page)?)),
                )?,
                _ => memory.arena,
            });
            peers.push(Peer { host, presence });
            directories.push(memory.directory.as_ref().filter(|_| !is_near(peer)));
        }
        let windows =
            directory.clone().map(|directory| Windows::new(directory, &directories)).transpose()?;
        let mut control = Control::new(device, &arenas, options.first_round)?;
        if let Some(inbox) = port.as_ref().map(|it| it.mailbox.inbox) {
            let of = |peer| if hosts.apart(rank, peer) { inbox } else { arenas[rank] };
            control.inboxes = control.store(&(0..ranks).map(of).collect::<Vec<_>>())?;
            arenas.push(inbox);
        }
        let faults = Watched::new(Faults::new(
            device,
            (rank, peers),
            control.tally,
            options,
            interrupt.clone(),
        )?)?;
        let selector = Selector::new(&options.settings, fabric).map_err(Error::usage)?;
        let fingerprint = selector.fingerprint();
        Ok(((arenas, windows, control, faults, selector), fingerprint))
    };
    let (equipment, fingerprints) = share_part(&mut bootstrap, equip())?;
    let (arenas, windows, control, faults, selector) = equipment;
    // Every peer has mapped what it needs, so a communicator keeps no descriptor.
    mapped.own.buffer().end_export();
    directory.iter().for_each(Directory::end_export);
    team.presence(rank).iter().flat_map(|it| it.buffer()).for_each(BufferInternals::end_export);
    check_alike(fingerprints.iter())?;
    let network = port.map(|port| port.start(Arc::clone(&*faults) as _)).transpose();
    // Nobody leaves, and frees what the others map, before all have agreed.
    let (network, _) = share_part(&mut bootstrap, network.map(|it| (it, ())))?;

    options.log.info(
        rank,
        format_args!("msccl {}: rank {rank} of {ranks} on {device:?}", env!("CARGO_PKG_VERSION")),
    );
    if hosts.are_several() {
        let (host, nodes) = (&own.host_name, fabric.nodes);
        let shape = format_args!("nodes = {nodes}, gpus = {}", ranks / nodes);
        options.log.info(rank, format_args!("on {host}, over UCX; schedules get {shape}"));
    }
    selector.warnings().iter().for_each(|line| options.log.unhonoured(line));
    selector.notes().iter().for_each(|note| options.log.info(rank, note));
    // A launcher may have bound each rank to cores of its own.
    let rivals = cards.iter().filter(|card| card.cores == own.cores).count();
    let state = State {
        launcher,
        control,
        prepared: Default::default(),
        windows,
        snapshots: Default::default(),
        is_suspended: false,
        tracer: Default::default(),
        last_choice: None,
    };
    Ok(Communicator {
        rank,
        ranks,
        device: device.clone(),
        options: options.clone(),
        fabric,
        selector,
        layout,
        budget,
        arenas,
        crowded: network.is_some()
            || std::thread::available_parallelism().is_ok_and(|cores| rivals > cores.get()),
        bootstrap: Mutex::new(bootstrap),
        interrupt,
        state: Mutex::new(state),
        paths,
        network,
        faults,
        mapped,
        team,
    })
}

fn introduce(device: &Device, options: &Options) -> Result<(Launcher, Card)> {
    let launcher = Launcher::new(device, options)?;
    let gpu = device.driver().gpu().map(|gpu| gpu.gpu_info());
    let budget = gpu.zip(launcher.general_module()).map(|(gpu, module)| {
        let promised = Budget::promised(gpu.multiprocessors);
        let resident = std::array::from_fn(|at| {
            let measured = [Routine::Ll, Routine::Ll128, Routine::Simple]
                .map(|it| module[it as usize].resident[at]);
            measured.into_iter().fold(promised[at], u32::min)
        });
        Budget { resident, threads: 0, warp_lanes: gpu.warp_lanes, line_lanes: gpu.line_lanes }
    });
    let layout = gpu.map(|it| (it.warp_lanes, it.line_lanes, it.fp8 == Fp8Flavour::Fnuz));
    let terms = [
        ("the version of msccl", env!("CARGO_PKG_VERSION").to_owned()),
        ("the back end", device.backend().to_string()),
        ("the GPU's family", format!("{layout:?}")),
        ("MSCCL_MAX_BLOCKS", options.max_blocks.map_or("unset".into(), |it| it.to_string())),
        ("the first round", options.first_round.to_string()),
    ];
    let card = Card {
        terms: terms.map(|(name, value)| (name.to_owned(), value)).into(),
        host: options.host.clone().unwrap_or_else(host::identity),
        host_name: options.host.clone().unwrap_or_else(host::name),
        process: host::process_token()?,
        nonce: u64::from_le_bytes(host::random()?),
        name: u32::from_le_bytes(host::random()?),
        wished_blocks: options.wished_blocks,
        cores: host::allowed_cores(),
        device: device.driver().info().clone(),
        budget,
    };
    Ok((launcher, card))
}

/// Names the first thing in which a rank differs from rank 0.
fn check_alike<'a>(lists: impl Iterator<Item = &'a Vec<(String, String)>>) -> Result<()> {
    let lists: Vec<_> = lists.collect();
    let Some(rank) = lists.iter().position(|list| *list != lists[0]) else { return Ok(()) };
    let value = |rank: usize, name: &str| {
        lists[rank]
            .iter()
            .find(|it| it.0 == name)
            .map_or("nothing".into(), |it| format!("`{}`", it.1))
    };
    let mut names = lists[0].iter().chain(lists[rank]).map(|it| it.0.as_str());
    Err(Error::usage(match names.find(|name| value(0, name) != value(rank, name)) {
        Some(name) => format!(
            "the ranks differ in {name}: rank 0 has {}, and rank {rank} has {}",
            value(0, name),
            value(rank, name)
        ),
        None => format!("rank {rank} loaded its schedules in another order than rank 0"),
    }))
}

/// The least that any rank's share of its GPU allows, and the most ranks on one GPU.
fn agree_on_budget(cards: &[Card], options: &Options) -> (Option<Budget>, usize) {
    let mut sharing = BTreeMap::new();
    cards
        .iter()
        .for_each(|card| *sharing.entry((&card.host, &card.device.identity)).or_insert(0) += 1);
    let shares = cards.iter().filter_map(|card| {
        let (budget, ranks) = (card.budget?, sharing[&(&card.host, &card.device.identity)]);
        Some(Budget { resident: budget.resident.map(|blocks| blocks / ranks), ..budget })
    });
    let least = shares.reduce(|a, b| Budget {
        resident: std::array::from_fn(|at| a.resident[at].min(b.resident[at])),
        ..a
    });
    let default = Budget::default_threads(cards.len(), sharing.len());
    let wished = cards.iter().filter_map(|card| card.wished_blocks).min();
    let threads =
        options.max_blocks.or(wished).map_or(default, |blocks| blocks.saturating_mul(MAX_THREADS));
    let ranks_per_gpu = least.and(sharing.into_values().max()).unwrap_or(1);
    (least.map(|budget| Budget { threads, ..budget }), ranks_per_gpu as usize)
}

/// What a rank keeps in order to reach other processes of its host, or other hosts.
type Means = (Arenas, Option<Directory>, Option<Port>);

fn offer_memory(
    device: &Device,
    cards: &[Card],
    rank: usize,
    layout: &ArenaLayout,
    team: &Team,
    options: &Options,
) -> Result<(Means, Memory)> {
    let own = &cards[rank];
    let on_host = || cards.iter().filter(|card| card.host == own.host);
    let mut poor_paths = Vec::new();
    for (peer, card) in cards.iter().enumerate().filter(|(_, card)| card.host == own.host) {
        let path = device.driver().check_path(&card.device)?;
        poor_paths.extend((path != Path::IDEAL).then_some((peer, path)));
        if card.process == own.process && card.device != own.device {
            device.driver().enable_peer(&card.device)?;
        }
    }
    let one_process = on_host().all(|card| card.process == own.process);
    // On the CPU, shared memory takes a descriptor, of which a thousand threads would have too few.
    let private = one_process && own.budget.is_none();
    let kind = if private { MemoryKind::Private } else { MemoryKind::Polled };
    let arena = Arc::new(Arena::new(device, layout, kind)?);
    let presence = Arc::new(Presence::new(!one_process)?);
    // All ranks must agree on whether buffers may be withheld, so all have a directory or none has.
    let mut processes = BTreeMap::new();
    let shares_host = |card: &'_ Card| {
        *processes.entry(card.host.clone()).or_insert(card.process) != card.process
    };
    let directory = cards.iter().any(shares_host).then(Directory::new).transpose()?;
    let open = || Port::open(device, layout, rank, cards[0].nonce, options.bounded_timeout());
    let port = layout.networked.then(open).transpose()?;
    let memory = Memory {
        arena: arena.buffer().address(),
        export: (!one_process).then(|| arena.buffer().export()).transpose()?,
        presence: if one_process { None } else { presence.export()? },
        directory: directory.as_ref().map(Directory::export).transpose()?,
        port: port.as_ref().map(Port::address).transpose()?,
        poor_paths,
    };
    team.enrol(rank, (Arc::clone(&arena), Arc::clone(&presence)));
    Ok(((Arenas::new(device, arena, presence), directory, port), memory))
}
