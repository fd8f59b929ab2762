//! The records of dispatch and combine.

use super::{Divisor, Launch, declare};
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {
        /// The words of a dispatch's handle: its label, its stamp, the rows sent to each rank, the rows
        /// received from each, what an eager combine adds to the rows at each, and then a [`ChoiceRow`]
        /// for each choice.
        handle_sent(rank) = 2 + rank;
        handle_received(ranks, rank) = 2 + ranks + rank;
        handle_row_offset(ranks, rank) = 2 + 2 * ranks + rank;
        handle_choices(ranks) = 2 + 3 * ranks;
    }
    constants {
        /// A handle's label has the number of its dispatcher above its count of tokens.
        HANDLE_LABEL: u32 = 0;
        /// Its stamp is the round in which its dispatch started, which no other dispatch has.
        HANDLE_STAMP: u32 = 1;
        /// The room for a header between two ranks whose rings dispatch and combine may use.
        PAIR_HEADER_BYTES: u32 = 12 << 10;
        /// Eager calls give each rank a lane, and each dispatched token a bit of a word.
        MAX_EAGER_RANKS: u32 = 32;
        MAX_EAGER_TOKENS: u32 = 32;
        /// The ids of all of a rank's tokens, which travel in the header.
        MAX_EAGER_CHOICES: u32 = 512;
        /// In a [`ChoiceRow`]: the choice names no expert.
        NO_RANK: u32 = u32::MAX;
        MAX_TOP_K: u32 = 512;
        /// The results of a token that a lane loads at once.
        TERMS_AT_ONCE: u32 = 8;
        /// The part of a row that a warp dispatches at once.
        SEGMENT_BYTES: u32 = 2048;

        /// Rows go straight to their experts' ranks.
        DISPATCH_DIRECT: u32 = 0;
        /// They go to this rank's workspace, in a stretch for each rank.
        DISPATCH_PACK: u32 = 1;
        /// The rows that a handle counts are copied within this rank.
        DISPATCH_COPY: u32 = 2;
        /// Rows go through the rings to their experts' ranks.
        DISPATCH_EAGER: u32 = 3;

        /// A token names no expert.
        CAUSE_EXPERT: u32 = 18;
        /// A handle is not that of a dispatch of these tokens by this dispatcher.
        CAUSE_HANDLE: u32 = 19;
        /// The peer combines with the handle of another dispatch. The details are the two stamps.
        CAUSE_OTHER_DISPATCH: u32 = 20;
    }

    /// Where the rings of a one-hop call lie in a half, on every rank. Each kind of part follows by rank.
    PairRings {
        headers: u32,
        /// The done words of the rank's windows: `ring_words` for each peer.
        words: u32,
        ring_words: u32,
        slots: u32,
        /// Zero unless all rings are LL128's.
        slots_stride: u32,
        unused: u32,
    }

    /// A word for each part of a dispatched row.
    Fields {
        tokens: u64,
        scales: u64,
        ids: u64,
        weights: u64,
    }

    /// Where one of a token's choices went. After a pack, the row counts from this rank's first there.
    ChoiceRow {
        rank: u32,
        row: u32,
    }

    DispatchLaunch {
        launch: Launch,
        from: Fields,
        to: Fields,
        /// Zero for a part that the call lacks.
        widths: Fields,
        /// From row to row: of `from` in a copy, and otherwise of `to`. The other has no gaps.
        strides: Fields,
        /// For each part of `to`, as the peer offsets of a `Launch`.
        peer_offsets: Fields,
        /// May be zero.
        counts: u64,
        handle: u64,
        /// What the handle's label is to be.
        label: u64,
        tokens: u32,
        max_tokens: u32,
        capacity: u32,
        top_k: u32,
        experts: u32,
        rank_experts: u32,
        id_bytes: u32,
        mode: u32,
        /// The segments or the packets of a row, and those of a row and its scales together.
        row_segments: u32,
        segments: u32,
        by_segments: Divisor,
        by_top_k: Divisor,
        by_rank_experts: Divisor,
        /// A power of two with so many bits is room for the ranks that are taken at once, and for 8.
        rank_bits: u32,
        unused: u32,
        by_max_tokens: Divisor,
        rings: PairRings,
    }

    /// The results are the launch's input: on each rank if it is direct, and otherwise all here.
    CombineLaunch {
        launch: Launch,
        handle: u64,
        /// What the handle's label must be.
        label: u64,
        /// For each rank, what to add to the rows of its choices. Zero if it is direct.
        starts: u64,
        /// May be zero.
        weights: u64,
        row_bytes: u64,
        /// The rows that the terms are read from, and the bytes from one to the next.
        rows: u32,
        row_stride: u32,
        tokens: u32,
        top_k: u32,
        element: u32,
        is_direct: u32,
        /// By `top_k`, rounded up to whole [`TERMS_AT_ONCE`].
        by_terms: Divisor,
        /// So many workers share a group of tokens, which has `group_tokens` or, at the end, fewer.
        by_parts: Divisor,
        parts: u32,
        group_tokens: u32,
        rings: PairRings,
        unused: u32,
        /// The rest is for an eager one, as in a [`DispatchLaunch`].
        row_packets: u32,
        max_tokens: u32,
        capacity: u32,
        by_row_packets: Divisor,
        by_max_tokens: Divisor,
    }
}
