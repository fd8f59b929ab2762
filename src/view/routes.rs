//! The routes of output chunks, in the compact form that the page's script walks.

use super::listing::Listing;
use super::origins::Origins;
use msccl_compiler::{Origin, Provenance, Rank, StepRef, Verified};
use serde::Serialize;

/// The most chunks that a program may hold and read and still have its routes on the page.
pub const CHUNKS: u64 = 1_000_000;

/// A hop's index, or the rank and chunk of an input.
#[derive(Serialize)]
#[serde(untagged)]
enum Source {
    Hop(u32),
    Input(Rank, u32),
}

impl From<Origin> for Source {
    fn from(origin: Origin) -> Self {
        match origin {
            Origin::Hop(hop) => Source::Hop(hop),
            Origin::Input(slot) => Source::Input(slot.rank, slot.offset),
        }
    }
}

/// The step, the transfer in it, its index among the origins, and the sources.
#[derive(Serialize)]
struct Hop(Option<usize>, usize, usize, Vec<Source>);

#[derive(Serialize)]
pub struct RouteTable {
    hops: Vec<Hop>,
    /// Rank, chunk and where it came from.
    outputs: Vec<(Rank, u32, Source)>,
}

impl RouteTable {
    /// `None` past [`CHUNKS`]. `number` gives the page's number of a step.
    pub fn new(
        proof: &Verified,
        listing: &mut Listing,
        origins: &mut Origins,
        number: impl Fn(StepRef) -> Option<usize>,
    ) -> Option<Self> {
        let (program, shape) = (proof.program(), proof.program().shape());
        let transfers = program.steps().flat_map(|(_, step)| &step.transfers);
        let read: u64 = transfers.map(|it| u64::from(it.count) * it.sources.len() as u64).sum();
        if read + shape.ranks as u64 * u64::from(shape.loop_chunks()) > CHUNKS {
            return None;
        }
        let Provenance { hops, outputs } = Provenance::of(proof);
        let hops = hops.into_iter().map(|hop| {
            let sources = hop.sources.into_iter().map(Source::from).collect();
            Hop(
                number(hop.at),
                hop.transfer,
                origins.of_transfer(program, hop.at, hop.transfer, listing),
                sources,
            )
        });
        let outputs = outputs.into_iter().map(|(slot, from)| (slot.rank, slot.offset, from.into()));
        Some(RouteTable { hops: hops.collect(), outputs: outputs.collect() })
    }
}
