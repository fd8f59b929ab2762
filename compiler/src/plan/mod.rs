//! Compiled plans: a listing for people and diffs, and JSON that can be loaded again.

mod listing;
mod read;
mod stored;
mod write;

pub use listing::{list_program, list_step, listing};
pub use read::read;
pub use write::write_json;

use crate::{Placement, Program, Verified};

/// Each different program of `proofs` once, with the placements that it was proved for.
fn programs(proofs: &[Verified]) -> Vec<(&Program, Vec<Placement>)> {
    let mut programs: Vec<(&Program, Vec<Placement>)> = Vec::new();
    for proof in proofs {
        match programs.iter_mut().find(|(known, _)| known.same_steps(proof.program())) {
            Some((_, placements)) => placements.push(proof.placement()),
            None => programs.push((proof.program(), vec![proof.placement()])),
        }
    }
    programs
}

impl Program {
    /// Whether the two differ at most in the placements that they claim.
    pub(crate) fn same_steps(&self, other: &Program) -> bool {
        std::ptr::eq(self, other) || (self.header == other.header && self.ranks == other.ranks)
    }
}
