//! The schedule that an uneven call follows, with this rank's tables for it on the device.

use super::programs::Key;
use super::world::{Context, PeerList, World};
use crate::network::Table;
use crate::{Address, Algorithm, Error, Result, cpu};
use msccl_compiler::{CollectiveKind, Placement, Rank};
use msccl_kernels::records::{Divisor, FlowLaunch, SlowPairs};
use msccl_selection::{Reach, Selection};
use msccl_wiring::flows::{CheckedFlows, FlowTable, Lengths, Routes, check_flows, wire_flows};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

/// One schedule, ready for calls.
pub(super) struct Routed {
    pub name: String,
    pub source: String,
    pub fingerprint: u64,
    /// The number of the algorithm that the calls name, if any.
    pub owner: Option<u64>,
    pub routes: Arc<Routes>,
    /// By the lengths that they are for.
    loaded: [OnceLock<Arc<LoadedFlows>>; 3],
}

/// This rank's part of checked flows.
pub(super) struct LoadedFlows {
    pub flows: Arc<CheckedFlows>,
    pub table: Arc<FlowTable>,
    pub peers: PeerList,
    /// Has only what follows from the table.
    pub blank: FlowLaunch,
    /// Empty unless the flows are for eager calls. It lacks what depends on the call.
    pub slow_pairs: SlowPairs,
}

/// A selection, and a place for each of its candidates.
type Candidates = (Arc<Selection>, Vec<Option<Arc<Routed>>>);

/// What a rank keeps for its uneven calls.
#[derive(Default)]
pub(super) struct Uneven {
    /// By the number of the algorithm that a call names.
    selections: FxHashMap<Option<u64>, Candidates>,
    /// The kinds of call and the flows that the log has shown.
    logged: Vec<(&'static str, Arc<Routed>, Lengths)>,
    pub latest: Option<Arc<Routed>>,
    /// On the device: the shares of a call that has its counts on the host, and too many ranks for its arguments.
    pub host_shares: Option<Address>,
}

impl Routed {
    /// Wires and checks the flows, and puts this rank's part on the device, unless it is there.
    pub fn load(&self, cx: &mut Context<'_>, lengths: Lengths) -> Result<Arc<LoadedFlows>> {
        if let Some(loaded) = self.loaded[lengths as usize].get() {
            return Ok(Arc::clone(loaded));
        }
        let World { rank, ranks, paths, layout, arenas, carriers, .. } = cx.world;
        let refuse = |reason: String| {
            Error::usage(format!("`{}` cannot carry uneven shares: {reason}", self.name))
        };
        let flows = cx.team.flows((self.fingerprint, lengths as u8), || {
            let flows =
                wire_flows(&self.routes, paths, layout, *carriers, lengths).map_err(refuse)?;
            check_flows(flows)
                .map_err(|fault| refuse(format!("there is a fault in msccl itself: {fault}")))
        })?;
        let table = Arc::new(flows.encode(Rank::new(*rank), arenas).map_err(refuse)?);
        let (control, legs) = (&mut cx.resources.control, table.legs.len());
        let scratch =
            cx.world.budget().is_none().then(|| vec![0u8; cpu::scratch_bytes(*ranks, legs)]);
        let blank = FlowLaunch {
            legs: control.store_for(self.owner, &table.legs)?,
            leg_count: legs as u32,
            by_leg_count: Divisor::of(legs as u32),
            chunks: table.chunks,
            ring_words: table.ring_words,
            count_headers: control.store_for(self.owner, &table.count_headers)?,
            leg_order: table
                .leg_order
                .as_ref()
                .map_or(Ok(0), |it| control.store_for(self.owner, it))?,
            host_shares: scratch.map_or(Ok(0), |it| control.store_for(self.owner, &it))?,
            ..FlowLaunch::default()
        };
        let slow = if lengths == Lengths::Eager { table.slow_pairs() } else { Vec::new() };
        let slow_pairs = SlowPairs {
            legs: if slow.is_empty() { 0 } else { control.store_for(self.owner, &slow)? },
            count: slow.len() as u32,
            by_count: Divisor::of(slow.len() as u32),
            ranks: slow.iter().map(|it| 1 << it.incoming.peer).sum(),
            ..SlowPairs::default()
        };
        cx.network.iter().for_each(|it| it.learn(blank.legs, Table::Flows(Arc::clone(&table))));
        let peers = cx.peer_list(&table.peers)?;
        let loaded = Arc::new(LoadedFlows { peers, flows, table, blank, slow_pairs });
        // Where no pair has an LL ring, flows for short shares serve all.
        let _ = self.loaded[loaded.flows.lengths as usize].set(Arc::clone(&loaded));
        Ok(Arc::clone(self.loaded[lengths as usize].get_or_init(|| loaded)))
    }
}

impl Uneven {
    /// Keeps only what belongs to no algorithm, or to one that `stays`.
    pub fn retain(&mut self, stays: impl Fn(Option<u64>) -> bool) {
        self.selections.retain(|&owner, _| stays(owner));
        self.logged.retain(|it| stays(it.1.owner));
    }

    /// The schedule for uneven calls of `bytes`, and its flows for shares of such `lengths`. The log names
    /// `call` as the reason.
    pub fn choose(
        &mut self,
        cx: &mut Context<'_>,
        algorithm: Option<&Algorithm>,
        (call, bytes): (&'static str, u64),
        lengths: Lengths,
    ) -> Result<(Arc<Routed>, Arc<LoadedFlows>)> {
        let number = algorithm.map(|it| *it.number);
        let (selection, known) = match self.selections.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                if let Some(it) = algorithm.filter(|it| !it.is_all_to_all()) {
                    return Err(Error::argument(format!("{call}: {it:?} is no all-to-all")));
                }
                let (kind, placement) = (CollectiveKind::AllToAll, Placement::OutOfPlace);
                // Routes are the same in either placement.
                let placement = algorithm
                    .filter(|it| it.schedule.for_placement(placement).is_none())
                    .map_or(placement, |_| Placement::InPlace);
                let is_uneven = algorithm.is_none();
                let key = Key { kind, root: 0, placement, algorithm: number, is_uneven };
                let selection = cx.selection(key, algorithm)?;
                let known = vec![None; selection.candidates().len()];
                entry.insert((selection, known))
            }
        };
        let index = selection.choose(bytes, Reach::Expected).map_err(Error::usage)?;
        let routed = match &known[index] {
            Some(routed) => Arc::clone(routed),
            None => {
                let candidate = &selection.candidates()[index];
                let routes = cx.world.bounded(|| candidate.routes()).map_err(Error::usage)?;
                Arc::clone(known[index].insert(Arc::new(Routed {
                    name: candidate.name.clone(),
                    source: candidate.source.clone(),
                    fingerprint: routes.fingerprint(),
                    owner: number,
                    routes,
                    loaded: Default::default(),
                })))
            }
        };
        let (loaded, log) = (routed.load(cx, lengths)?, &cx.world.options.log);
        let is_logged = |it: &(_, Arc<Routed>, _)| {
            (it.0, it.2) == (call, loaded.flows.lengths) && Arc::ptr_eq(&it.1, &routed)
        };
        if log.shows_info() && !self.logged.iter().any(is_logged) {
            self.logged.push((call, Arc::clone(&routed), loaded.flows.lengths));
            let Routed { name, source, routes, .. } = &*routed;
            let how = if routes.is_one_hop() { "in one hop" } else { "relayed" };
            let carriers: String = loaded
                .table
                .carriers
                .iter()
                .map(|(it, peers)| format!("; {it} to {peers} of its peers"))
                .collect();
            log.info(cx.world.rank, format_args!("{call}, chosen as for a call of {bytes} bytes: {name} ({source}), {how}{carriers}"));
        }
        self.latest = Some(Arc::clone(&routed));
        Ok((routed, loaded))
    }
}
