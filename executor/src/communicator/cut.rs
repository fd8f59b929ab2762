//! What a call's size, type and op decide: its program, its geometry and the ranks' signature.

use super::Communicator;
use super::control::Control;
use super::launcher::{Launcher, Routing};
use super::programs::Programs;
use super::watch::Signature;
use crate::network::LEAST_ZERO_COPY_BYTES;
use crate::operation::Call;
use crate::{DataType, Error, Result};
use msccl_algorithms::Reach;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol};
use msccl_kernels::records::*;
use msccl_kernels::{Combine, Routine};
use msccl_wiring::{Chunking, Executable, Unfit};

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
    /// Indexes into the programs: what selection chose, what runs for it, and what runs instead
    /// unless every rank offers its buffers.
    pub candidate: usize,
    pub program: usize,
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
    pub(super) fn cut(
        &self,
        (launcher, control): (&mut Launcher, &mut Control),
        programs: &mut Programs,
        (call, placement): (&Call, Placement),
        Request { combine, reach, .. }: Request,
    ) -> Result<Cut> {
        let candidate =
            programs.selection.choose(call.bytes(self.ranks), reach).map_err(Error::usage)?;
        programs.load(candidate, self, control)?;
        let substitute = programs[candidate].substitute;
        let serves = serves(&programs[candidate].executable, call, combine)?;
        let program = substitute.filter(|_| !serves).unwrap_or(candidate);
        let fallback = programs.candidate(candidate).fallback.filter(|_| self.may_withhold);
        for index in fallback.into_iter().chain([program]) {
            programs.load(index, self, control)?;
        }
        let executable = &*programs[program].executable;
        let chunking = executable.chunking(call.count as u64, call.dtype.size() as u64);
        let chunk_bytes = chunking.chunk_bytes;
        let (footprint, capacity) = (executable.footprint, self.layout.capacity(self.budget));

        let mut launch = self.blank_launch(control, call, placement, chunking, executable);
        if self.network.is_some()
            && self.budget.is_none()
            && placement == Placement::OutOfPlace
            && combine != Combine::ScaledSum
            && chunk_bytes >= LEAST_ZERO_COPY_BYTES
        {
            launch.flags |= LAUNCH_ZERO_COPY;
        }
        if executable.form == Form::Direct {
            launch.flags |= LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS;
        }
        if self.budget.is_some_and(|it| footprint.streams(chunk_bytes, &it)) {
            launch.flags |= LAUNCH_STREAMS;
        }
        let unfit = |reason: Unfit| Error::usage(format!("`{}` {reason}", executable.name));
        let (threads, mut slices) = footprint.grid(chunk_bytes, &capacity).map_err(unfit)?;
        if let Some(fallback) = fallback.map(|index| programs[index].executable.footprint) {
            fallback.grid(chunk_bytes, &capacity).map_err(unfit)?;
            slices = slices.min(fallback.most_slices(&capacity).map_err(unfit)?);
        }
        let tiles = |index: usize| {
            programs[index].executable.footprint.tiles(chunk_bytes, (threads, slices), &capacity)
        };
        let tiling = |it: usize| programs[it].executable.tiling(programs[it].pages, tiles(it));
        (launch.first, launch.second) = (tiling(program), fallback.map(tiling).unwrap_or_default());

        let spec = launcher.spec(call.element(), combine);
        let routine = match footprint.protocol {
            Protocol::Ll => Routine::Ll,
            Protocol::Ll128 => Routine::Ll128,
            Protocol::Simple => Routine::Simple,
        };
        let blocks = 1 + launch.first.blocks * slices;
        let mut routing = launcher.route(self, spec, routine, (blocks, threads))?;
        // Only the interpreter records a trace, and tells a proxy what it runs.
        if tiles(program).short && !spec.trace && self.network.is_none() {
            routing.short = executable.link_short(&self.layout, &self.arenas, &launch, threads);
        }
        Ok(Cut { candidate, program, fallback, routing, launch })
    }

    /// All but the tilings.
    fn blank_launch(
        &self,
        control: &Control,
        call: &Call,
        placement: Placement,
        chunking: Chunking,
        executable: &Executable,
    ) -> Launch {
        Launch {
            segment_bytes: chunking.segment_bytes,
            chunk_bytes: chunking.chunk_bytes,
            ..self.bare_launch(control, Signature::of(call, placement, executable.fingerprint))
        }
    }

    /// What is the same for all of a communicator's launches, and the signature.
    pub(super) fn bare_launch(&self, control: &Control, signature: Signature) -> Launch {
        let ll = self.layout.slots(Protocol::Ll);
        Launch {
            watch: signature.sign(self.faults.watch),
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

/// Whether a program can serve the call without a substitute. Fails if not even one could.
fn serves(own: &Executable, call: &Call, combine: Combine) -> Result<bool> {
    let chunking = own.chunking(call.count as u64, call.dtype.size() as u64);
    if call.kind == CollectiveKind::Custom && chunking.ragged {
        return Err(Error::argument(format!(
            "`{}` is a custom collective of {} chunks, so its count must be a multiple of that, not {}",
            own.name,
            own.segment_chunks(),
            call.count
        )));
    }
    if combine == Combine::DividedSum && !own.values.sums_complete {
        return Err(Error::argument(format!(
            "`{}` does not sum over all ranks, so it cannot average integers",
            own.name
        )));
    }
    let unfit = (chunking.ragged && !own.values.keep_positions)
        || (chunking.moves_borders && call.dtype.is_float())
        || (own.rounds_early && call.element().is_narrow_float() && combine.adds())
        || (combine == Combine::ScaledSum && !own.values.outputs_written);
    Ok(!unfit)
}
