//! Works out what follows from a call's size, type and op: the program that runs, how the data is cut into
//! chunks and tiles, and the signature by which ranks check that they are in the same call.

use super::launcher::{Handshake, LaunchConfig};
use super::programs::{Program, Programs};
use super::watch::Signature;
use super::world::Context;
use crate::network::LEAST_ZERO_COPY_BYTES;
use crate::operation::Call;
use crate::{DataType, Error, Result};
use msccl_compiler::{CollectiveKind, Placement};
use msccl_kernels::records::*;
use msccl_kernels::{KernelSpec, Reduction};
use msccl_selection::Reach;
use msccl_wiring::Executable;
use msccl_wiring::launch::*;

/// Cutting takes as long as the rest of a small call, and applications repeat a few sizes.
const KEPT_CUTS: usize = 16;

/// All that a cut depends on, within one kind of call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request {
    pub count: usize,
    pub dtype: DataType,
    pub reduction: Reduction,
    pub reach: Reach,
}

pub(super) struct Cut {
    /// Indexes into the programs: what selection chose, what runs for it, and what runs instead
    /// unless every rank offers its buffers.
    pub candidate: usize,
    pub program: usize,
    pub fallback: Option<usize>,
    pub config: LaunchConfig,
    pub launch: CheckedLaunch,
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

impl Context<'_> {
    pub(super) fn cut(
        &mut self,
        programs: &mut Programs,
        (call, placement): (&Call, Placement),
        Request { reduction, reach, .. }: Request,
    ) -> Result<Cut> {
        let candidate =
            programs.selection.choose(call.bytes(self.world.ranks), reach).map_err(Error::usage)?;
        programs.load(candidate, self)?;
        let substitute = programs[candidate].substitute;
        let serves = serves(&programs[candidate].executable, call, reduction)?;
        let program = substitute.filter(|_| !serves).unwrap_or(candidate);
        programs.load(program, self)?;
        let Program { fallback, fingerprint, ref peers, .. } = programs[program];
        let loaded =
            |it: usize| Loaded { executable: &programs[it].executable, pages: programs[it].pages };
        let chosen = LaunchPrograms {
            first: loaded(program),
            fallback: fallback.map(loaded),
            peers: (&peers.0, peers.1),
        };
        let launcher = &self.resources.launcher;
        let spec = launcher.spec(call.element(), reduction);
        let blank = self.blank_launch(Signature::of(call, placement, fingerprint));
        let launch = self.checked_launch(blank, chosen, (call, placement), spec)?;
        let handshake = Handshake::with(peers.0.len(), self.world);
        let mut config =
            launcher.configure(self.world, (spec, launch.routine), launch.grid, handshake)?;
        config.short = launch.short;
        Ok(Cut { candidate, program, fallback, config, launch })
    }

    fn checked_launch(
        &self,
        blank: Launch,
        programs: LaunchPrograms<'_>,
        (call, placement): (&Call, Placement),
        KernelSpec { reduction, trace, .. }: KernelSpec,
    ) -> Result<CheckedLaunch> {
        let site = Site {
            layout: &self.world.layout,
            arenas: &self.world.arenas,
            may_withhold: self.world.may_withhold(),
        };
        let elements = Elements {
            count: call.count as u64,
            bytes_each: call.dtype.size() as u64,
            scales_inputs: reduction.scales(),
            divides_sums: reduction == Reduction::DividedSum,
        };
        let name = &programs.first.executable.name;
        let mut plan = plan_launch(blank, programs, &site, elements)
            .map_err(|reason| Error::usage(format!("`{name}` {reason}")))?;
        if self.network.is_some()
            && self.world.budget().is_none()
            && placement == Placement::OutOfPlace
            && !elements.scales_inputs
            && plan.launch.chunk_bytes >= LEAST_ZERO_COPY_BYTES
        {
            plan.launch.flags |= LAUNCH_ZERO_COPY;
        }
        // Only the interpreter records a trace, and tells a proxy what it runs.
        plan.short.take_if(|_| trace || self.world.layout.is_networked());
        check_launch(plan, programs, &site, elements).map_err(|fault| {
            Error::usage(format!("`{name}` cannot run, by a fault in msccl itself: {fault}"))
        })
    }
}

/// Whether a program can serve the call without a substitute. Fails if not even one could.
fn serves(own: &Executable, call: &Call, reduction: Reduction) -> Result<bool> {
    let chunking = own.chunking(call.count as u64, call.dtype.size() as u64);
    if call.kind == CollectiveKind::Custom && chunking.ragged {
        return Err(Error::argument(format!(
            "`{}` is a custom collective of {} chunks, so its count must be a multiple of that, not {}",
            own.name,
            own.segment_chunks(),
            call.count
        )));
    }
    if reduction == Reduction::DividedSum && !own.values.sums_complete {
        return Err(Error::argument(format!(
            "`{}` does not sum over all ranks, so it cannot average integers",
            own.name
        )));
    }
    let unfit = (chunking.ragged && !own.values.keep_positions)
        || (chunking.moves_borders && call.dtype.is_float())
        || (own.rounds_early && call.element().is_narrow_float() && reduction.adds())
        || (reduction.scales() && !own.values.outputs_written);
    Ok(!unfit)
}
