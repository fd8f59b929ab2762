//! Reads MSCCL XML into a [`Program`].
//!
//! The reader changes no meaning: each `step` becomes one [`Step`](crate::Step) with its span, and
//! does what upstream's kernel does with it. It checks only what the program can no longer show,
//! such as spellings, numbering and declared sizes, and leaves the rest to the verifier. It makes
//! one pass, and allocates for the elements that it has seen, never for sizes that a file claims.

mod algo;
mod findings;
mod gpu;
mod infer;
mod portability;
mod step;
mod tags;

use crate::{Code, CollectiveKind, Diagnostic, FileId, Program, Rank};
use algo::Algo;
use findings::{Fault, Findings};
use gpu::Gpu;
use tags::Tags;

/// What the user knows about a file that the format cannot say.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadOptions {
    /// Replaces `coll`.
    pub collective: Option<CollectiveKind>,
    /// Without it, a rooted collective's root is inferred from the steps.
    pub root: Option<Rank>,
}

/// Gives the program and the warnings about it, or else the errors and the warnings.
pub fn read(
    text: &str,
    file: FileId,
    options: ReadOptions,
) -> Result<(Program, Vec<Diagnostic>), Vec<Diagnostic>> {
    let mut findings = Findings::default();
    let program = document(&mut Tags::new(text, file), options, &mut findings);
    findings.conclude(program)
}

/// Whether a file that [`read`] took names its root, which is otherwise inferred.
pub fn states_root(text: &str, file: FileId) -> bool {
    let mut tags = Tags::new(text, file);
    tags.root(&algo::ELEMENT, &mut Findings::default()).is_ok_and(|tag| tag.has("root"))
}

fn document(
    tags: &mut Tags<'_>,
    options: ReadOptions,
    findings: &mut Findings,
) -> Result<Program, Fault> {
    let algo = Algo::read(&tags.root(&algo::ELEMENT, findings)?, options)?;
    let mut gpus: Vec<Option<Gpu>> = (0..algo.ranks).map(|_| None).collect();
    while let Some(tag) = tags.child(&gpu::ELEMENT, findings)? {
        let rank = Rank::new(tag.rank("id", algo.ranks, Code::Shape)?);
        if let Some(first) = &gpus[rank.index()] {
            let fault = Diagnostic::error(Code::Shape, format!("rank {rank} is given twice"));
            return Err(fault.label(first.program.span, "here").label(tag.span, "and here").into());
        }
        gpus[rank.index()] = Some(Gpu::read(&tag, rank, &algo, tags, findings)?);
    }
    tags.end()?;
    if let Some(rank) = gpus.iter().position(Option::is_none) {
        return Err(Diagnostic::error(Code::Shape, format!("rank {rank} has no `gpu` element"))
            .label(algo.span, format!("declares {} ranks", algo.ranks))
            .help("give every rank a `gpu` element, or correct `ngpus`")
            .into());
    }
    algo.assemble(gpus.into_iter().flatten().collect(), findings)
}
