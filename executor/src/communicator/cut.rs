//! What a call's size, type and op decide: its plan, its geometry and the ranks' signature.

use super::Communicator;
use super::collective::Prepared;
use super::control::Control;
use super::fault::{COUNT_BITS, COUNT_MASK};
use super::launcher::{Launcher, Routing};
use super::repertoire::Repertoire;
use crate::network::LEAST_LENT_BYTES;
use crate::operation::Call;
use crate::plan::{Chunking, Plan};
use crate::{DataType, Error, Result};
use msccl_algorithms::Reach;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol};
use msccl_kernels::records::*;
use msccl_kernels::{Combine, Routine};
use std::hash::{DefaultHasher, Hash, Hasher};

/// Cutting takes as long as the rest of a small call, and applications repeat a few sizes.
const KEPT_CUTS: usize = 16;

/// All that a cut depends on, within one kind of call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub count: usize,
    pub dtype: DataType,
    pub combine: Combine,
    pub reach: Reach,
}

pub(super) struct Cut {
    /// Indexes into the repertoire: what selection chose, what runs for it, and what runs instead
    /// unless every rank offers its buffers.
    pub candidate: usize,
    pub plan: usize,
    pub fallback: Option<usize>,
    pub routing: Routing,
    /// Without the call's buffers and scalar.
    pub launch: Launch,
}

/// The latest cuts of one kind of call.
pub(super) struct Cuts {
    kept: Vec<(Request, Cut)>,
    oldest: usize,
}

impl Cuts {
    pub fn new() -> Self {
        Cuts { kept: Vec::with_capacity(KEPT_CUTS), oldest: 0 }
    }

    pub fn find(&self, request: Request) -> Option<usize> {
        self.kept.iter().position(|it| it.0 == request)
    }

    pub fn get(&self, place: usize) -> &Cut {
        &self.kept[place].1
    }

    /// Gives its place.
    pub fn keep(&mut self, request: Request, cut: Cut) -> usize {
        if self.kept.len() < KEPT_CUTS {
            self.kept.push((request, cut));
            return self.kept.len() - 1;
        }
        let place = self.oldest;
        (self.kept[place], self.oldest) = ((request, cut), (place + 1) % KEPT_CUTS);
        place
    }
}

impl Communicator {
    /// `may_withhold` says that some rank's buffers may be out of its peers' reach.
    pub(super) fn cut(
        &self,
        (launcher, control): (&mut Launcher, &Control),
        prepared: &Prepared,
        (call, placement): (&Call, Placement),
        Request { combine, reach, .. }: Request,
        may_withhold: bool,
    ) -> Result<Cut> {
        let Repertoire { menu, plans, .. } = &*prepared.repertoire;
        let candidate = menu.choose(call.bytes(self.ranks), reach).map_err(Error::usage)?;
        let (index, chunking) = choose_plan(&prepared.repertoire, candidate, call, combine)?;
        let (plan, chunk_bytes, budget) =
            (&plans[index], chunking.chunk_bytes, self.budget.as_ref());

        let mut launch = self.blank_launch(control, call, combine, chunking, plan);
        if self.network.is_some()
            && budget.is_none()
            && placement == Placement::OutOfPlace
            && combine != Combine::ScaledSum
            && chunk_bytes >= LEAST_LENT_BYTES
        {
            launch.flags |= LAUNCH_LENDS;
        }
        let mut fallback = None;
        if plan.variant.form() == Form::Direct {
            launch.flags = LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS;
            fallback = menu.candidates()[candidate].fallback.filter(|_| may_withhold);
        }
        if budget.is_some_and(|it| plan.streams(chunk_bytes, it)) {
            launch.flags |= LAUNCH_STREAMS;
        }
        let (threads, mut slices) = budget.map_or(Ok((1, 1)), |it| plan.grid(chunk_bytes, it))?;
        for index in fallback.into_iter().chain([index]) {
            slices = slices.min(plans[index].most_slices(&self.layout, budget)?);
        }
        if let Some((fallback, budget)) = fallback.zip(budget) {
            plans[fallback].grid(chunk_bytes, budget)?;
        }
        let run = |index: usize| Run {
            plan: prepared.addresses[index],
            ..plans[index].run(self.rank, chunk_bytes, (threads, slices), &self.layout, budget)
        };
        (launch.first, launch.second) = (run(index), fallback.map(run).unwrap_or_default());

        let spec = launcher.spec(call.element(), combine);
        let routine = match plan.protocol {
            Protocol::Ll => Routine::Ll,
            Protocol::Ll128 => Routine::Ll128,
            Protocol::Simple => Routine::Simple,
        };
        let blocks = 1 + launch.first.blocks * slices;
        let routing = launcher.route(self, spec, routine, (blocks, threads))?;
        Ok(Cut { candidate, plan: index, fallback, routing, launch })
    }

    /// All but the runs.
    fn blank_launch(
        &self,
        control: &Control,
        call: &Call,
        combine: Combine,
        chunking: Chunking,
        plan: &Plan,
    ) -> Launch {
        let mut hasher = DefaultHasher::new();
        (call.kind, call.count, call.dtype, combine, plan.fingerprint).hash(&mut hasher);
        let shown_count = (call.count as u64).min(COUNT_MASK);
        let ll = self.layout.slots(Protocol::Ll);
        Launch {
            watch: self.faults.watch,
            segment_bytes: chunking.segment_bytes,
            chunk_bytes: chunking.chunk_bytes,
            signature: (hasher.finish() << COUNT_BITS | shown_count) & (u64::MAX >> 8),
            clocks: control.clocks,
            wiped: control.wiped,
            arenas: control.arenas,
            arena: self.arenas[self.rank],
            inboxes: control.inboxes,
            notices: self.network.as_ref().map_or(0, |it| it.mailbox.notices),
            half_bytes: self.layout.half_bytes,
            ll_offset: ll.start,
            ll_bytes: ll.end - ll.start,
            rank: self.rank as u32,
            ranks: self.ranks as u32,
            ..Launch::default()
        }
    }
}

/// The candidate's own plan, or its substitute.
fn choose_plan(
    repertoire: &Repertoire,
    candidate: usize,
    call: &Call,
    combine: Combine,
) -> Result<(usize, Chunking)> {
    // A custom collective is defined by its chunks, so their borders cannot move.
    let (plan, exact) = (&repertoire.plans[candidate], call.kind == CollectiveKind::Custom);
    let header = &plan.variant.program().header;
    let cut = |plan| Chunking::new(plan, call.count as u64, call.dtype.size() as u64, exact);
    let chunking = cut(plan);
    if exact && chunking.ragged {
        return Err(Error::argument(format!(
            "`{}` is a custom collective of {} chunks, so its count must be a multiple of that, not {}",
            header.name, header.shape.segment_chunks, call.count
        )));
    }
    if combine == Combine::DividedSum && !plan.sums_complete {
        return Err(Error::argument(format!(
            "`{}` does not sum over all ranks, so it cannot average integers",
            header.name
        )));
    }
    let unfit = (chunking.ragged && !plan.keeps_positions)
        || (combine == Combine::ScaledSum && !plan.writes_every_output);
    Ok(match repertoire.substitutes[candidate].filter(|_| unfit) {
        Some(substitute) => (substitute, cut(&repertoire.plans[substitute])),
        None => (candidate, chunking),
    })
}
