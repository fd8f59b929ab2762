//! The records of rings, and of their two general users: sends and receives, and the uneven all-to-all.

use super::{LINE_BYTES, Launch, Watch, declare};
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {
        /// The data in a packet, and the room that it takes with LL128's flags.
        packet_payload(warp_lanes, line_lanes) = PACKET_FRAMES * (warp_lanes - warp_lanes / line_lanes) * LINE_BYTES;
        packet_room(warp_lanes) = PACKET_FRAMES * warp_lanes * LINE_BYTES;
    }
    constants {
        /// The lines of a packet that each lane has.
        PACKET_FRAMES: u32 = 4;
        RING_LL: u16 = 0;
        RING_LL128: u16 = 1;
        RING_SIMPLE: u16 = 2;
        /// A GPU loads host memory in units of this size. See `kernels/device/wait.h`.
        SECTOR_BYTES: u32 = 32;
        /// A ring's header is two LL lines: the length, and then perhaps an offer.
        RING_HEADER_BYTES: u32 = 2 * LINE_BYTES;
        /// The most slots of a ring, and the most warps that read one window.
        MAX_RING_WORDS: u32 = 1024;
        /// A long flow doubles the length of its pieces, to pay for fewer fences, but keeps at least so many.
        FEWEST_GROWN_PIECES: u32 = 64;
        /// A done word counts the accessors in these bits, and above them the earlier rounds of their launch.
        ACCESSOR_BITS: u32 = 11;

        /// A share's header has its rows in these bits, and above them the base-2 logarithm of the most
        /// slots that it uses.
        HEADER_ROW_BITS: u32 = 48;
        MAX_FIRST_PIECES: u32 = 32;
        /// A warp reads so much of a window at a time.
        WINDOW_PIECE_BYTES: u32 = 2048;
        /// The warps of a leg's first pieces read its window themselves, if that is at most so much for each.
        READ_AT_ONCE_BYTES: u32 = 10 << 10;
        /// The last warps of a block get no first pieces, since they hear the peers and deal the rest.
        DUTYLESS_WARPS: u32 = 2;
        /// With more legs than this on any rank, the warps take them in turn.
        MAX_DEALT_LEGS: u32 = 512;
        MAX_INLINE_SHARES: u32 = 64;
        LEG_HAS_WINDOW: u16 = 1;
        /// The flow never leaves its source.
        LEG_IS_COPY: u16 = 2;
        /// Every ring of the flow is LL128's.
        LEG_IS_ALL_LL128: u16 = 4;
        /// The flow is a whole share whose destination can read it in place, through a window or as its own.
        LEG_IS_IN_REACH: u16 = 8;
        /// The incoming ring is in host memory, and the leg has the address of a copy of its header.
        LEG_USES_INBOX: u16 = 16;

        /// Messages in one launch.
        MAX_MESSAGES: u32 = 66;
        /// The most *teams* that share a message. All teams of a launch are whole blocks, or all are single warps.
        MAX_QUEUE_TEAMS: u32 = 128;
        /// Where in a rank's memory for a pair its peer counts the receives that it has started, and the sends.
        STARTED_RECEIVES: u32 = 8 * MAX_QUEUE_TEAMS + RING_HEADER_BYTES;
        STARTED_SENDS: u32 = STARTED_RECEIVES + 8;
        /// Flags of a launch of sends, beside those of any launch.
        SENDS_BY_WARPS: u32 = 1 << 8;
        SENDS_GATE: u32 = 1 << 9;
        /// A message's *label* has its size in these bits. Above them it counts the sends to that peer,
        /// or the receives from it, that the rank has refused. Both ends must have the same label.
        MESSAGE_SIZE_BITS: u32 = 44;
        MESSAGE_SEND: u8 = 0;
        MESSAGE_RECEIVE: u8 = 1;
        MESSAGE_COPY: u8 = 2;
        /// Stores `bytes` and `remote` to the buffer. A graph keeps such values, and can replay them.
        MESSAGE_STORE: u8 = 3;
        /// The first of a message's flags: it is a send that the receiver reads through a window.
        MESSAGE_IS_OFFERED: u8 = 1;
        /// It is long enough for a window and its pair has one, so a receiver must await the sender's header first.
        MESSAGE_MAY_BE_OFFERED: u8 = 2;
        /// This rank's memory for the peer is host memory.
        MESSAGE_USES_INBOX: u8 = 4;
        /// The credits for such sends arrive in host memory. The one warp that polls them tells the others, at this
        /// offset of the queue's counts, which is the latest message that may be sent.
        QUEUE_CREDIT: u32 = 8 * (1 + MAX_QUEUE_TEAMS);
        /// A launch has one ring for each protocol within a host, by the protocol's number, and then this.
        SEND_RING_NETWORK: u8 = 3;
        SEND_RING_LL: u8 = RING_LL as u8;
        SEND_RINGS: u32 = 4;

        /// The receiver, in the report's step, has no room for the peer's count after the others'.
        CAUSE_CAPACITY: u32 = 16;
        /// The count and the offset for the peer lie outside the input.
        CAUSE_SHARE: u32 = 17;
    }

    /// Divides numbers below 2^31 by a product and a shift, where a division would take 20 instructions.
    Divisor {
        factor: u32,
        shift: u32,
    }

    /// One rank's addresses of a ring, in the first half. The header, the slots and their flags are in the
    /// receiver's memory. The credits are in the sender's, and serve as its window's done words too.
    RingEnd {
        /// Zero at an end that is the caller's buffer, and no ring.
        header: u64,
        slots: u64,
        flags: u64,
        credits: u64,
        slot_bytes: u32,
        /// A power of two.
        slot_count: u32,
        peer: u32,
        protocol: u16,
        /// The bytes from one slot's flag or credit to the next one's. Different warps poll them, so those that may be
        /// in host memory are [`SECTOR_BYTES`] apart.
        mark_bytes: u16,
    }

    /// How a flow is cut, which is the same on all of its hops.
    Pieces {
        bytes: u32,
        /// How many frames of a piece a warp moves at once.
        packet_frames: u16,
        /// How often a long flow may double its pieces.
        most_growth: u16,
    }

    /// Which flow a leg is of.
    FlowPart {
        /// The pair whose share it carries, and which of the share's chunks.
        source: u16,
        destination: u16,
        /// The peer of the incoming ring.
        previous: u16,
        flags: u16,
        first_chunk: u32,
        end_chunk: u32,
        pieces: Pieces,
    }

    /// A rank's part in one flow.
    Leg {
        part: FlowPart,
        incoming: RingEnd,
        outgoing: RingEnd,
        /// If the flow has a window, the number of its destination among the ranks of their host.
        reader: u64,
    }

    /// Where a peer's shares are, in a call with counts on the host.
    HostShare {
        sent_address: u64,
        sent_bytes: u64,
        /// Where the peer may read the sent share, or zero.
        offer: u64,
        received_address: u64,
        received_bytes: u64,
    }

    /// The arguments of an uneven all-to-all, less its [`HostShare`]s. Counts and offsets are lists of
    /// `i64`, in rows of the launch's `chunk_bytes`. With counts on the host, a row is a byte.
    FlowLaunch {
        launch: Launch,
        legs: u64,
        leg_count: u32,
        /// The pieces of each leg that have a warp before any length is known.
        first_pieces: u32,
        by_leg_count: Divisor,
        /// Zero if the counts are on the host.
        sent_counts: u64,
        /// Zero if the shares follow each other.
        sent_offsets: u64,
        /// With counts on the host, the bytes of all sent shares.
        input_rows: u64,
        /// A longer share may be read through a window.
        longest_staged: u64,
        /// The chunks that the schedule cuts a share into.
        chunks: u32,
        /// The credits or done words that a ring has.
        ring_words: u32,
        /// Zero, or the shares of a call with counts on the host and too many ranks for its arguments. On
        /// the CPU it is room for the call's state.
        host_shares: u64,
        /// For each source, two words: the address of the header with its count, and that ring's peer.
        count_headers: u64,
        capacity: u64,
        received_counts: u64,
        /// May be zero.
        received_offsets: u64,
        /// If the destination of a share reads it in the source's input, it leaves so many bytes at the start of each
        /// row there, for its next launch to read. The rest of a row must be whole lines.
        unmoved_bytes: u64,
        /// Zero, or a list that gets the address of each source's share, in the output or in that source's input.
        /// With it, `unmoved_bytes` must be zero or the whole row.
        received_addresses: u64,
        /// Zero if the warps are dealt to the legs. Otherwise a `u32` for each leg, in the order in
        /// which the warps take them.
        leg_order: u64,
    }

    /// A send, a receive, or the two as one copy within a rank.
    Message {
        buffer: u64,
        bytes: u64,
        /// The slots of the message's ring for even messages, which need not lie in the pair's memory. If the message
        /// is offered, this is instead where the receiver may read the sent buffer.
        data: u64,
        /// This rank's memory for the peer, and the peer's for this rank, or a copy's destination. Each
        /// starts with the done words of the messages that its owner sends.
        local: u64,
        remote: u64,
        /// The queue's counts on the device: a word for its refused calls, and then one for each team,
        /// with the messages so far. Then comes the word at [`QUEUE_CREDIT`]. Zero for a copy.
        queue: u64,
        /// Messages of one queue go in order, through the same teams.
        first_team: u16,
        teams: u8,
        flags: u8,
        peer: u16,
        kind: u8,
        /// An index into the launch's rings.
        ring: u8,
    }

    /// How messages of one kind use a pair's memory.
    SendRing {
        offsets: RingEnd,
        pieces: Pieces,
        /// Odd messages use the memory from this much further on.
        half_bytes: u32,
        unused: u32,
    }

    /// The arguments of a group of sends and receives, less its [`Message`]s.
    SendLaunch {
        rings: SendRing[SEND_RINGS],
        watch: Watch,
        messages: u32,
        /// As those of a [`Launch`].
        flags: u32,
    }
}

impl Pieces {
    /// How often a flow of `bytes` doubles them, as `Flow::growth_of` in `kernels/device/ring.h` finds.
    pub fn growth(self, bytes: u64) -> u32 {
        let least_to_grow = 2 * u64::from(FEWEST_GROWN_PIECES) * u64::from(self.bytes);
        (0..self.most_growth).take_while(|it| bytes >> it >= least_to_grow).count() as u32
    }

    /// How many a flow of `bytes` has.
    pub fn count(self, bytes: u64) -> u64 {
        bytes.div_ceil(u64::from(self.bytes) << self.growth(bytes))
    }
}

impl RingEnd {
    /// For a ring whose addresses are offsets, in the receiver's memory and in the sender's.
    #[must_use]
    pub fn placed(self, receiver: u64, sender: u64) -> RingEnd {
        let RingEnd { header, slots, flags, credits, .. } = self;
        RingEnd {
            header: receiver + header,
            slots: receiver + slots,
            flags: receiver + flags,
            credits: sender + credits,
            ..self
        }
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
