//! A schedule in one form and protocol: its predicted time, and how to compile it when it is chosen.

use super::invariance::Class;
use super::tuning::by_name;
use super::uneven::UnevenTimes;
use super::{Fabric, SelectError};
use msccl_algorithms::{LoadOptions, load};
use msccl_compiler::{
    CollectiveKind, Form, Placement, Program, Protocol, Schedule, Stages, Variant, limits, memory,
    optimize_in_stages,
};
use msccl_cost::{Estimate, Extrapolation};
use msccl_wiring::{Path, Paths};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub name: String,
    /// A path, or `built-in`.
    pub source: String,
    pub protocol: Protocol,
    /// For a direct candidate, the index of the staged one that runs in its place when some rank's
    /// buffers cannot be reached.
    pub fallback: Option<usize>,
    prediction: Prediction,
    recipe: Arc<Recipe>,
}

/// All that selection needs to know of a candidate. It is small, and is what the cache keeps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Prediction {
    #[serde(with = "by_name")]
    pub form: Form,
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    /// Whether selection has given each step a stage of its own, so that tiles pipeline.
    pub is_pipelined: bool,
    /// Counted from the schedule's first prediction.
    pub fallback: Option<usize>,
    pub demands: Demands,
    pub time: Time,
    pub class: Class,
    /// The program, where it was compiled for the prediction and is worth keeping.
    #[serde(skip)]
    pub variant: Option<Arc<Variant>>,
}

/// A schedule's predictions, of which there is at least one, or why it cannot run.
pub(super) type Predictions = Result<Vec<Prediction>, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Time {
    Estimated(Arc<Estimate>),
    Extrapolated(Arc<Extrapolation>),
    Uneven(Arc<UnevenTimes>),
}

/// What a program asks of the compiler and of a GPU.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Demands {
    /// The chunks that all ranks read and write, which the time to compile it follows.
    pub accesses: u64,
    /// The most blocks on a rank, and the most operands in a transfer.
    pub blocks: u64,
    pub width: u64,
}

/// How to compile a schedule's candidates for one kind of call.
#[derive(Clone, Debug)]
pub(super) struct Recipe {
    pub origin: Origin,
    pub kind: CollectiveKind,
    pub fabric: Fabric,
    /// The call's placement, and all that the optimised forms serve.
    pub placement: Placement,
    pub placements: Vec<Placement>,
    /// Those of the machine that it is predicted for.
    pub paths: Paths,
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    /// Its name with its arguments.
    BuiltIn(String, LoadOptions),
    Loaded(Arc<Schedule>),
}

impl Candidate {
    pub(super) fn new(name: &str, source: &str, recipe: &Arc<Recipe>, it: &Prediction) -> Self {
        Candidate {
            name: name.to_owned(),
            source: source.to_owned(),
            protocol: it.protocol,
            fallback: it.fallback,
            prediction: it.clone(),
            recipe: Arc::clone(recipe),
        }
    }

    pub fn form(&self) -> Form {
        self.prediction.form
    }

    /// The stages that selection has shared a rank's steps among. `None` if it runs as its author
    /// set it.
    pub fn stages(&self) -> Option<u64> {
        // The direct form has one more block, which only waits for the peers.
        let waiting = u64::from(self.form() == Form::Direct);
        self.prediction.is_pipelined.then(|| self.prediction.demands.blocks - waiting)
    }

    /// What the cost model expects of a call whose larger buffer has `bytes`.
    pub fn predicted_us(&self, bytes: u64) -> f64 {
        match &self.prediction.time {
            Time::Estimated(estimate) => estimate.time_us(bytes),
            Time::Extrapolated(extrapolation) => extrapolation.time_us(bytes),
            Time::Uneven(times) => times.time_us(bytes),
        }
    }

    /// Whether the prediction comes from the schedule's programs for smaller machines.
    pub fn is_extrapolated(&self) -> bool {
        matches!(self.prediction.time, Time::Extrapolated(_))
    }

    pub(super) fn class(&self) -> &Class {
        &self.prediction.class
    }

    /// The collective, the number of ranks, and that of nodes.
    pub(super) fn call(&self) -> (CollectiveKind, usize, usize) {
        (self.recipe.kind, self.recipe.fabric.ranks, self.recipe.fabric.nodes)
    }

    pub(super) fn accesses(&self) -> u64 {
        self.prediction.demands.accesses
    }

    pub(super) fn set_time(&mut self, time: Time) {
        self.prediction.time = time;
    }

    /// Compiles a built-in, each time that it is asked.
    pub fn schedule(&self) -> Result<Arc<Schedule>, SelectError> {
        self.recipe.schedule().map_err(|reason| self.cannot_compile(&reason))
    }

    /// The program that runs. Most candidates never do, so it is compiled only now, and not kept.
    pub fn variant(&self) -> Result<Arc<Variant>, SelectError> {
        if let Some(variant) = &self.prediction.variant {
            return Ok(Arc::clone(variant));
        }
        check_memory(&self.name, self.prediction.demands.accesses)?;
        let schedule = self.schedule()?;
        if self.prediction.class == Class::Presumed {
            Class::of(&schedule).map_err(|reason| self.cannot_compile(&reason))?;
        }
        let variant = self.recipe.variant(&schedule, self.form(), self.prediction.is_pipelined);
        variant.map(Arc::new).map_err(|reason| self.cannot_compile(&reason))
    }

    /// For a written form, the staged one of the same program, which serves every count and op.
    #[must_use]
    pub fn substitute(&self) -> Candidate {
        let recipe =
            Recipe { placements: vec![self.recipe.placement], ..Recipe::clone(&self.recipe) };
        let prediction =
            Prediction { form: Form::Staged, variant: None, ..self.prediction.clone() };
        Candidate { prediction, recipe: Arc::new(recipe), ..self.clone() }
    }

    /// Equal for two candidates only if [`Self::variant`] is.
    pub(super) fn key(&self) -> String {
        let is_checked = self.prediction.class == Class::Presumed;
        let stages =
            (self.prediction.is_pipelined, self.recipe.most_stages(), self.recipe.budget());
        format!("{} {} {is_checked} {stages:?}", self.recipe.key(), self.form())
    }

    fn cannot_compile(&self, reason: &str) -> SelectError {
        let (name, ranks) = (&self.name, self.recipe.fabric.ranks);
        SelectError::Compile(format!("cannot compile `{name}` for {ranks} ranks: {reason}"))
    }
}

/// Memory differs between hosts, so a lack of it is an error, and never a reason to choose another.
pub(super) fn check_memory(name: &str, accesses: u64) -> Result<(), SelectError> {
    memory::check(name, accesses * memory::BYTES_TO_PREPARE)
        .map_err(|fault| SelectError::Compile(fault.to_string()))
}

impl Recipe {
    pub fn key(&self) -> String {
        let origin = match &self.origin {
            Origin::BuiltIn(name, options) => format!("{name} {options:?}"),
            Origin::Loaded(schedule) => {
                format!("{:?} {:016x}", schedule.header().name, super::files::digest(schedule))
            }
        };
        format!("{origin} {} {:?} {:?}", self.placement, self.placements, self.paths)
    }

    pub fn schedule(&self) -> Result<Arc<Schedule>, String> {
        match &self.origin {
            Origin::Loaded(schedule) => Ok(Arc::clone(schedule)),
            Origin::BuiltIn(name, options) => {
                load(name, options).map(|it| Arc::new(it.schedule)).map_err(|it| it.to_string())
            }
        }
    }

    /// Each stage is a block, and the direct form has one more, which waits for the peers.
    pub fn most_stages(&self) -> u8 {
        self.fabric.blocks.saturating_sub(1).clamp(1, limits::STAGES.into()) as u8
    }

    /// One thread of the CPU takes all blocks in turn, and an all-to-all across hosts waits for the network.
    /// So neither gains by more blocks than stages.
    fn budget(&self) -> u32 {
        let Fabric { cpu, nodes, blocks, .. } = self.fabric;
        let is_idle = cpu || (nodes > 1 && self.kind == CollectiveKind::AllToAll);
        if is_idle { 0 } else { blocks.min(limits::STAGES.into()) as u32 }
    }

    pub fn variant(
        &self,
        schedule: &Schedule,
        form: Form,
        is_pipelined: bool,
    ) -> Result<Variant, String> {
        if form == Form::Written {
            let proof = schedule.for_placement(self.placement);
            return Ok(Variant::written(proof.ok_or_else(|| serves_only(schedule))?));
        }
        // The same proof whatever this rank's placement, since its peers' may differ.
        let proof = schedule.for_placement(self.placements[0]).unwrap_or(&schedule.proofs()[0]);
        let in_reach = |one, other| self.paths.between(one, other).is_direct();
        let stages = Stages {
            most: if is_pipelined { u8::MAX } else { schedule.header().stages }
                .min(self.most_stages()),
            budget: self.budget(),
            crosses_network: self.paths.any(Path::is_network),
        };
        optimize_in_stages(proof, form, &self.placements, &in_reach, stages)
            .map_err(|faults| format!("it has no {form} form: {}", faults[0]))
    }
}

pub(super) fn serves_only(schedule: &Schedule) -> String {
    format!("it serves only {} calls", schedule.proofs()[0].placement())
}

impl Demands {
    pub fn of(program: &Program) -> Self {
        let blocks = program.ranks.iter().map(|rank| rank.blocks.len() as u64).max();
        let mut demands = Demands { blocks: blocks.unwrap_or(0), ..Demands::default() };
        for transfer in program.steps().flat_map(|(_, step)| &step.transfers) {
            let width = (transfer.sources.len() + transfer.destinations.len()) as u64;
            demands.accesses += width * u64::from(transfer.count);
            demands.width = demands.width.max(width);
        }
        demands
    }
}
