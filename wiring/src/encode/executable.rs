//! All that one rank needs in order to run a checked program.

use super::pages::Assembled;
use super::short::{Linked, Short};
use crate::wired::{LineRoute, Place, ProxyRoute, UserChunk, Values};
use crate::{ArenaLayout, Checked, Chunking, Footprint, Tiles};
use msccl_compiler::{CollectiveKind, Form, Protocol, Rank};
use msccl_kernels::records::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

/// The most addresses that follow those of the ranks' arenas in what [`Executable::place`] takes.
pub const OWN_BOXES: usize = 3;

/// One rank's part of a checked program. It holds no address yet, and nothing of other ranks, so it
/// can be stored. A stored one is as trustworthy as its store, and fits only the build that made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Executable {
    pub name: String,
    pub form: Form,
    /// The same on all ranks, as are the three after it.
    pub footprint: Footprint,
    pub values: Values,
    /// As [`msccl_compiler::Variant::rounds_early`].
    pub rounds_early: bool,
    pub fingerprint: u64,
    /// What the proxy forwards, by the word of the outbox.
    pub routes: Arc<[ProxyRoute]>,
    pub line_routes: Arc<[LineRoute]>,
    /// The last chunk of the output that the proxy may receive into.
    pub last_target: Option<UserChunk>,
    /// How this rank hands data to each peer, or takes it from the peer's buffers.
    pub connections: Vec<(Rank, Connection)>,
    /// Those with which this rank swaps call headers.
    pub peers: Vec<Rank>,
    /// The number of the collective's kind, and its root.
    pub(crate) collective: (u8, Option<Rank>),
    segment_chunks: u32,
    authored_chunks: u32,
    is_custom: bool,
    sums: bool,
    pub(crate) pages: Assembled,
    short: Option<Short>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Connection {
    Messages(Protocol),
    Direct,
}

impl Executable {
    pub(super) fn new(
        checked: &Checked,
        rank: Rank,
        pages: Assembled,
        short: Option<Short>,
    ) -> Executable {
        let wired = checked.wired();
        let (header, body) = (&wired.variant.program().header, &wired.ranks[rank.index()]);
        let (kind, segment_chunks) = (header.shape.collective.kind(), header.shape.segment_chunks);
        let connection = |place| match place {
            Place::Chunk(slot) => (slot.rank, Connection::Direct),
            Place::Message { index, .. } => {
                let message = &wired.messages[index as usize];
                (message.to.at.rank, Connection::Messages(message.protocol))
            }
        };
        let connections = body.operands.iter().map(|it| connection(it.place));
        let connections: BTreeSet<_> = connections.filter(|it| it.0 != rank).collect();
        let landings = body.operands.iter().filter_map(|it| match it.place {
            Place::Chunk(slot) if it.zero_copy => UserChunk::of(slot, segment_chunks),
            _ => None,
        });
        Executable {
            name: header.name.clone(),
            form: wired.variant.form(),
            footprint: wired.footprint,
            values: wired.values,
            rounds_early: wired.variant.rounds_early(),
            fingerprint: checked.fingerprint(),
            routes: body.routes.as_slice().into(),
            line_routes: body.line_routes.as_slice().into(),
            last_target: landings.max(),
            connections: connections.into_iter().collect(),
            peers: body.peers.clone(),
            collective: (kind as u8, header.shape.collective.root()),
            segment_chunks,
            authored_chunks: header.authored_chunks.unwrap_or(segment_chunks),
            is_custom: kind == CollectiveKind::Custom,
            sums: kind.reduces(),
            pages,
            short,
        }
    }

    pub fn segment_chunks(&self) -> u32 {
        self.segment_chunks
    }

    /// How a segment of `count` elements is cut into this program's chunks.
    ///
    /// An element's chunk decides the order in which it is summed. So the borders of the author's
    /// chunks stay where they are, whatever the form and the instances, if equal chunks allow that.
    pub fn chunking(&self, count: u64, element_bytes: u64) -> Chunking {
        let (own, authored) = (u64::from(self.segment_chunks), u64::from(self.authored_chunks));
        if self.is_custom {
            // It is defined by its chunks, so they cannot be rounded.
            return Chunking::exact(count, element_bytes, own);
        }
        let plain = Chunking::aligned(count, element_bytes, own);
        if own > authored && (!self.sums || authored == 1) {
            return plain;
        }
        let covered = Chunking::aligned(count, element_bytes, authored).chunk_bytes * authored;
        match covered % (own * element_bytes) {
            0 => Chunking::new(plain.segment_bytes, covered / own, own),
            _ => Chunking { moves_borders: true, ..plain },
        }
    }

    /// The pages, for a rank that has each rank's arena mapped at these addresses. The outbox stands
    /// for each arena across the network, and a peer's inbox for that of a peer that is reached through
    /// host memory. The rank's own inbox, if it has one, comes next. With GPUDirect the last two are an inbox
    /// and an outbox in the GPU's memory, of which only the Simple slots need exist.
    pub fn place(&self, layout: &ArenaLayout, arenas: &[u64]) -> Vec<Entry> {
        self.pages.entries.iter().map(|it| self.place_entry(it, layout, arenas)).collect()
    }

    /// The whole program for one launch of a short routine, whose tiles must be [`Tiles::short`].
    pub(crate) fn link_short(
        &self,
        layout: &ArenaLayout,
        arenas: &[u64],
        launch: &Launch,
        threads: u32,
    ) -> Option<Linked> {
        let place = |it: &_| self.place_entry(it, layout, arenas);
        self.short.as_ref()?.link((launch, threads), self.footprint.protocol, place)
    }

    pub(crate) fn place_entry(
        &self,
        words: &[u64; 2],
        layout: &ArenaLayout,
        arenas: &[u64],
    ) -> Entry {
        let entry: Entry = bytemuck::cast(*words);
        let region = match entry.kind {
            KIND_STAGING => layout.slots(Protocol::Simple).start,
            KIND_FLAGGED => layout.slots(self.footprint.protocol).start,
            KIND_PROGRESS => layout.progress.start,
            _ => return entry,
        };
        let (memory, offset) = (entry.address >> 32, entry.address as u32);
        Entry { address: arenas[memory as usize] + region + u64::from(offset), ..entry }
    }

    /// What a launch says of this program, whose placed pages are at `pages`.
    pub(crate) fn tiling(&self, pages: u64, tiles: Tiles) -> Tiling {
        Tiling {
            pages,
            page_entries: self.pages.page_entries,
            block_entries: self.pages.entries.len() as u32 / self.pages.blocks,
            blocks: self.pages.blocks,
            slices: tiles.slices,
            tile_bytes: tiles.bytes as u32,
            tiles: tiles.count as u32,
            slot_bytes: tiles.slot_bytes as u32,
            slots: self.footprint.slots,
            progress_words: self.footprint.progress_words,
            team_log2: tiles.team_log2 as u16,
            in_flight: tiles.in_flight as u16,
        }
    }
}
