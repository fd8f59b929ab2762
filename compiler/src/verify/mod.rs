//! The verifier: proves that a program ends, has no race or stray access, and computes its
//! collective.
//!
//! It trusts nothing about the program and shares no code with the passes that make one. Each
//! connection end has one owner, so messages match in one way only, and program order, waits and
//! messages form one fixed graph. If that graph has no cycle, the program ends. If it also orders
//! every two conflicting accesses, all runs compute the same, and one symbolic run decides the
//! result.
//!
//! A check runs only where the earlier ones left its question meaningful, so that the consequences
//! of a fault are not reported as further faults.

mod access;
mod connections;
mod deadlock;
mod fifo;
mod form;
mod graph;
mod memory;
mod races;
mod reach;
mod report;
mod result;
mod sums;
mod values;

use crate::{Collective, Diagnostic, Placement, Program, StepRef};
use connections::Matching;
use graph::Graph;
use memory::Memory;
use report::Report;
use std::sync::{Arc, OnceLock};

/// A program that was proved for one placement. Only [`verify`] makes one.
#[derive(Clone, Debug)]
pub struct Verified {
    program: Arc<Program>,
    placement: Placement,
    order: Arc<[StepRef]>,
    implied_waits: Arc<[(StepRef, StepRef)]>,
    implied_peer_waits: Arc<[(StepRef, StepRef)]>,
    messages: Arc<Matching>,
    writes_input: bool,
    fifo_depth: OnceLock<u32>,
}

impl Verified {
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// Every step once, each after all that it waits for or receives from.
    pub fn order(&self) -> &[StepRef] {
        &self.order
    }

    /// Pairs `(earlier, later)` of one rank's steps that touch the same chunk and that only a chain
    /// with a message in it orders. A flag-in-data message carries no fence, so an executor that
    /// uses those must make `later` wait for `earlier` itself.
    pub fn implied_waits(&self) -> &[(StepRef, StepRef)] {
        &self.implied_waits
    }

    /// As [`Self::implied_waits`], for steps of two ranks: two accesses to one chunk, or an access
    /// to a peer's buffer and the owner's step that keeps the owner's call from ending first. Only
    /// a program with both messages and operands on peers has any.
    pub fn implied_peer_waits(&self) -> &[(StepRef, StepRef)] {
        &self.implied_peer_waits
    }

    pub(crate) fn messages(&self) -> &Matching {
        &self.messages
    }

    /// False for a custom collective without a postcondition, which gets every other check.
    pub fn result_checked(&self) -> bool {
        states_result(&self.program)
    }

    /// Whether an out-of-place run writes an input. Only a program whose result is unchecked may.
    pub fn clobbers_input(&self) -> bool {
        self.writes_input && self.placement == Placement::OutOfPlace
    }

    /// Chunks that each connection must be able to hold for the program to end: zero without
    /// messages. The first call works it out, in a few passes over the program.
    pub fn fifo_depth(&self) -> u32 {
        *self.fifo_depth.get_or_init(|| fifo::depth(&self.graph()))
    }

    /// Whether the program ends where a step moves its chunks in pieces of `piece_chunks` (at least
    /// one) and a sender blocks while its connection holds `pieces_in_flight`, as in MSCCL and RCCL.
    pub fn ends_with_fifos(&self, piece_chunks: u32, pieces_in_flight: u32) -> bool {
        fifo::ends(&self.graph(), piece_chunks.max(1), pieces_in_flight)
    }

    /// Where the program stops, if [`Self::ends_with_fifos`] is false.
    pub(crate) fn jam(&self, piece_chunks: u32, pieces_in_flight: u32) -> Option<fifo::Jam> {
        fifo::jam(&self.graph(), piece_chunks.max(1), pieces_in_flight)
    }

    /// Built anew when needed, since few callers ask and it would stay as long as the proof.
    fn graph(&self) -> Graph<'_> {
        Graph::build(&self.program, &mut Report::default()).expect("a proved program's ends match")
    }
}

/// Proves `program` for `placement`, or gives every independent fault.
pub fn verify(program: Arc<Program>, placement: Placement) -> Result<Verified, Vec<Diagnostic>> {
    let mut report = Report::default();
    match prove(&program, placement, &mut report) {
        Some(proof) if report.is_empty() => Ok(proof),
        _ => Err(report.into_diagnostics()),
    }
}

/// Runs the checks. What it returns is a proof only if `report` stays empty.
fn prove(program: &Arc<Program>, placement: Placement, report: &mut Report) -> Option<Verified> {
    form::check(program, report)?;
    let memory = Memory::new(program, placement);
    let accesses = access::check(program, &memory, report);
    let graph = Graph::build(program, report)?;
    let order = graph.run_order();
    let ends = order.len() == graph.len();
    if !ends {
        deadlock::explain(&graph, &order, report);
    }
    let mut hazards = races::check(&graph, &memory, &order, report)?;
    if !ends || !accesses.in_bounds {
        return None;
    }
    hazards.racing.extend(accesses.overlapping.iter().map(|&at| graph.node(at)));
    let contents = values::run(&graph, &memory, &order, &hazards.racing, report);
    result::check(&graph, &memory, &contents, report);
    drop(contents);

    let (local, remote): (Vec<_>, Vec<_>) = (hazards.implied.iter())
        .map(|&(earlier, later)| (graph.at(earlier), graph.at(later)))
        .partition(|(earlier, later)| earlier.rank == later.rank);
    Some(Verified {
        program: Arc::clone(program),
        placement,
        order: order.iter().map(|&node| graph.at(node)).collect(),
        implied_waits: local.into(),
        implied_peer_waits: remote.into(),
        writes_input: accesses.writes_input,
        fifo_depth: OnceLock::new(),
        messages: Arc::new(graph.into_matching()),
    })
}

fn states_result(program: &Program) -> bool {
    !matches!(&program.shape().collective, Collective::Custom(it) if it.postcondition.is_none())
}
