//! The listing for snapshots of many ranks: each group of like ranks once, and a digest of the rest.
//!
//! Ranks are alike if they make the same transfers between the same buffers in as many blocks. That
//! ignores which peers and chunks those are, and their order, since even a symmetric schedule lists
//! a rank's peers from rank 0 up. All text that is left out goes into a digest, so nothing that the
//! full listing shows can change unseen.

use msccl_compiler::{Buffer, Operand, Program, Rank, Step, Verified, plan};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::fmt::Write;

const DIGEST_BYTES: usize = 8;

pub fn listing(proofs: &[Verified]) -> String {
    let full = plan::listing(proofs).to_string();
    // The name is quoted with its line ends escaped, so no other line starts so.
    let mut sections = full.split("\n\nprogram ");
    let mut short = format!("{}\n", sections.next().unwrap_or_default());
    // The listing has one section for both placements if they share a program.
    for (section, proof) in sections.zip(proofs) {
        write!(short, "\nprogram {}", shorten(section, proof.program()))
            .expect("a string takes any text");
    }
    short
}

/// `section` has a paragraph on the whole program, and then one for each rank.
fn shorten(section: &str, program: &Program) -> String {
    let mut paragraphs = section.trim_end().split("\n\n");
    let (overview, bodies) = (paragraphs.next().unwrap_or_default(), Vec::from_iter(paragraphs));
    let groups = groups_of_like_ranks(program);

    // A custom collective's postcondition has lines for every rank too.
    let (mut short, mut postconditions) = (String::new(), vec![String::new(); bodies.len()]);
    for line in overview.lines() {
        let rank =
            line.strip_prefix("  ensure r").and_then(|it| it.split_once('.')?.0.parse().ok());
        let is_left_out =
            |rank: &usize| groups.binary_search_by_key(rank, |group| group[0]).is_err();
        let text = rank.filter(is_left_out).map_or(&mut short, |rank| &mut postconditions[rank]);
        *text += &format!("{line}\n");
    }
    for group in &groups {
        let (first, others) = (group[0], &group[1..]);
        short += &format!("\n{}\n", bodies[first]);
        if !others.is_empty() {
            let left_out = others.iter().flat_map(|&rank| [&*postconditions[rank], bodies[rank]]);
            let digest = left_out.fold(Sha256::new(), Sha256::chain_update).finalize();
            let digest: String =
                digest[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();
            short += &format!("like rank {first}: {}; digest {digest}\n", runs(others));
        }
    }
    short
}

/// Each group ascends, and so do their first ranks.
fn groups_of_like_ranks(program: &Program) -> Vec<Vec<usize>> {
    let (mut groups, mut known) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (rank, body) in program.shape().all_ranks().zip(&program.ranks) {
        let blocks =
            body.blocks.iter().map(|block| sorted(block.steps.iter().map(|it| outline(rank, it))));
        let group = *known.entry(sorted(blocks)).or_insert(groups.len());
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(rank.index());
    }
    groups
}

/// A buffer and whether it is the rank's own, or `None` for a message.
type OperandKind = Option<(Buffer, bool)>;

/// Its chunks, and the kinds of its sources and destinations.
type TransferKind = (u32, [Vec<OperandKind>; 2]);

/// How many steps it waits for, and its transfers.
fn outline(rank: Rank, step: &Step) -> (usize, Vec<TransferKind>) {
    let kind = |operand: &Operand| match operand {
        Operand::Chunks(slot) => Some((slot.buffer, slot.rank == rank)),
        Operand::Link { .. } => None,
    };
    let transfers = step.transfers.iter().map(|it| {
        (it.count, [sorted(it.sources.iter().map(kind)), sorted(it.destinations.iter().map(kind))])
    });
    (step.waits.len(), sorted(transfers))
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items
}

/// As in `1..4, 7`. Like a range of chunks, a run leaves out its end.
fn runs(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [rank] => rank.to_string(),
        _ => format!("{}..{}", run[0], run[0] + run.len()),
    };
    ranks.chunk_by(|one, next| one + 1 == *next).map(run).collect::<Vec<_>>().join(", ")
}
