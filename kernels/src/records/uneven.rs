//! The records of the calls whose lengths only the device knows: the uneven all-to-all, dispatch
//! and combine.

use super::{LINE_BYTES, Launch, declare};
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {
        /// The words of a dispatch's handle: its label, its stamp, the rows sent to each rank, the rows
        /// received from each, what an eager combine adds to the rows at each, and then a [`ChoiceRow`]
        /// for each choice.
        handle_sent(rank) = 2 + rank;
        handle_received(ranks, rank) = 2 + ranks + rank;
        handle_shift(ranks, rank) = 2 + 2 * ranks + rank;
        handle_choices(ranks) = 2 + 3 * ranks;
        /// The data in a packet, and the room that it takes with its flags.
        packet_payload(warp_lanes, line_lanes) = PACKET_FRAMES * (warp_lanes - warp_lanes / line_lanes) * LINE_BYTES;
        packet_room(warp_lanes) = PACKET_FRAMES * warp_lanes * LINE_BYTES;
    }
    constants {
        /// A handle's label has the number of its dispatcher above its count of tokens.
        HANDLE_LABEL: u32 = 0;
        /// Its stamp is the round in which its dispatch started, which no other dispatch has.
        HANDLE_STAMP: u32 = 1;
        /// The most bytes that go to a peer with flags in the data.
        EAGER_BYTES: u32 = 16 << 10;
        /// The part of a rank's LL memory that each peer writes in a one-hop call.
        POST_BYTES: u32 = 64 << 10;
        /// What a slot of a relay FIFO starts with, before the lengths or the data.
        RELAY_HEADER_BYTES: u32 = 128;
        /// In a [`Leg`]: the call's own input or output.
        NO_BUNDLE: u32 = u32::MAX;
        /// The lines of a packet that each lane has.
        PACKET_FRAMES: u32 = 4;
        /// Calls that send packets give each rank a lane, and each dispatched token a bit of a word.
        MAX_PACKET_RANKS: u32 = 32;
        MAX_EAGER_TOKENS: u32 = 32;
        MAX_PIPES: u32 = 512;
        /// A credit has a cache line to itself, so that it lies where only flags do.
        CREDIT_BYTES: u32 = 128;
        /// In a [`ChoiceRow`]: the choice names no expert. In a [`Pipe`]: the route starts or ends here.
        NO_RANK: u32 = u32::MAX;
        MAX_TOP_K: u32 = 512;
        /// The results of a token that a lane loads at once.
        TERMS_AT_ONCE: u32 = 8;
        /// The part of a row that a warp dispatches at once.
        SEGMENT_BYTES: u32 = 2048;

        /// Every rank reaches every other in one hop.
        UNEVEN_ONE_HOP: u32 = 1;
        /// The received counts and offsets are given, and not to be worked out.
        UNEVEN_PLACED: u32 = 2;

        /// Rows go straight to their experts' ranks.
        DISPATCH_DIRECT: u32 = 0;
        /// They go to this rank's workspace, in a stretch for each rank.
        DISPATCH_PACK: u32 = 1;
        /// The rows that a handle counts are copied within this rank.
        DISPATCH_COPY: u32 = 2;
        /// Rows go as packets to the arenas of their experts' ranks.
        DISPATCH_PUSHED: u32 = 3;
        /// They go once to this rank's arena, where its peers on the same GPU fetch them.
        DISPATCH_POSTED: u32 = 4;

        /// The receiver, in the report's step, has no room for the peer's count after the others'.
        CAUSE_CAPACITY: u32 = 16;
        /// The count and the offset for the peer lie outside the input.
        CAUSE_SHARE: u32 = 17;
        /// A token names no expert.
        CAUSE_EXPERT: u32 = 18;
        /// A handle is not that of a dispatch of these tokens by this dispatcher.
        CAUSE_HANDLE: u32 = 19;
        /// The peer combines with the handle of another dispatch. The details are the two stamps.
        CAUSE_OTHER_DISPATCH: u32 = 20;
    }

    /// Divides numbers below 2^31 by a product and a shift, where a division would take 20 instructions.
    Divisor {
        factor: u32,
        shift: u32,
    }

    /// What a rank does after so many hops: it awaits some bundles, and fills the next hop's.
    Stage {
        /// The incoming bundles come first.
        first_bundle: u32,
        incoming: u32,
        outgoing: u32,
        first_leg: u32,
        legs: u32,
    }

    /// All that goes from one rank to another on one hop, as one message.
    Bundle {
        peer: u32,
        /// In the list of members, which are numbers of legs.
        first_member: u32,
        members: u32,
    }

    /// A rank's part in a route: one copy, from a bundle or the input to a bundle or the output.
    Leg {
        from: u32,
        to: u32,
        /// Which member of each bundle it is.
        from_seat: u32,
        to_seat: u32,
        /// The pair whose share it carries, and which of the share's chunks.
        source: u32,
        destination: u32,
        first_chunk: u32,
        end_chunk: u32,
    }

    /// What a slice knows of a leg during a call.
    LegState {
        /// The whole share of the leg's pair.
        share_bytes: u64,
        /// The bytes of the share that this phase moves, and how many at once.
        start: u64,
        bytes: u64,
        piece_bytes: u64,
        from_offset: u32,
        to_offset: u32,
    }

    BundleState {
        /// Where the current message is.
        slot: u64,
        /// The length of each message of this phase. If it is zero, there are none.
        bytes: u64,
    }

    /// Where a peer's shares are in a call's buffers.
    ShareState {
        sent_address: u64,
        sent_bytes: u64,
        received_address: u64,
        received_bytes: u64,
    }

    /// A rank's tables for one schedule, and the FIFOs that it runs on.
    Relay {
        stages: u64,
        bundles: u64,
        legs: u64,
        members: u64,
        /// For each slice: the states of the shares, then of the legs, then of the bundles.
        scratch: u64,
        scratch_bytes: u64,
        /// Offsets in an arena.
        heads: u64,
        slots: u64,
        /// Zero on one host. Each slice counts its calls there, for the proxy.
        outbox: u64,
        stage_count: u32,
        bundle_count: u32,
        leg_count: u32,
        /// The chunks that the schedule cuts a share into.
        chunks: u32,
        slot_bytes: u32,
        /// For each peer. A call uses the first of them, one for each of its slices.
        fifos: u32,
        slices: u32,
        /// Every piece is a multiple of this.
        grain: u32,
        /// What every leg can be given of a slot, whatever the others carry.
        even_piece_bytes: u32,
        unused: u32,
    }

    /// A rank's part in a route, as a stream of packets from the input or a ring to a ring or the output.
    Pipe {
        /// The pair whose share it carries, and which of the share's chunks.
        source: u32,
        destination: u32,
        first_chunk: u32,
        end_chunk: u32,
        previous: u32,
        next: u32,
        /// Offsets in a half: of this rank's ring, and of its credits at the previous rank.
        arrivals: u32,
        returns: u32,
        /// Of the next rank's ring, and of that one's credits here.
        departures: u32,
        credits: u32,
    }

    /// A rank's pipes for one schedule.
    Pipes {
        table: u64,
        count: u32,
        /// The packets of each pipe that have a warp before any length is known.
        first_packets: u32,
        by_count: Divisor,
        /// The chunks that the schedule cuts a share into.
        chunks: u32,
        /// The packets that a ring may hold. Both are powers of two.
        least_ring: u32,
        most_ring: u32,
        unused: u32,
    }

    /// The arguments of an uneven all-to-all. Counts and offsets are lists of `i64`, in rows.
    UnevenLaunch {
        launch: Launch,
        sent_counts: u64,
        /// Zero if the shares follow each other.
        sent_offsets: u64,
        received_counts: u64,
        /// May be zero.
        received_offsets: u64,
        row_bytes: u64,
        input_rows: u64,
        capacity: u64,
        /// The longest share that goes eagerly.
        eager_rows: u32,
        flags: u32,
        pipes: Pipes,
        relay: Relay,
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
        /// For each part of `to`, as the shifts of a `Launch`.
        shifts: Fields,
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
        /// Where the packets lie in a half.
        packets_offset: u32,
        by_max_tokens: Divisor,
    }

    /// The results are the launch's input: on each rank if it greets, and otherwise all here.
    CombineLaunch {
        launch: Launch,
        handle: u64,
        /// What the handle's label must be.
        label: u64,
        /// For each rank, what to add to the rows of its routes. Zero if it is direct.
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
        greets: u32,
        /// By `top_k`, rounded up to whole [`TERMS_AT_ONCE`].
        by_terms: Divisor,
        /// So many workers share a group of tokens, which has `group_tokens` or, at the end, fewer.
        by_parts: Divisor,
        parts: u32,
        group_tokens: u32,
        /// The rest is for an eager one, as in a [`DispatchLaunch`].
        packets_offset: u32,
        row_packets: u32,
        max_tokens: u32,
        capacity: u32,
        by_row_packets: Divisor,
        by_max_tokens: Divisor,
    }
}

impl Divisor {
    /// Zero counts as one.
    pub fn of(value: u32) -> Divisor {
        let value = u64::from(value.max(1));
        let shift = 31 + value.next_power_of_two().ilog2();
        Divisor { factor: ((1 << shift) / value + 1) as u32, shift }
    }
}

#[test]
fn a_divisor_divides_every_number_below_its_limit() {
    const LIMIT: u32 = i32::MAX as u32;
    for value in (1..600).chain([65_535, 65_537, (1 << 30) + 1, LIMIT]) {
        let (Divisor { factor, shift }, last) = (Divisor::of(value), LIMIT / value * value);
        for number in [0, value - 1, value, last - 1, last, LIMIT] {
            assert_eq!(((u64::from(number) * u64::from(factor)) >> shift) as u32, number / value);
        }
    }
}
