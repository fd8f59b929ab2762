//! Tests of the verifier. Its rendered diagnostics are pinned in the root package's tests.

mod build;
mod corpus;
mod fifo;
mod form;
mod mutation;
mod optimize;
mod oracle;
mod peers;
mod placements;
mod random;
mod rules;

use msccl_compiler::{Code, Diagnostic, Placement, Program, Verified, verify};
use std::sync::Arc;

/// Verifies for the program's first placement.
fn verdict(program: &Program) -> Result<Verified, Vec<Diagnostic>> {
    verify(Arc::new(program.clone()), program.placements[0])
}

#[track_caller]
fn accepted(program: &Program) -> Verified {
    verdict(program).unwrap_or_else(|faults| panic!("rejected: {faults:#?}"))
}

/// Expects exactly one diagnostic.
#[track_caller]
fn rejected(program: &Program, code: Code, words: &str) -> Diagnostic {
    let mut faults = verdict(program).map(drop).expect_err("the program is faulty");
    let as_expected = matches!(&faults[..], [it] if it.code == code && it.message.contains(words));
    assert!(as_expected, "expected {code} with `{words}`, got {faults:#?}");
    faults.remove(0)
}

fn placed(program: Program, placement: Placement) -> Program {
    Program { placements: vec![placement], ..program }
}
