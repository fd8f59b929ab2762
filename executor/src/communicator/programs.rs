//! The checked programs of everything that one kind of call may run.

use crate::{Error, Result};
use msccl_algorithms::Menu;
use msccl_compiler::{CollectiveKind, Form, Placement, Protocol, Variant, optimize};
use msccl_wiring::{Checked, Paths, check, wire};
use std::sync::Arc;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub kind: CollectiveKind,
    pub root: usize,
    pub placement: Placement,
    pub algorithm: Option<u64>,
}

pub(super) struct Programs {
    pub menu: Arc<Menu>,
    /// One for each candidate, and then the substitutes.
    pub checked: Vec<Checked>,
    /// For each candidate, the staged program that runs if a call is one that its written form
    /// cannot serve.
    pub substitutes: Vec<Option<usize>>,
}

impl Programs {
    pub fn new(menu: Arc<Menu>, cpu: bool, paths: &Paths) -> Result<Self> {
        let build = |variant: &Arc<Variant>, protocol| {
            let wired = wire(variant, if cpu { Protocol::Simple } else { protocol }, paths);
            let name = &variant.program().header.name;
            check(wired).map_err(|fault| Error::usage(format!("`{name}` cannot run: {fault}")))
        };
        let candidates = menu.candidates();
        let checked = candidates.iter().map(|it| build(&it.variant, it.protocol));
        let mut checked = checked.collect::<Result<Vec<_>>>()?;
        let mut substitutes = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let wanting =
                candidate.form() == Form::Written && !checked[index].wired().serves_every_call();
            substitutes.push(wanting.then_some(checked.len()));
            if wanting {
                let proof = &candidate.variant.proofs()[0];
                let staged = optimize(proof, Form::Staged, &[proof.placement()])
                    .map_err(|faults| Error::usage(&faults[0]))?;
                checked.push(build(&Arc::new(staged), candidate.protocol)?);
            }
        }
        Ok(Programs { menu, checked, substitutes })
    }
}
