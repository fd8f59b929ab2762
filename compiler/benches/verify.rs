//! Times the verifier on large programs. Arguments select cases by name.

#[path = "../tests/verify/build.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod build;

use msccl_compiler::{Program, verify};
use std::sync::Arc;
use std::time::Instant;

type Case = (&'static str, fn() -> Program);

const CASES: [Case; 3] = [
    ("ring", || build::ring(1024)),
    ("alltoall", || build::two_step_alltoall(128, 8)),
    ("racing", alltoall_without_waits),
];

/// Has a race for every chunk.
fn alltoall_without_waits() -> Program {
    let mut program = build::two_step_alltoall(128, 8);
    let blocks = program.ranks.iter_mut().flat_map(|rank| &mut rank.blocks);
    blocks.flat_map(|block| &mut block.steps).for_each(|step| step.waits.clear());
    program
}

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    for (name, build) in CASES {
        if !chosen.is_empty() && !chosen.iter().any(|it| it == name) {
            continue;
        }
        let program = Arc::new(build());
        let (steps, placement) = (program.steps().count(), program.placements[0]);
        let start = Instant::now();
        let verdict = verify(Arc::clone(&program), placement);
        let seconds = start.elapsed().as_secs_f64();
        let faults = verdict.err().unwrap_or_default().len();
        println!("{name}: {steps} steps, {faults} diagnostics, {seconds:.2} s");
    }
}
