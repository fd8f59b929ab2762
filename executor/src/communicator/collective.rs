//! From a call to the arguments of its launch: selection, geometry and the ranks' signature.

use super::fault::{COUNT_BITS, COUNT_MASK};
use super::launcher::{Routing, Work};
use super::repertoire::{Key, Repertoire};
use super::{Communicator, State};
use crate::cpu::arithmetic::nearest;
use crate::error::lock;
use crate::network::LEAST_LENT_BYTES;
use crate::operation::Call;
use crate::plan::{Chunking, Plan};
use crate::{Address, DataType, Error, ReduceOp, Result, Scalar};
use msccl_algorithms::{Menu, Reach};
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Rank};
use msccl_kernels::records::*;
use msccl_kernels::{Combine, Fp8Flavour, Routine};
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// A repertoire, with its plans on this rank's device.
pub(super) struct Prepared {
    pub repertoire: Arc<Repertoire>,
    addresses: Vec<Address>,
    /// For each plan, whether the log has shown it or will not.
    logged: Vec<bool>,
}

/// What a call ran.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub algorithm: String,
    pub source: String,
    pub form: Form,
    pub protocol: Protocol,
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}/{}", self.algorithm, self.form, self.protocol)
    }
}

impl Prepared {
    fn choice(&self, plan: usize) -> Choice {
        let Repertoire { menu, plans, substitutes, .. } = &*self.repertoire;
        let candidate = substitutes.iter().position(|&it| it == Some(plan)).unwrap_or(plan);
        let candidate = &menu.candidates()[candidate];
        Choice {
            algorithm: candidate.name.clone(),
            source: candidate.source.clone(),
            form: plans[plan].variant.form(),
            protocol: plans[plan].protocol,
        }
    }
}

/// How a call's op is computed.
struct Reduction {
    dtype: DataType,
    combine: Combine,
    scalar: Scalar,
}

impl Reduction {
    fn new(call: &Call, ranks: usize, fp8: Fp8Flavour) -> Self {
        let dtype = if call.kind.reduces() { call.dtype } else { DataType::U8 };
        let scalar = match call.op {
            ReduceOp::Avg if dtype.is_float() => {
                Scalar::Bits(nearest(dtype, fp8, 1.0 / ranks as f64))
            }
            ReduceOp::Avg => Scalar::Bits(ranks as u64),
            ReduceOp::PreMulSum(scalar) => scalar,
            _ => Scalar::Bits(0),
        };
        Reduction { dtype, combine: call.op.combine(dtype), scalar }
    }
}

impl Communicator {
    #[doc(hidden)]
    pub fn last_choice(&self) -> Option<Choice> {
        let state = lock(&self.state);
        state.last_choice.map(|(key, plan)| state.prepared[&key].choice(plan))
    }

    /// Does all that can fail or take long, so that the ranks of a group then launch together.
    pub(super) fn prepare_collective(
        &self,
        state: &mut State,
        call: &Call,
        mut emit: impl FnMut(Work),
    ) -> Result<()> {
        let placement = call.placement(self.rank, self.ranks)?;
        let key = Key {
            kind: call.kind,
            root: call.root,
            placement,
            algorithm: call.algorithm.as_ref().map(|it| it.number),
        };
        let prepared = match state.prepared.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let repertoire = self.team.repertoire(key, || self.repertoire(key, call))?;
                let place = |plan: &Plan| {
                    state.control.store(&plan.place(self.rank, &self.layout, &self.arenas))
                };
                let addresses = repertoire.plans.iter().map(place).collect::<Result<Vec<_>>>()?;
                if let Some(network) = &self.network {
                    for (&plan, itineraries) in addresses.iter().zip(&repertoire.itineraries) {
                        network.learn(plan, Arc::clone(&itineraries[self.rank]));
                    }
                }
                entry.insert(Prepared {
                    logged: vec![!self.options.log.shows_info(); addresses.len()],
                    repertoire,
                    addresses,
                })
            }
        };
        let reach = match &state.windows {
            // A peer that read our input would need our scalar too.
            _ if matches!(call.op, ReduceOp::PreMulSum(_)) => Reach::Never,
            Some(windows) if !windows.expected => Reach::Unknown,
            _ => Reach::Expected,
        };
        let reduction = Reduction::new(call, self.ranks, self.device.fp8());
        let repertoire = &*prepared.repertoire;
        let candidate =
            repertoire.menu.choose(call.bytes(self.ranks), reach).map_err(Error::usage)?;
        let (index, chunking) = choose_plan(repertoire, candidate, call, &reduction)?;
        let plan = &repertoire.plans[index];

        let mut launch = self.blank_launch(&state.control, call, &reduction, chunking, plan);
        if self.network.is_some()
            && self.budget.is_none()
            && placement == Placement::OutOfPlace
            && reduction.combine != Combine::ScaledSum
            && chunking.chunk_bytes >= LEAST_LENT_BYTES
        {
            launch.flags |= LAUNCH_LENDS;
        }
        let mut second = None;
        if plan.variant.form() == Form::Direct {
            launch.flags = LAUNCH_DIRECT | LAUNCH_OFFERS_BUFFERS;
            if let Some(windows) = &mut state.windows {
                second = repertoire.menu.candidates()[candidate].fallback;
                windows.offer(self, &mut state.control, call, &mut launch)?;
            }
        }
        if self.budget.as_ref().is_some_and(|it| plan.streams(chunking.chunk_bytes, it)) {
            launch.flags |= LAUNCH_STREAMS;
        }
        let (threads, mut slices) =
            self.budget.as_ref().map_or(Ok((1, 1)), |it| plan.grid(chunking.chunk_bytes, it))?;
        for index in second.into_iter().chain([index]) {
            slices = slices
                .min(repertoire.plans[index].most_slices(&self.layout, self.budget.as_ref())?);
        }
        if let Some((second, budget)) = second.zip(self.budget.as_ref()) {
            repertoire.plans[second].grid(chunking.chunk_bytes, budget)?;
        }
        let run = |index: usize| Run {
            plan: prepared.addresses[index],
            ..repertoire.plans[index].run(
                self.rank,
                chunking.chunk_bytes,
                (threads, slices),
                &self.layout,
                self.budget.as_ref(),
            )
        };
        (launch.first, launch.second) = (run(index), second.map(run).unwrap_or_default());
        if self.options.trace {
            let fallback = second.map(|index| &repertoire.plans[index]);
            state.tracer.arm(&self.device, &mut launch, plan, fallback)?;
        }

        let spec = state.launcher.spec(reduction.dtype, reduction.combine);
        let routine = match plan.protocol {
            Protocol::Ll => Routine::Ll,
            Protocol::Ll128 => Routine::Ll128,
            Protocol::Simple => Routine::Simple,
        };
        let blocks = 1 + launch.first.blocks * slices;
        let routing = state.launcher.route(self, spec, routine, (blocks, threads))?;
        emit(Work::Collective(routing, launch));
        if let Some(source) = call.bias.filter(|_| call.count > 0) {
            let bytes = chunking.segment_bytes;
            let grid = Routing::spread(call.count as u64, self.budget.as_ref());
            let routing = state.launcher.route(self, spec, Routine::Accumulate, grid)?;
            emit(Work::Accumulate(routing, Accumulate { target: call.output, source, bytes }));
        }

        let withheld = second.filter(|_| launch.flags & LAUNCH_OFFERS_BUFFERS == 0);
        let (chosen, remark) = match (withheld, second) {
            (Some(staged), _) => (staged, "; this rank's buffers are not registered and mapped"),
            (_, Some(_)) => (index, "; staged instead while any peer's buffers are not registered"),
            _ if index != candidate => (index, "; its written form cannot serve this count or op"),
            _ => (index, ""),
        };
        state.last_choice = Some((key, chosen));
        if !std::mem::replace(&mut prepared.logged[chosen], true) {
            self.log_choice(&prepared.choice(chosen), key, call, remark);
        }
        Ok(())
    }

    fn repertoire(&self, key: Key, call: &Call) -> Result<Repertoire> {
        let menu = match &call.algorithm {
            Some(algorithm) => algorithm.menu.clone().map(Ok).unwrap_or_else(|| {
                let schedule = Arc::clone(&algorithm.schedule);
                Menu::of(schedule, key.placement, &self.options.settings, self.fabric).map(Arc::new)
            }),
            None => self.selector.menu(key.kind, Rank::new(key.root), key.placement).map(Arc::new),
        };
        Repertoire::new(menu.map_err(Error::usage)?, self.budget.is_none(), &self.hosts)
    }

    /// All but the runs.
    fn blank_launch(
        &self,
        control: &super::control::Control,
        call: &Call,
        reduction: &Reduction,
        chunking: Chunking,
        plan: &Plan,
    ) -> Launch {
        let mut hasher = DefaultHasher::new();
        (call.kind, call.count, call.dtype, reduction.combine, plan.fingerprint).hash(&mut hasher);
        let shown_count = (call.count as u64).min(COUNT_MASK);
        let (scalar, scalar_address) = match reduction.scalar {
            Scalar::Bits(bits) => (bits, 0),
            Scalar::At(address) => (0, address),
        };
        let ll = self.layout.slots(Protocol::Ll);
        Launch {
            watch: self.faults.watch,
            input: call.input,
            output: call.output,
            segment_bytes: chunking.segment_bytes,
            chunk_bytes: chunking.chunk_bytes,
            signature: (hasher.finish() << COUNT_BITS | shown_count) & (u64::MAX >> 8),
            scalar,
            scalar_address,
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

    fn log_choice(&self, choice: &Choice, key: Key, call: &Call, remark: &str) {
        let Choice { algorithm, source, form, protocol } = choice;
        let (Key { kind, placement, .. }, bytes) = (key, call.bytes(self.ranks));
        self.options.log.info(
            self.rank,
            format_args!("{kind} of {bytes} bytes, {placement}: {algorithm} ({source}), {form}, {protocol}{remark}"),
        );
    }
}

/// The candidate's own plan, or its substitute.
fn choose_plan(
    repertoire: &Repertoire,
    candidate: usize,
    call: &Call,
    reduction: &Reduction,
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
    if reduction.combine == Combine::DividedSum && !plan.sums_complete {
        return Err(Error::argument(format!(
            "`{}` does not sum over all ranks, so it cannot average integers",
            header.name
        )));
    }
    let unfit = (chunking.ragged && !plan.keeps_positions)
        || (reduction.combine == Combine::ScaledSum && !plan.writes_every_output);
    Ok(match repertoire.substitutes[candidate].filter(|_| unfit) {
        Some(substitute) => (substitute, cut(&repertoire.plans[substitute])),
        None => (candidate, chunking),
    })
}
