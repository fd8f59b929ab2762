//! The source lines that transfers stem from. Most transfers share theirs, so each list is kept once.

use super::listing::Listing;
use msccl_compiler::{Program, Role, StepRef};
use serde::{Serialize, Serializer};
use std::collections::HashMap;

/// Lines of the page, each with what the transfer does for it.
type Origin = Vec<(usize, &'static str)>;

#[derive(Default)]
pub struct Origins {
    indices: HashMap<Origin, usize>,
}

impl Origins {
    /// The index of a transfer's statements and the calls that led to them.
    pub fn of_transfer(
        &mut self,
        program: &Program,
        at: StepRef,
        transfer: usize,
        listing: &mut Listing,
    ) -> usize {
        let mut origin = Origin::new();
        for statement in program.statements(at, transfer) {
            let role = match statement.role {
                Role::Sends => "sends",
                Role::Computes => "computes",
                Role::Receives => "receives",
                Role::Absorbs => "absorbs",
            };
            let spans = statement.calls.into_iter().chain([statement.span]);
            origin.extend(spans.filter_map(|span| Some((listing.line(span)?, role))));
        }
        self.add(origin)
    }

    /// An index for each transfer, or one for a step that only waits.
    pub fn of_step(&mut self, program: &Program, at: StepRef, listing: &mut Listing) -> Vec<usize> {
        let step = program.step(at);
        if step.transfers.is_empty() {
            return vec![
                self.add(listing.line(step.span).map(|line| (line, "waits")).into_iter().collect()),
            ];
        }
        (0..step.transfers.len()).map(|it| self.of_transfer(program, at, it, listing)).collect()
    }

    fn add(&mut self, mut origin: Origin) -> usize {
        origin.sort_unstable();
        origin.dedup();
        let next = self.indices.len();
        *self.indices.entry(origin).or_insert(next)
    }
}

impl Serialize for Origins {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut entries = Vec::from_iter(&self.indices);
        entries.sort_unstable_by_key(|&(_, index)| index);
        to.collect_seq(entries.into_iter().map(|(origin, _)| origin))
    }
}
