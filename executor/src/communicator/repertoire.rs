//! The encoded plans of everything that one kind of call may run.

use crate::network::{Hosts, Itinerary, reroute};
use crate::plan::Plan;
use crate::{Error, Result};
use msccl_algorithms::Menu;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, optimize};
use std::sync::Arc;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub kind: CollectiveKind,
    pub root: usize,
    pub placement: Placement,
    pub algorithm: Option<u64>,
}

pub(super) struct Repertoire {
    pub menu: Arc<Menu>,
    /// One for each candidate, and then the substitutes.
    pub plans: Vec<Plan>,
    /// For each candidate, the staged plan that runs if a call is one that its written form cannot
    /// serve: it parks chunks where a ragged buffer has no room, or leaves an input unscaled.
    pub substitutes: Vec<Option<usize>>,
    /// For each plan and rank, if there are several hosts.
    pub itineraries: Vec<Vec<Arc<Itinerary>>>,
}

impl Repertoire {
    pub fn new(menu: Arc<Menu>, cpu: bool, hosts: &Hosts) -> Result<Self> {
        let encode =
            |variant, protocol| Plan::new(variant, if cpu { Protocol::Simple } else { protocol });
        let candidates = menu.candidates();
        let plans = candidates.iter().map(|it| encode(Arc::clone(&it.variant), it.protocol));
        let mut plans = plans.collect::<Result<Vec<_>>>()?;
        let mut substitutes = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let plan = &plans[index];
            let wanting = candidate.form() == Form::Written
                && !(plan.keeps_positions && plan.writes_every_output);
            let substitute = wanting.then_some(plans.len());
            if wanting {
                let proof = &candidate.variant.proofs()[0];
                let staged = optimize(proof, Form::Staged, &[proof.placement()])
                    .map_err(|faults| Error::usage(&faults[0]))?;
                plans.push(encode(Arc::new(staged), candidate.protocol)?);
            }
            substitutes.push(substitute);
        }
        let itineraries = (plans.iter_mut().filter(|_| hosts.are_several()))
            .map(|plan| reroute(plan, hosts, cpu).into_iter().map(Arc::new).collect())
            .collect();
        Ok(Repertoire { menu, plans, substitutes, itineraries })
    }
}
