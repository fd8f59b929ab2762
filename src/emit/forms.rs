//! A schedule's optimised forms, and the figures that show what the optimiser did.

use msccl_compiler::{
    CollectiveKind, Diagnostic, Form, Operand, Placement, Program, Transfer, Verified, optimize,
};
use std::fmt::Write;

/// The most chunks that a program may hold, read and write and still get a summary. Past this,
/// optimising would take longer than the rest of a compilation.
const SUMMARY_CHUNKS: u64 = 100_000;
const COLUMNS: [&str; 7] =
    ["chunks", "blocks", "steps", "transfers", "messages", "scratch", "waits"];

/// A proof in `form` for each of `proofs`, grouped as the executor groups them: one program serves
/// both placements, except in an all-to-all, where that would cost a copy of the input.
pub fn rewrite(proofs: &[Verified], form: Form) -> Result<Vec<Verified>, Vec<Diagnostic>> {
    let all_to_all = proofs[0].program().shape().collective.kind() == CollectiveKind::AllToAll;
    let together = if all_to_all || form == Form::Written { 1 } else { proofs.len() };
    let mut rewritten = Vec::new();
    for group in proofs.chunks(together) {
        let placements: Vec<Placement> = group.iter().map(Verified::placement).collect();
        rewritten.extend_from_slice(optimize(&group[0], form, &placements)?.proofs());
    }
    Ok(rewritten)
}

/// A table for each placement, with a row for each form. The columns have a fixed width, so that a
/// changed figure changes one line.
pub fn summary(proofs: &[Verified]) -> String {
    if proofs.iter().any(|proof| is_too_large(proof.program())) {
        return format!(
            "\nforms: not compared, since the program holds and moves over {SUMMARY_CHUNKS} chunks\n"
        );
    }
    let forms = Form::ALL.map(|form| (form, rewrite(proofs, form)));
    let table = |index: usize| {
        let rows = forms.iter().map(|(form, rewritten)| match rewritten {
            Ok(proofs) => row(form.name(), figures(proofs[index].program())),
            Err(faults) => format!("  {form:7}  none: {}\n", faults[0].message),
        });
        row("", COLUMNS) + &rows.collect::<String>()
    };
    let tables: Vec<_> = (0..proofs.len()).map(|it| (proofs[it].placement(), table(it))).collect();
    let titled = tables.chunk_by(|one, other| one.1 == other.1).map(|same| {
        let placements: Vec<_> = same.iter().map(|(placement, _)| placement.to_string()).collect();
        format!("\nforms {}\n{}", placements.join(" and "), same[0].1)
    });
    titled.collect()
}

fn row(label: &str, cells: [impl std::fmt::Display; COLUMNS.len()]) -> String {
    let mut row = format!("  {label:7}");
    for cell in cells {
        write!(row, " {cell:>9}").expect("a string takes any text");
    }
    row + "\n"
}

fn transfers(program: &Program) -> impl Iterator<Item = &Transfer> {
    program.steps().flat_map(|(_, step)| &step.transfers)
}

fn is_too_large(program: &Program) -> bool {
    let mut chunks = program.shape().ranks as u64 * u64::from(program.shape().loop_chunks());
    chunks > SUMMARY_CHUNKS
        || transfers(program).any(|it| {
            chunks += u64::from(it.count) * (it.sources.len() + it.destinations.len()) as u64;
            chunks > SUMMARY_CHUNKS
        })
}

/// In the order of [`COLUMNS`]. All but the first are sums over the ranks.
fn figures(program: &Program) -> [usize; COLUMNS.len()] {
    let destinations = transfers(program).flat_map(|it| &it.destinations);
    [
        program.shape().loop_chunks() as usize,
        program.ranks.iter().map(|rank| rank.blocks.len()).sum(),
        program.steps().count(),
        transfers(program).count(),
        destinations.filter(|it| matches!(it, Operand::Link { .. })).count(),
        program.ranks.iter().map(|rank| rank.scratch_chunks as usize).sum(),
        program.steps().map(|(_, step)| step.waits.len()).sum(),
    ]
}
