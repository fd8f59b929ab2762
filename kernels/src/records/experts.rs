//! The records of dispatch and combine.

use super::{Divisor, Launch, declare};
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {
        /// The words of a dispatch's handle: its label, its stamp, the rows received from each rank, what an
        /// eager combine adds to the rows at each, and then a [`ChoiceRow`] for each choice.
        handle_received(rank) = 2 + rank;
        handle_row_offset(ranks, rank) = 2 + ranks + rank;
        handle_choices(ranks) = 2 + 2 * ranks;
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

        /// An id that names no expert has none.
        NO_SLOT: u32 = u32::MAX;

        /// Each key gets a stretch with room for all rows.
        SORT_PACK: u32 = 0;
        /// Each key's rows follow those of the key before, at the next multiple of the alignment.
        SORT_GROUP: u32 = 1;
        /// The rows keep their order, and their ids and weights are copied as they are.
        SORT_COPY: u32 = 2;

        /// A token names no expert.
        CAUSE_EXPERT: u32 = 18;
        /// A handle is not that of a dispatch of these tokens by this dispatcher.
        CAUSE_HANDLE: u32 = 19;
        /// The peer combines with the handle of another dispatch. The details are the two stamps.
        CAUSE_OTHER_DISPATCH: u32 = 20;
        /// The table gives a token's expert no slot.
        CAUSE_SLOT: u32 = 21;
        /// Rows that are grouped by expert do not fit. The details are the rows needed so far, and the room.
        CAUSE_GROUPED_ROWS: u32 = 22;
    }

    /// Where the rings of a one-hop call lie in a half, on every rank. Each kind of part follows by rank.
    PairRings {
        headers: u32,
        /// The done words of the rank's windows: `ring_words` for each peer.
        words: u32,
        ring_words: u32,
        /// The LL128 rings or landings of an eager call.
        slots: u32,
        slots_stride: u32,
        unused: u32,
    }

    /// The peers with which a rank has Simple rings in an eager call.
    SlowPairs {
        /// A [`super::Leg`] for each, with the rings in both directions.
        legs: u64,
        by_count: Divisor,
        count: u32,
        /// A bit for each of their ranks.
        ranks: u32,
        /// The most packets that the call may send them, all together.
        items: u32,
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
    /// After rows are grouped, `rank` is the local expert.
    ChoiceRow {
        rank: u32,
        row: u32,
    }

    /// A *slot* is a place for an expert. Slots are numbered through all ranks, and each rank has equally many.
    ExpertSlots {
        /// A slot for each expert. If it is zero, an expert's slot is its id.
        table: u64,
        experts: u32,
        count: u32,
    }

    /// A row's keys are its slots, divided by `key_slots`. Every address but those of the arrays may be zero.
    SortLaunch {
        launch: Launch,
        from: Fields,
        from_strides: Fields,
        to: Fields,
        to_strides: Fields,
        /// Of `to`, and zero for a part that is not written.
        widths: Fields,
        slots: ExpertSlots,
        /// A count for each rank, which add up to the rows. Without it there are `tokens`.
        row_counts: u64,
        /// The rows of `from`, in the order in which they are taken.
        order: u64,
        /// The rank whose token each row is, at the stride of the ids. Without `from_senders` it is this one.
        from_senders: u64,
        to_senders: u64,
        /// Each row's two *references*, at the same stride: the addresses of its tokens and its scales, or zeros if
        /// those lie in the row itself.
        from_references: u64,
        to_references: u64,
        /// A bit for each key whose rank gets references in place of a copy, in words of 64.
        referring_keys: u64,
        /// For the tokens and the scales of `from`, as the peer offsets of a `Launch`.
        peer_offsets: Fields,
        /// These get each key's rows and its first row, and the offsets also the end.
        counts: u64,
        offsets: u64,
        /// These get a [`ChoiceRow`] for each choice, how many rows there were, and the row that went to each place.
        choices: u64,
        sorted_rows: u64,
        sources: u64,
        /// It gets the label and the stamp.
        handle: u64,
        label: u64,
        mode: u32,
        tokens: u32,
        /// The most rows of `from`, and those of `to`. A pack has room for each key's.
        rows: u32,
        room: u32,
        top_k: u32,
        id_bytes: u32,
        keys: u32,
        key_slots: u32,
        by_key_slots: Divisor,
        by_top_k: Divisor,
        /// Counts and choices call key `k` by the number `first_index + k * index_stride`, which for a pack is a rank.
        first_index: u32,
        index_stride: u32,
        /// A power of two.
        alignment: u32,
        unused: u32,
    }

    DispatchLaunch {
        launch: Launch,
        from: Fields,
        to: Fields,
        /// Zero for a part that the call lacks.
        widths: Fields,
        /// For each part of `to`, as the peer offsets of a `Launch`.
        peer_offsets: Fields,
        slots: ExpertSlots,
        /// May be zero.
        counts: u64,
        handle: u64,
        /// What the handle's label is to be.
        label: u64,
        tokens: u32,
        max_tokens: u32,
        capacity: u32,
        top_k: u32,
        rank_slots: u32,
        id_bytes: u32,
        /// The segments or the packets of a row, and those of a row and its scales together.
        row_segments: u32,
        segments: u32,
        by_segments: Divisor,
        by_top_k: Divisor,
        by_rank_slots: Divisor,
        /// A power of two with so many bits is room for all ranks, and for 8.
        rank_bits: u32,
        /// What the ids and weights of an eager one take in the ring of a slow pair.
        metadata_packets: u32,
        by_max_tokens: Divisor,
        rings: PairRings,
        slow: SlowPairs,
    }

    /// The results are the launch's input, on each rank if it is direct, unless `shares` says where they are.
    CombineLaunch {
        launch: Launch,
        handle: u64,
        /// What the handle's label must be.
        label: u64,
        /// Zero, or for each rank what is added to the rows of its choices, so that they count from this rank's first.
        starts: u64,
        /// Zero, or for each rank the address of its results for this one, and how many rows those are.
        shares: u64,
        share_rows: u64,
        /// A weight for each choice, or else one for each row of the results. Both may be zero.
        weights: u64,
        row_weights: u64,
        /// A [`ChoiceRow`] for each choice, whose ranks are below `keys`.
        choices: u64,
        /// If it is not zero, it has the count of tokens, and `tokens` is the most.
        token_count: u64,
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
        keys: u32,
        /// The rest is for an eager one, as in a [`DispatchLaunch`].
        row_packets: u32,
        max_tokens: u32,
        capacity: u32,
        by_row_packets: Divisor,
        /// By the packets of the most tokens.
        by_pair_packets: Divisor,
        slow: SlowPairs,
    }
}
