//! Turns a collective call into the arguments of its kernel launch, and into its line in the log.

use super::cut::{Cuts, Request};
use super::launcher::{Handshake, LaunchConfig, Work};
use super::programs::{Key, Programs};
use super::trace::Tracer;
use super::world::Context;
use crate::mechanism::Mechanism;
use crate::operation::Call;
use crate::{Algorithm, Error, ReduceOp, Result, Scalar, Stream};
use msccl_compiler::{Form, Protocol, Rank};
use msccl_devices::DeviceInternals;
use msccl_kernels::Routine;
use msccl_kernels::arithmetic::nearest;
use msccl_kernels::records::*;
use msccl_selection::{Reach, Selection};
use msccl_wiring::{Budget, Connection, Grid};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// What a rank keeps for its even collectives.
#[derive(Default)]
pub(super) struct Collectives {
    pub prepared: FxHashMap<Key, Prepared>,
    pub tracer: Tracer,
    /// The kind of the latest call, and the index of its program.
    latest: Option<(Key, usize)>,
}

/// What a rank keeps for one kind of call.
pub(super) struct Prepared {
    programs: Programs,
    cuts: Cuts,
}

/// What a call ran.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub algorithm: String,
    pub source: String,
    pub form: Form,
    pub protocol: Protocol,
    /// `None` unless selection has set them.
    pub stages: Option<u64>,
    /// How this rank reaches each peer. A path that cannot carry `protocol` has Simple.
    pub connections: Vec<(Rank, Connection)>,
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}/{}", self.algorithm, self.form, self.protocol)
    }
}

impl Prepared {
    fn choice(&self, program: usize) -> Choice {
        let (candidate, executable) =
            (self.programs.candidate(program), &self.programs[program].executable);
        Choice {
            algorithm: candidate.name.clone(),
            source: candidate.source.clone(),
            form: executable.form,
            protocol: executable.footprint.protocol,
            stages: candidate.stages(),
            connections: executable.connections.clone(),
        }
    }
}

impl Collectives {
    pub fn last_choice(&self) -> Option<Choice> {
        self.latest.and_then(|(key, program)| Some(self.prepared.get(&key)?.choice(program)))
    }

    /// Does all that can fail or take long, so that the ranks of a group then launch together. Gives `None` for a call
    /// of no elements. As in NCCL, that does nothing, and its peers need not make it.
    pub fn prepare(
        &mut self,
        cx: &mut Context<'_>,
        call: &Call,
        stream: Stream,
    ) -> Result<Option<(LaunchConfig, Launch)>> {
        let world = cx.world;
        let placement = call.placement(world.rank, world.ranks)?;
        if call.count == 0 {
            return Ok(None);
        }
        let key = Key {
            is_uneven: false,
            kind: call.kind,
            root: call.root,
            placement,
            algorithm: call.algorithm.as_ref().map(|it| *it.number),
        };
        let prepared = match self.prepared.get_mut(&key) {
            Some(prepared) => prepared,
            None => {
                let prepared = cx.prepare_kind(key, call)?;
                self.prepared.entry(key).or_insert(prepared)
            }
        };
        let reach = match &cx.resources.windows {
            // A peer that read our input would need our scalar too.
            _ if matches!(call.op, ReduceOp::PreMulSum(_)) => Reach::Never,
            Some(windows) if !windows.expected && !cx.registers_in_graph(stream)? => Reach::Unknown,
            _ => Reach::Expected,
        };
        let reduction = call.reduction(world.ranks);
        let request = Request { count: call.count, dtype: call.dtype, reduction, reach };
        let place = match prepared.cuts.find(request) {
            Some(place) => place,
            None => {
                let cut = cx.cut(&mut prepared.programs, (call, placement), request)?;
                prepared.cuts.keep(request, cut)
            }
        };
        let cut = prepared.cuts.get(place);

        let mut launch = Launch { input: call.input, output: call.output, ..cut.launch.launch };
        match cx.scalar(call) {
            Scalar::Bits(bits) => launch.scalar = bits,
            Scalar::At(address) => launch.scalar_address = address,
        }
        if world.may_withhold() && launch.flags & LAUNCH_DIRECT != 0 {
            let (input_bytes, output_bytes) = call.buffer_bytes(world.rank, world.ranks);
            let buffers =
                [call.input..call.input + input_bytes, call.output..call.output + output_bytes];
            match cx.offer(buffers, stream)? {
                Some(offsets) => [launch.input_peer_offsets, launch.output_peer_offsets] = offsets,
                None => launch.flags &= !LAUNCH_OFFERS_BUFFERS,
            }
        }
        if let Some(variant) = &prepared.programs[cut.program].variant {
            let fallback = cut.fallback.and_then(|index| prepared.programs[index].variant.as_ref());
            self.tracer.arm(&world.device, &mut launch, variant, fallback)?;
        }

        let (chosen, remark) = match cut.fallback {
            Some(staged) if launch.flags & LAUNCH_OFFERS_BUFFERS == 0 => {
                (staged, "; this rank's buffers are out of its peers' reach")
            }
            Some(_) => (cut.program, "; staged instead while any peer's buffers are out of reach"),
            None if cut.program == cut.candidate => (cut.program, ""),
            None => (cut.program, "; its written form cannot serve this count, type or op"),
        };
        self.latest = Some((key, chosen));
        if cx.faults.notes_mechanisms() {
            cx.note_paths(prepared.programs[chosen].executable.connections.iter().copied());
            if cut.program != cut.candidate {
                cx.faults.note(Mechanism::Substitute);
            }
        }
        if !std::mem::replace(&mut prepared.programs[chosen].logged, true) {
            cx.log_choice(&prepared.choice(chosen), key, call, remark);
        }
        if let Some(recorder) = &mut cx.resources.recorder {
            launch.flags |= recorder.collective(key, call, || prepared.choice(chosen));
        }
        Ok(Some((cut.config, launch)))
    }
}

impl Context<'_> {
    /// What follows the collective, if the call has a bias.
    pub(super) fn prepare_bias(&self, call: &Call) -> Result<Option<Work>> {
        let Some(source) = call.bias else { return Ok(None) };
        let launcher = &self.resources.launcher;
        let spec = launcher.spec(call.dtype, call.op.reduction(call.dtype));
        let on_gpu = |budget: Budget| {
            let threads = budget.widest();
            let workers = call.count.div_ceil(threads as usize).min(budget.blocks as usize) as u32;
            Grid { workers, threads, is_gated: false }
        };
        let grid = self.world.budget().map_or(Grid::CPU, on_gpu);
        let config =
            launcher.configure(self.world, (spec, Routine::Accumulate), grid, Handshake::None)?;
        let bytes = call.bytes(self.world.ranks);
        Ok(Some(Work::Accumulate(
            config,
            Accumulate { target: call.output, source, bytes, ..Accumulate::default() },
        )))
    }

    /// The factor of a scaled sum, or the divisor of a divided one.
    fn scalar(&self, call: &Call) -> Scalar {
        match call.op {
            ReduceOp::Avg if call.reduction(self.world.ranks).scales() => Scalar::Bits(nearest(
                call.dtype,
                self.world.device.fp8(),
                1.0 / self.world.ranks as f64,
            )),
            ReduceOp::Avg => Scalar::Bits(self.world.ranks as u64),
            ReduceOp::PreMulSum(scalar) => scalar,
            _ => Scalar::Bits(0),
        }
    }

    /// For the first call of its kind.
    #[cold]
    fn prepare_kind(&mut self, key: Key, call: &Call) -> Result<Prepared> {
        let selection = self.selection(key, call.algorithm.as_ref())?;
        Ok(Prepared {
            programs: Programs::new((selection, key.algorithm), self)?,
            cuts: Cuts::new(),
        })
    }

    /// The winners for a kind of call. It logs what they pass over.
    pub(super) fn selection(&self, key: Key, named: Option<&Algorithm>) -> Result<Arc<Selection>> {
        let selection = self.team.select(key, || self.world.bounded(|| self.select(key, named)))?;
        selection.warning().iter().for_each(|line| self.world.options.log.unhonoured(line));
        selection
            .passed_over()
            .iter()
            .for_each(|line| self.world.options.log.info(self.world.rank, line));
        Ok(selection)
    }

    fn select(&self, key: Key, named: Option<&Algorithm>) -> Result<Arc<Selection>> {
        let selection = match named {
            Some(algorithm) => algorithm.selection.clone().map(Ok).unwrap_or_else(|| {
                let schedule = Arc::clone(&algorithm.schedule);
                self.world.selector.select_for(schedule, key.placement).map(Arc::new)
            }),
            None if key.is_uneven => self.world.selector.select_uneven().map(Arc::new),
            None => self
                .world
                .selector
                .select(key.kind, Rank::new(key.root), key.placement)
                .map(Arc::new),
        };
        selection.map_err(Error::usage)
    }

    fn log_choice(&self, choice: &Choice, key: Key, call: &Call, remark: &str) {
        let Choice { algorithm, source, form, protocol, stages, connections } = choice;
        let stages = stages.map(|it| format!(" in {it} stages")).unwrap_or_default();
        let simple = |it: &(_, _)| it.1 == Connection::Messages(Protocol::Simple);
        let mixed = match connections.iter().filter(|it| simple(it)).count() {
            peers @ 1.. if *protocol != Protocol::Simple => {
                format!(" (Simple to {peers} of its peers)")
            }
            _ => String::new(),
        };
        let (Key { kind, placement, .. }, bytes) = (key, call.bytes(self.world.ranks));
        self.world.options.log.info(
            self.world.rank,
            format_args!("{kind} of {bytes} bytes, {placement}: {algorithm} ({source}), {form}{stages}, {protocol}{mixed}{remark}"),
        );
    }
}
