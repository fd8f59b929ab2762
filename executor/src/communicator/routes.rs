//! The schedule that an uneven call follows, with this rank's tables for it on the device.

use super::control::Control;
use super::programs::Key;
use super::{Communicator, State};
use crate::{Algorithm, Error, Result};
use msccl_base::lock;
use msccl_compiler::{CollectiveKind, Placement, Protocol};
use msccl_kernels::records::{BundleState, Divisor, LegState, Pipes, Relay, ShareState};
use msccl_selection::{Reach, Selection};
use msccl_wiring::uneven::{PipeTable, Routes, Stages};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

/// One schedule, ready for calls.
pub(super) struct Routed {
    pub name: String,
    pub source: String,
    pub fingerprint: u64,
    /// The number of the algorithm that the calls name, if any.
    owner: Option<u64>,
    routes: Arc<Routes>,
    relay: OnceLock<Relay>,
    pipes: OnceLock<Option<(PipeTable, Pipes)>>,
}

/// A selection, and a place for each of its candidates.
type Candidates = (Arc<Selection>, Vec<Option<Arc<Routed>>>);

/// What a rank keeps for its uneven calls.
#[derive(Default)]
pub(super) struct Uneven {
    /// By the number of the algorithm that a call names.
    selections: FxHashMap<Option<u64>, Candidates>,
    /// The kinds of call and the candidates that the log has shown.
    logged: Vec<(&'static str, Arc<Routed>)>,
    latest: Option<Arc<Routed>>,
    /// On the device: the counts and offsets of a call that has them on the host.
    pub host_counts: Option<crate::Address>,
}

impl Uneven {
    /// Keeps only what belongs to no algorithm, or to one that `stays`.
    pub fn retain(&mut self, stays: impl Fn(Option<u64>) -> bool) {
        self.selections.retain(|&owner, _| stays(owner));
        self.logged.retain(|it| stays(it.1.owner));
    }
}

impl Routed {
    pub fn is_one_hop(&self) -> bool {
        self.routes.is_one_hop()
    }

    /// Puts the table on the device, unless it is there. `None` if the shares cannot go as packets.
    pub fn pipes(
        &self,
        comm: &Communicator,
        control: &mut Control,
    ) -> Result<Option<&(PipeTable, Pipes)>> {
        if let Some(known) = self.pipes.get() {
            return Ok(known.as_ref());
        }
        let memory = comm.layout.slots(Protocol::Ll128);
        let table = comm.packets.zip(comm.budget).and_then(|(size, budget)| {
            PipeTable::of(&self.routes, comm.rank, memory, size, budget)
        });
        let store = |table: PipeTable| {
            let count = table.pipes.len() as u32;
            let pipes = Pipes {
                table: control.store_for(self.owner, &table.pipes)?,
                count,
                by_count: Divisor::of(count),
                chunks: self.routes.chunks(),
                least_ring: table.least_ring(),
                most_ring: table.ring_packets,
                ..Pipes::default()
            };
            Ok::<_, Error>((table, pipes))
        };
        let stored = table.map(store).transpose()?;
        Ok(self.pipes.get_or_init(|| stored).as_ref())
    }

    /// Puts the tables on the device, unless they are there.
    pub fn relay(&self, comm: &Communicator, control: &mut Control) -> Result<Relay> {
        if let Some(relay) = self.relay.get() {
            return Ok(*relay);
        }
        let (stages, fifos) = (Stages::of(&self.routes, comm.rank), comm.layout.relay);
        let (grain, even_piece_bytes) = stages.pieces(fifos.slot_bytes).ok_or_else(|| {
            Error::usage(format!(
                "`{}` cannot carry uneven shares: it sends parts of {} in one message, and a slot has only {} bytes",
                self.name, stages.widest, fifos.slot_bytes
            ))
        })?;
        let scratch_bytes = (comm.ranks * size_of::<ShareState>()
            + stages.legs.len() * size_of::<LegState>()
            + stages.bundles.len() * size_of::<BundleState>())
        .next_multiple_of(128);
        let relay = Relay {
            stages: control.store_for(self.owner, &stages.stages)?,
            bundles: control.store_for(self.owner, &stages.bundles)?,
            legs: control.store_for(self.owner, &stages.legs)?,
            members: control.store_for(self.owner, &stages.members)?,
            scratch: control
                .store_for(self.owner, &vec![0u8; scratch_bytes * fifos.slices as usize])?,
            scratch_bytes: scratch_bytes as u64,
            heads: fifos.heads,
            slots: fifos.slots,
            outbox: comm.network.as_ref().map_or(0, |it| it.mailbox.outbox),
            stage_count: stages.stages.len() as u32,
            bundle_count: stages.bundles.len() as u32,
            leg_count: stages.legs.len() as u32,
            chunks: self.routes.chunks(),
            slot_bytes: fifos.slot_bytes,
            fifos: fifos.slices,
            slices: fifos.slices,
            unused: 0,
            grain,
            even_piece_bytes,
        };
        Ok(*self.relay.get_or_init(|| relay))
    }
}

impl Communicator {
    /// The name of the schedule that was last chosen for an uneven call or a dispatcher.
    #[doc(hidden)]
    pub fn last_routes(&self) -> Option<String> {
        lock(&self.state).uneven.latest.as_ref().map(|it| it.name.clone())
    }

    /// The schedule that an all-to-all of `bytes` would run. The log names `call` as its reason.
    pub(super) fn choose_routes(
        &self,
        state: &mut State,
        algorithm: Option<&Algorithm>,
        (call, bytes): (&'static str, u64),
    ) -> Result<Arc<Routed>> {
        state.check_awake()?;
        let number = algorithm.map(|it| *it.number);
        if number.is_some() && !state.uneven.selections.contains_key(&number) {
            self.make_room_for(state, algorithm);
        }
        let uneven = &mut state.uneven;
        let (selection, loaded) = match uneven.selections.entry(number) {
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
                let selection =
                    self.selection(Key { kind, root: 0, placement, algorithm: number }, algorithm)?;
                let loaded = vec![None; selection.candidates().len()];
                entry.insert((selection, loaded))
            }
        };
        let index = selection.choose(bytes, Reach::Expected).map_err(Error::usage)?;
        let routed = match &loaded[index] {
            Some(routed) => Arc::clone(routed),
            None => {
                let candidate = &selection.candidates()[index];
                let routes = self.bounded(|| candidate.routes()).map_err(Error::usage)?;
                Arc::clone(loaded[index].insert(Arc::new(Routed {
                    name: candidate.name.clone(),
                    source: candidate.source.clone(),
                    fingerprint: routes.fingerprint(),
                    owner: number,
                    routes,
                    relay: Default::default(),
                    pipes: Default::default(),
                })))
            }
        };
        let is_logged = |it: &(_, Arc<Routed>)| it.0 == call && Arc::ptr_eq(&it.1, &routed);
        if self.options.log.shows_info() && !uneven.logged.iter().any(is_logged) {
            uneven.logged.push((call, Arc::clone(&routed)));
            let Routed { name, source, .. } = &*routed;
            let how = if routed.is_one_hop() { "in one hop" } else { "relayed" };
            let line = format_args!(
                "{call}, chosen as for an alltoall of {bytes} bytes: {name} ({source}), {how}"
            );
            self.options.log.info(self.rank, line);
        }
        uneven.latest = Some(Arc::clone(&routed));
        Ok(routed)
    }
}
