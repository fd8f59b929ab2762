//! Rewrites a proved program into one-sided form.
//!
//! Assumes a [`Verified`] program. Guarantees a proved program in which every output is the same
//! expression: the same sums in the same order on the same ranks, of values that cross the same
//! links. Only the way in which bytes cross changes.
//!
//! 1. [`graph`] replays the program and keeps the expressions, forgetting blocks, channels and
//!    scratch. Chunks that always travel together become one.
//! 2. [`operations`] makes each sum or received value one transfer with all its sources and
//!    destinations. [`rounding`] says where one sum ends and the next starts.
//! 3. [`schedule`] gives each rank one step for each hop, in one block or in [`stages`].
//!
//! None of it is trusted: the verifier judges the result, and its expressions are compared with the
//! original's. The cost is linear in the chunks moved, times the ranks for the direct form.

mod authors;
mod graph;
mod operations;
mod provenance;
mod rounding;
mod schedule;
mod stages;
mod summation;

pub use provenance::{Hop, Origin, Provenance};
pub use stages::Stages;
pub use summation::Summation;

use crate::{Code, Diagnostic, Placement, Program, Rank, Shape, Verified, parallel, verify};
use authors::Authors;
use graph::Graph;
use std::fmt;
use std::sync::{Arc, OnceLock};

/// The most ranks for which there is a direct form.
pub const DIRECT_RANKS: usize = 64;

/// From here on, proving a placement takes far longer than starting a thread.
const NODES_WORTH_A_THREAD: usize = 1 << 14;

/// How a program moves its bytes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
/// How a schedule's data crosses between ranks. All forms compute the same sums in the same order.
#[warn(missing_docs)]
pub enum Form {
    /// The author's own blocks and steps.
    Written,
    /// Each message is pushed to a slot of its own in the receiver's staging memory.
    Staged,
    /// Ranks read and write each other's buffers, and stage only partial sums.
    Direct,
}

#[warn(missing_docs)]
impl Form {
    /// Every form.
    pub const ALL: [Form; 3] = [Form::Written, Form::Staged, Form::Direct];

    /// The word for it in reports and on the command line, such as `staged`.
    pub fn name(self) -> &'static str {
        match self {
            Form::Written => "written",
            Form::Staged => "staged",
            Form::Direct => "direct",
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Form {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|form| form.name().eq_ignore_ascii_case(word))
            .ok_or_else(|| format!("`{word}` is not a form; the forms are written, staged, direct"))
    }
}

/// A proved program in one form.
#[derive(Clone, Debug)]
pub struct Variant {
    /// One for each placement that it serves, all of one program.
    proofs: Vec<Verified>,
    form: Form,
    grain: u32,
    rounds_early: OnceLock<bool>,
}

impl Variant {
    pub fn written(proof: &Verified) -> Self {
        Variant {
            proofs: vec![proof.clone()],
            form: Form::Written,
            grain: 1,
            rounds_early: OnceLock::new(),
        }
    }

    pub fn form(&self) -> Form {
        self.form
    }

    pub fn program(&self) -> &Arc<Program> {
        self.proofs[0].program()
    }

    pub fn proofs(&self) -> &[Verified] {
        &self.proofs
    }

    pub fn serves(&self, placement: Placement) -> bool {
        self.proofs.iter().any(|proof| proof.placement() == placement)
    }

    /// How many of the original's chunks make one of this program's.
    pub fn grain(&self) -> u32 {
        self.grain
    }

    /// Whether it rounds sums of narrow floats at other points than the optimised forms do, as a
    /// written program that adds three terms on one rank in two steps.
    #[doc(hidden)]
    pub fn rounds_early(&self) -> bool {
        *self.rounds_early.get_or_init(|| {
            let mut transfers = self.program().steps().flat_map(|(_, step)| &step.transfers);
            if transfers.all(|it| it.sources.len() == 1) {
                return false;
            }
            let (mut graph, mut obeyed) = (Graph::default(), true);
            let outputs = graph.replay(&self.proofs[0], 1);
            let fates = rounding::fates(&graph, &outputs);
            graph.replay_watching(&self.proofs[0], 1, |it| obeyed &= rounding::obeys(&fates, &it));
            !obeyed
        })
    }
}

/// Rewrites `proof` into `form`, as one program that serves all of `placements`, whichever the
/// original served. [`Form::Written`] gives the original back.
pub fn optimize(
    proof: &Verified,
    form: Form,
    placements: &[Placement],
) -> Result<Variant, Vec<Diagnostic>> {
    optimize_within(proof, form, placements, &|_, _| true)
}

/// As [`optimize`], where only the pairs for which `in_reach` holds can touch each other's buffers.
/// The direct form sends messages between the others.
pub fn optimize_within(
    proof: &Verified,
    form: Form,
    placements: &[Placement],
    in_reach: &dyn Fn(Rank, Rank) -> bool,
) -> Result<Variant, Vec<Diagnostic>> {
    let stages = Stages { most: proof.program().header.stages, budget: 0, crosses_network: false };
    optimize_in_stages(proof, form, placements, in_reach, stages)
}

/// As [`optimize_within`], with `stages` in place of the schedule's own setting.
pub fn optimize_in_stages(
    proof: &Verified,
    form: Form,
    placements: &[Placement],
    in_reach: &dyn Fn(Rank, Rank) -> bool,
    stages: Stages,
) -> Result<Variant, Vec<Diagnostic>> {
    let header = &crate::Header { stages: stages.most, ..proof.program().header.clone() };
    if form == Form::Written {
        return Ok(Variant::written(proof));
    }
    if form == Form::Direct && header.shape.ranks > DIRECT_RANKS {
        let message = format!("the direct form serves at most {DIRECT_RANKS} ranks");
        return Err(vec![Diagnostic::error(Code::Limit, message)]);
    }
    let mut graph = Graph::default();
    let mut authors = Authors::new(proof.program());
    let outputs = graph.replay_watching(proof, 1, |event| authors.watch(proof.program(), &event));
    let grain = graph.grain(&header.shape, &outputs);
    let shape =
        Shape { segment_chunks: header.shape.segment_chunks / grain, ..header.shape.clone() };

    let direct = |one, other| form == Form::Direct && in_reach(one, other);
    let fates = rounding::fates(&graph, &outputs);
    let operations =
        operations::form(&graph, (&outputs, &fates), grain, &direct, shape.ranks, &mut authors);
    let recorder = authors.into_recorder();
    let in_place = placements.contains(&Placement::InPlace);
    let ranks = schedule::schedule(operations, &shape, stages, in_place, &recorder);
    let attributions = recorder.finish();
    let header = header.rechunked(shape);
    let program =
        Arc::new(Program { header, placements: placements.to_vec(), ranks, attributions });

    let prove = |&placement: &Placement| {
        let rewritten = verify(Arc::clone(&program), placement)?;
        let mut rounds_right = true;
        let watch = |event: graph::Event| rounds_right &= rounding::obeys(&fates, &event);
        let mut replayed = graph.clone().replay_watching(&rewritten, grain, watch).into_iter();
        // Both lists are in order of slot. In place, the replay also has the outputs that stay inputs.
        if !rounds_right || !outputs.iter().all(|output| replayed.any(|it| it == *output)) {
            let message = "the optimiser changed a result; this is a fault in msccl";
            return Err(vec![Diagnostic::error(Code::WrongResult, message)]);
        }
        Ok(rewritten)
    };
    let proofs = if graph.nodes.len() < NODES_WORTH_A_THREAD {
        placements.iter().map(prove).collect::<Result<_, _>>()?
    } else {
        parallel::map(placements, prove).into_iter().collect::<Result<_, _>>()?
    };
    Ok(Variant { proofs, form, grain, rounds_early: false.into() })
}
