//! Starts a communicator. That takes a few *meetings*, which are all-gathers over the bootstrap's sockets:
//! who the ranks are, what their machines are like, where their memory is, and which schedules they have
//! loaded. After the last, a call needs no exchange on the host.

mod cards;
mod domains;
mod gpu_direct;
mod memory;
mod paths;

use super::control::Control;
use super::recorder::{self, Recorder};
use super::team::Team;
use super::watch::{Faults, Watched};
use super::world::{BufferAccess, Resources, World};
use super::{Communicator, State};
use crate::cpu::Polling;
use crate::machine::{self, ThisHost};
use crate::network::{Alarm, Hosts, Port};
use crate::{Device, Error, Options, Result};
use cards::{Card, agree_on_budget, check_alike, introduce};
use gpu_direct::Survey;
use memory::Memory;
use msccl_base::wait;
use msccl_compiler::{Rank, limits};
use msccl_selection::{Fabric, SelectError, Selector};
use msccl_topology::{Topology, Transport};
use msccl_transport::bootstrap::{Bootstrap, share_part};
use msccl_wiring::flows::CarrierRules;
use msccl_wiring::{ArenaLayout, Crossing, Path, Paths, Processor};
use std::sync::{Arc, Mutex};

/// What a rank knows after the first meeting.
#[derive(Clone, Copy)]
struct Job<'a> {
    rank: usize,
    device: &'a Device,
    options: &'a Options,
    cards: &'a [Card],
    hosts: &'a Hosts,
    /// As `hosts`, but those that share an NVLink domain count as one.
    domains: &'a Hosts,
    /// Whether the ranks of any host are in several processes.
    has_processes: bool,
    this_host: &'a ThisHost,
    network: Survey,
    layout: &'a ArenaLayout,
    team: &'a Team,
}

impl Job<'_> {
    /// Whether `peer` is in this process.
    fn is_local(&self, peer: usize) -> bool {
        self.cards[peer].process == self.cards[self.rank].process
    }

    /// The ranks of other hosts in this rank's NVLink domain.
    fn fabric_peers(&self) -> impl Iterator<Item = usize> {
        self.domains.ranks_with(self.rank).filter(|&peer| self.hosts.apart(self.rank, peer))
    }

    fn warn_of_detour(&self, peer: usize, error: &Error) {
        let line =
            format_args!("peer access to rank {peer} fails, so host memory is used: {error}");
        self.options.log.notice(self.rank, line);
    }

    /// The paths from `rank` to the other ranks of its host.
    fn paths_from(&self, paths: &Paths, rank: usize) -> impl Iterator<Item = (usize, Path)> {
        let peers = self.hosts.ranks_with(rank).filter(move |&peer| peer != rank);
        peers.map(move |peer| (peer, paths.between(Rank::new(rank), Rank::new(peer))))
    }

    /// Whether `holds` is true of any path within a host, or there is no such path.
    fn allows(&self, paths: &Paths, holds: impl Fn(Path) -> bool) -> bool {
        let mut all =
            (0..self.cards.len()).flat_map(|rank| self.paths_from(paths, rank)).peekable();
        all.peek().is_none() || all.any(|it| holds(it.1))
    }

    fn buffer_access(&self, paths: &Paths) -> BufferAccess {
        let (ranks, may_visit) = (self.cards.len(), paths.may_share_buffers());
        let is_visited = |rank| may_visit && self.has_local_visitors(paths, rank);
        match is_visited(self.rank) {
            true => BufferAccess::OfferedIfPlain,
            false if self.has_processes || (0..ranks).any(is_visited) => BufferAccess::Offered,
            false => BufferAccess::All,
        }
    }

    fn carrier_rules(&self, paths: &Paths) -> CarrierRules {
        match self.layout.processor {
            Processor::Cpu => CarrierRules::SIMPLE,
            Processor::Gpu(_) => self.options.settings.carrier_rules().on(paths),
        }
    }

    fn polling(&self) -> Polling {
        // A launcher may have bound each rank to cores of its own.
        let rivals =
            self.cards.iter().filter(|card| card.cores == self.cards[self.rank].cores).count();
        let is_crowded =
            std::thread::available_parallelism().is_ok_and(|cores| rivals > cores.get());
        if is_crowded || self.hosts.are_several() { Polling::Yield } else { Polling::Spin }
    }

    /// Whether a rank of the same process reaches the buffers of `rank` from another GPU.
    fn has_local_visitors(&self, paths: &Paths, rank: usize) -> bool {
        let own = &self.cards[rank];
        self.paths_from(paths, rank).any(|(peer, path)| {
            let other = &self.cards[peer];
            other.process == own.process && other.device != own.device && path.is_direct()
        })
    }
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
    bootstrap: Bootstrap,
    device: &Device,
    options: &Options,
) -> Result<Communicator> {
    let watch = bootstrap.interrupt().watch(bootstrap.rank());
    wait::bounded(options.bounded_timeout(), Some(watch), || build(bootstrap, device, options))
}

fn build(mut bootstrap: Bootstrap, device: &Device, options: &Options) -> Result<Communicator> {
    let (rank, interrupt) = (bootstrap.rank(), bootstrap.interrupt().clone());
    let this_host = &*ThisHost::detect(device, &options.machine, &options.log);
    let (mut launcher, cards) = share_part(&mut bootstrap, introduce(device, this_host, options))?;
    let mut options = options.clone();
    let given_name = options.name.as_ref().map(|name| format!(" ({})", name.escape_debug()));
    options.log.communicator =
        Some(format!("{:08x}{}", cards[0].name, given_name.unwrap_or_default()));
    let options = &options;
    check_alike(cards.iter().map(|card| &card.terms))?;
    let (hosts, ranks, own) = (&cards::hosts(&cards), cards.len(), &cards[rank]);
    let domains = &domains::find(&mut bootstrap, device, (&cards, hosts), &options.log)?;
    let whereabouts: Vec<_> = cards.iter().map(|card| &card.whereabouts).collect();
    let wishes = (&options.machine, &options.log);
    let topology =
        machine::topology(&mut bootstrap, (hosts, domains, &whereabouts), this_host, wishes)?;
    let (budget, ranks_per_gpu) = (agree_on_budget(&cards, options), cards::ranks_per_gpu(&cards));
    let survey =
        || gpu_direct::survey(&mut bootstrap, (device, this_host), (&cards, hosts), options);
    let network = domains.are_several().then(survey).transpose()?.unwrap_or_default();
    let processor = budget.map_or(Processor::Cpu, Processor::Gpu);
    let layout = ArenaLayout::new(ranks, domains.most_ranks(), processor, network.planned());
    for memory in [layout.host_pair, layout.network_pair] {
        memory.check(layout.processor).map_err(|it| {
            Error::usage(format!("sends cannot run, by a fault in msccl itself: {it}"))
        })?;
    }
    let team = Team::find(cards[0].nonce);
    let has_processes =
        (0..ranks).any(|it| cards[it].process != cards[hosts.first_with(it)].process);
    let job = Job {
        rank,
        device,
        options,
        cards: &cards,
        hosts,
        domains,
        has_processes,
        this_host,
        network,
        layout: &layout,
        team: &team,
    };

    // What uses the arenas is bound after them, and so is dropped before them on a failure.
    let Memory { arenas: mapped, paths, peers, addresses: arenas, port, windows } =
        Memory::share(&mut bootstrap, &job, topology.as_ref())?;
    let topology = topology.map(|it| it.over(transport_of(&paths)));
    let presences: Vec<_> = peers.iter().map(|it| it.presence.clone()).collect();
    let has_whole_lines = |path| matches!(path, Path::Peer { whole_lines: true, .. });
    let fabric = Fabric {
        nodes: domains.nodes(),
        cpu: budget.is_none(),
        ranks_per_gpu,
        ll128: budget.is_some() && job.allows(&paths, has_whole_lines),
        direct: job.allows(&paths, Path::is_direct),
        ..Fabric::cpu(ranks)
    };
    let fabric = budget.map_or(fabric, |it| fabric.with_budget(it));

    let equip = || {
        let shares_context = (0..ranks)
            .any(|peer| peer != rank && job.is_local(peer) && cards[peer].device == own.device);
        // Threads that share a GPU make their calls in no order, and one's call may have to start before another's next.
        if options.orders_launches && !shares_context {
            launcher.order_starts()?;
        }
        let is_first_on_host = hosts.first_with(rank) == rank;
        let described = topology.as_ref().filter(|_| is_first_on_host);
        let record = options.record.as_deref().map(|folder| {
            (folder, recorder::blank((cards[0].name, rank), device, options, fabric, described))
        });
        let world = World {
            rank,
            ranks,
            nodes: fabric.nodes,
            device: device.clone(),
            shares_context,
            options: options.clone(),
            interrupt: interrupt.clone(),
            selector: selector(options, fabric, topology, &paths).map_err(Error::usage)?,
            layout: layout.clone(),
            arenas,
            access: job.buffer_access(&paths),
            carriers: job.carrier_rules(&paths),
            polling: job.polling(),
            paths,
        };
        let control = Control::new(&world)?;
        let faults = Watched::new(Faults::new(
            device,
            (rank, peers),
            control.counters,
            options,
            interrupt,
        )?)?;
        let recorder = record.map(|it| Recorder::start(it, &world, &control)).transpose()?;
        let resources = Resources { launcher, recorder, control, windows };
        let fingerprint = world.selector.fingerprint();
        Ok(((world, resources, faults), fingerprint))
    };
    let ((world, resources, faults), fingerprints) = share_part(&mut bootstrap, equip())?;
    check_alike(fingerprints.iter())?;
    let fabric_peers: Vec<_> = job.fabric_peers().collect();
    let start = |port: Port| port.start((domains, &fabric_peers), Arc::clone(&*faults) as _);
    let network = port.map(start).transpose();
    // Nobody leaves, and frees what the others map, before all have agreed.
    let (network, _) = share_part(&mut bootstrap, network.map(|it| (it, ())))?;
    let alarm = Arc::clone(&*faults) as Arc<dyn Alarm>;
    bootstrap.heed(move |failed| match failed == rank {
        true => alarm.check().err(),
        false => presences[failed].as_ref()?.failure().map(Error::remote),
    });

    options.log.info(
        rank,
        format_args!("msccl {}: rank {rank} of {ranks} on {device:?}", env!("CARGO_PKG_VERSION")),
    );
    if let Some(budget) = budget {
        options
            .log
            .info(rank, format_args!("a call takes at most {} multiprocessors", budget.blocks));
    }
    if hosts.are_several() {
        let (host, nodes) = (&own.host_name, fabric.nodes);
        let shape = format_args!("nodes = {nodes}, gpus = {}", ranks / nodes);
        let way = if domains.are_several() { "over UCX" } else { "in one NVLink domain" };
        options.log.info(rank, format_args!("on {host}, {way}; schedules get {shape}"));
    }
    if !fabric_peers.is_empty() {
        let peers = msccl_topology::abridge(fabric_peers.iter().map(usize::to_string), ", ");
        options.log.info(rank, format_args!("over NVLink to other hosts: ranks {peers}"));
    }
    world.selector.warnings().iter().for_each(|line| options.log.unhonoured(line));
    world.selector.notes().iter().for_each(|note| options.log.info(rank, note));
    let state = State { resources, calls: Default::default(), is_suspended: false };
    Ok(Communicator {
        world,
        bootstrap: Mutex::new(bootstrap),
        state: Mutex::new(state),
        network,
        faults,
        mapped,
        team,
    })
}

fn transport_of(paths: &Paths) -> Transport {
    let crosses = |crossing| paths.any(|it| it == Path::Network(crossing));
    match () {
        _ if crosses(Crossing::GpuDirect) => Transport::GpuDirect,
        _ if crosses(Crossing::Tcp) => Transport::Tcp,
        _ => Transport::Rdma,
    }
}

/// Without a topology, selection assumes the machine that the fabric implies.
fn selector(
    options: &Options,
    fabric: Fabric,
    topology: Option<Topology>,
    paths: &Paths,
) -> std::result::Result<Selector, SelectError> {
    let is_poor = |path: Path| path != Path::IDEAL && !path.is_network();
    let transport = transport_of(paths);
    match topology {
        Some(topology) => Selector::along(&options.settings, fabric, topology, paths.clone()),
        None if transport != Transport::default() || paths.any(is_poor) => {
            let topology = fabric.topology()?.over(transport);
            Selector::along(&options.settings, fabric, topology, paths.clone())
        }
        None => Selector::new(&options.settings, fabric),
    }
}
