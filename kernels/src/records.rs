//! The records that host and device share. Each is defined once, here; the device's declaration is
//! generated from it, with assertions of every offset.
//!
//! An encoded block is a list of *pages*, and a page a list of 16-byte entries. Each step is a
//! [`StepEntry`], then its waits, credit waits, [`MoveEntry`]s, operands, signals and credit
//! signals, all plain [`Entry`]s. Before a tile runs, *linking* turns each entry into an address.

use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

macro_rules! field_type {
    ($type:ident) => {
        $type
    };
    ($type:ident, $length:ident) => {
        [$type; $length as usize]
    };
}

macro_rules! records {
    (
        formulas { $($(#[$formula_doc:meta])* $formula:ident($($argument:ident),*) = $body:expr;)* }
        constants { $($(#[$constant_doc:meta])* $constant:ident: $constant_type:ident = $value:expr;)* }
        $($(#[$doc:meta])* $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ident $([$length:ident])?,)*
        })*
    ) => {
        $($(#[$formula_doc])* pub const fn $formula($($argument: u32),*) -> u32 { $body })*
        $($(#[$constant_doc])* pub const $constant: $constant_type = $value;)*

        $($(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        pub struct $name { $($(#[$field_doc])* pub $field: field_type!($type $(, $length)?),)* })*

        pub(crate) fn declarations() -> String {
            let mut text = String::new();
            $(let (c_type, name) = (stringify!($constant_type), stringify!($constant));
            let _ = writeln!(text, "constexpr {c_type} {name} = {}u;", $constant);)*
            $(let (name, arguments) = (stringify!($formula), stringify!($($argument),*));
            let body = stringify!($body).replace('\n', " ");
            let _ = writeln!(text, "#define {name}({arguments}) ({body})");)*
            $(let fields = [$((stringify!($type), stringify!($field $([$length])?), size_of::<$type>())),*];
            declare(&mut text, stringify!($name), size_of::<$name>(), &fields);)*
            text
        }
    };
}

pub(crate) mod experts;
pub(crate) mod rings;
pub(crate) mod short;
pub(crate) mod tally;
pub use experts::*;
pub use rings::*;
pub use short::*;
pub use tally::*;

/// `Pod` rules out padding on the host, so equal field and total sizes mean equal offsets.
fn declare(text: &mut String, name: &str, size: usize, fields: &[(&str, &str, usize)]) {
    let _ = writeln!(text, "struct {name} {{");
    for (c_type, field, size) in fields {
        let _ = writeln!(text, "  {c_type} {field}; static_assert(sizeof({c_type}) == {size});");
    }
    let _ = writeln!(text, "}};\nstatic_assert(sizeof({name}) == {size});");
}

records! {
    // Each reads the same in Rust and in C++.
    formulas {
        /// The data in the LL128 lines of one warp, in which every `line_lanes` lanes share a flag.
        ll128_warp_payload(warp_lanes, line_lanes) = warp_lanes * LINE_BYTES - warp_lanes / line_lanes * 8;
    }
    constants {
        /// What one lane loads or stores at once, and how much of that is data in LL.
        LINE_BYTES: u32 = 16;
        LL_LINE_PAYLOAD: u32 = 8;
        /// Entries in the largest page that a GPU block can hold.
        PAGE_ENTRIES: u32 = 512;
        /// A block of this many threads has all of a multiprocessor's registers.
        MAX_THREADS: u32 = 1024;
        /// The most sources that are polled together.
        BATCH_SOURCES: u32 = 8;
        /// Blocks in one launch, the handshake's included.
        MAX_BLOCKS: u32 = 1024;
        /// Ranks that can reach into each other's buffers.
        MAX_DIRECT_RANKS: u32 = 64;
        /// A progress word holds the round above these bits, and one more than the step in them.
        STEP_BITS: u32 = 20;
        /// Rounds after which LL memory is wiped, long before its 31-bit flags repeat.
        WIPE_ROUNDS: u32 = 1 << 29;

        KIND_STEP: u8 = 0;
        KIND_MOVE: u8 = 1;
        KIND_INPUT: u8 = 2;
        KIND_OUTPUT: u8 = 3;
        /// Plain bytes in an arena: scratch, or a Simple message.
        KIND_STAGING: u8 = 4;
        /// A message in an arena that carries its own flags.
        KIND_FLAGGED: u8 = 5;
        KIND_PROGRESS: u8 = 6;

        /// The operand is an input that no step has scaled yet.
        OPERAND_FRESH: u8 = 1;
        OPERAND_ON_PEER: u8 = 2;
        /// The operand is a sum of several inputs.
        OPERAND_SUMMED: u8 = 4;
        /// With zero copy: a message that is not to be written, or one that has landed in
        /// its move's destination, which then has this flag too.
        OPERAND_ZERO_COPY: u8 = 1 << 7;
        /// The move adds the last contribution to its sum.
        MOVE_COMPLETES: u8 = 1;
        /// No other rank can tell whether the move has run, except by a credit.
        MOVE_UNSEEN: u8 = 2;
        STEP_ENDS_PAGE: u8 = 1;
        STEP_ENDS_BLOCK: u8 = 2;
        /// The step did not fit its page, and the next entry of this kind is more of it.
        STEP_GOES_ON: u8 = 4;
        STEP_RELEASES_DEVICE: u8 = 8;
        STEP_RELEASES_SYSTEM: u8 = 16;
        /// In its first tile, the step waits until all peers are known to be in the same call.
        STEP_AWAITS_HEADERS: u8 = 32;
        /// That wait leaves out the peers that store to the inbox, such as those on other hosts.
        STEP_ONLY_ARENA_PEERS: u8 = 64;

        /// No block makes a handshake: the launch needs none, or follows a *gate* of one block that has made it.
        LAUNCH_WORKERS_ONLY: u32 = 1;
        LAUNCH_OFFERS_BUFFERS: u32 = 2;
        /// The stream's next launch may become resident once the peers are known to have started this one.
        LAUNCH_ADMITS_NEXT: u32 = 4;
        /// Each byte is touched once, and they would not all fit in the cache.
        LAUNCH_STREAMS: u32 = 8;
        /// The first program touches peers' buffers; if any rank withholds its own, the second runs.
        LAUNCH_DIRECT: u32 = 16;
        /// Where the kernel chooses how the call runs, it tells the host, for the log.
        LAUNCH_TELLS: u32 = 32;
        /// On the CPU: the network reads and writes the call's own buffers.
        LAUNCH_ZERO_COPY: u32 = 1 << 7;

        /// The low bits of a header's program have the placement, the offer, and from this bit on a byte
        /// that counts the calls which the rank has refused. The root and the fingerprint follow.
        REFUSALS_BIT: u32 = 2;
        ROOT_BIT: u32 = REFUSALS_BIT + 8;
        FINGERPRINT_BIT: u32 = ROOT_BIT + 12;
        NOT_CURRENT: u32 = 0x100;
        /// The proxy counts the notices that it has read in a word at this offset from them.
        NOTICES_READ: u32 = 2 * size_of::<Notice>() as u32;
        RAN_OFFSET: u32 = (size_of::<Report>() + size_of::<WaitNote>()) as u32;
        /// The words from there on, of which a launch sets one to tell what the device has chosen.
        RAN_DIRECT: u32 = 0;
        RAN_SHORT_DIRECT: u32 = 1;
        RAN_FALLBACK: u32 = 2;
        RAN_WINDOW: u32 = 3;
        RAN_NEW_PEERS: u32 = 4;
        WAITS_OFFSET: u32 = RAN_OFFSET + 8 * (RAN_NEW_PEERS + 1);

        CAUSE_ABORTED: u32 = 1;
        /// The peer never made this call.
        CAUSE_ABSENT: u32 = 2;
        /// The peer made a different call.
        CAUSE_MISMATCH: u32 = 3;
        /// A step waited too long.
        CAUSE_STALLED: u32 = 4;
        CAUSE_SEND_STALLED: u32 = 5;
        CAUSE_RECEIVE_STALLED: u32 = 6;
        /// The details are the two ends' labels.
        CAUSE_MESSAGE_SIZE: u32 = 7;
        /// The peer has refused another number of calls than this rank.
        CAUSE_REFUSED: u32 = 8;
    }

    /// An operand, a wait or a signal.
    Entry {
        /// The segment of an input or output; otherwise the address of slot or word zero.
        address: u64,
        /// A chunk's position in its segment, a slot's number, or a progress word's step.
        index: u32,
        peer: u16,
        kind: u8,
        flags: u8,
    }

    StepEntry {
        waits: u16,
        /// Awaited from the third tile on, when staging memory is used again.
        credit_waits: u16,
        moves: u16,
        signals: u16,
        credit_signals: u16,
        /// Where the signals start, within the page.
        first_signal: u16,
        /// The base-2 logarithm of `moves`, rounded up.
        moves_log2: u16,
        kind: u8,
        flags: u8,
    }

    /// One chunk of a transfer.
    MoveEntry {
        /// Where the sources start, within the page. The destinations follow them.
        first: u16,
        sources: u16,
        destinations: u16,
        /// How many of the first sources are polled together, and a bit for each of those that is a
        /// flagged message. One at most is not.
        batch_sources: u8,
        batch_messages: u8,
        /// The chunk's position in its segment; once linked, the tile's bytes that lie inside it.
        extent: u32,
        /// The destinations that are flagged messages. They come first.
        sent_messages: u16,
        kind: u8,
        flags: u8,
    }

    /// One program, cut for one call. Every chunk is cut into tiles, which are dealt to *slices*; each
    /// slice is a whole copy of the program's blocks.
    Tiling {
        pages: u64,
        page_entries: u32,
        block_entries: u32,
        blocks: u32,
        slices: u32,
        tile_bytes: u32,
        /// Tiles for each slice.
        tiles: u32,
        slot_bytes: u32,
        slots: u32,
        progress_words: u32,
        /// The base-2 logarithm of the fewest threads that a move is given.
        team_log2: u16,
        /// A tile takes over the slots of the one this many before it. It is a power of two.
        in_flight: u16,
    }

    /// How a wait is bounded, and which call waits.
    Watch {
        /// A [`Counters`] on the device.
        counters: u64,
        /// In host memory: a [`Report`], a [`WaitNote`], the words from `RAN_OFFSET`, and from
        /// `WAITS_OFFSET` a word for each rank, to which a long wait for that rank stores one more than its milliseconds.
        report: u64,
        timeout_ms: u64,
        /// The call's signature, which is equal on ranks that make the same call.
        call: u64,
        program: u64,
    }

    /// A word for each rank follows. While that rank is no peer, it counts the headers swapped with it.
    Counters {
        /// Set once the communicator has failed.
        failed: u64,
        /// The collectives that have started.
        calls: u64,
        /// The collectives that this rank has refused.
        refused: u64,
        /// The list of [`Peer`]s of the latest call.
        peers: u64,
        /// A copy of the latest [`Notice::outcome`].
        outcome: u64,
    }

    /// The call that waits or has failed.
    WaitNote {
        call: u64,
        program: u64,
        /// The collectives that had started.
        number: u64,
        /// Set with each note, and cleared by the host.
        fresh: u64,
    }

    /// The first fault of a communicator.
    Report {
        /// Set by the host to free every waiting kernel.
        abort: u64,
        /// Written last.
        cause: u64,
        block: u64,
        step: u64,
        peer: u64,
        detail: u64,
        more_detail: u64,
        /// The kernel that reports the fault does not end, and so holds its stream, while this is zero.
        released: u64,
    }

    /// A rank with which a call swaps headers. A call's list is in the order of the ranks, and includes its own.
    Peer {
        /// Where this rank stores for the peer, and where the peer's stores arrive.
        arena: u64,
        arrivals: u64,
        rank: u32,
        /// The length of the list.
        count: u32,
        /// The calls so far in which the two swapped no headers, modulo 256. `NOT_CURRENT` unless the
        /// latest handshake was with this list.
        lag: u64,
    }

    /// What a rank tells each peer at the start of a call. The low byte of each word counts the pair's
    /// headers, so that each word shows by itself whether it has arrived.
    CallHeader {
        call: u64,
        /// With `LAUNCH_OFFERS_BUFFERS` if the addresses below are good in the reader's address space.
        program: u64,
        input: u64,
        /// Or the stamp, if the launch has one.
        output: u64,
    }

    /// The arguments of a collective. Each cache line of them that a kernel reads delays it, so those
    /// that it needs before its first load come first.
    Launch {
        /// One word for each block: rounds so far, above a byte that counts calls.
        epochs: u64,
        input: u64,
        output: u64,
        /// A list of [`Peer`]s.
        peers: u64,
        /// Two words: the round at which each half's LL memory was last wiped.
        wiped: u64,
        peer_count: u32,
        flags: u32,
        watch: Watch,
        /// Tables of what each peer adds to our addresses, or zero if nothing.
        input_peer_offsets: u64,
        output_peer_offsets: u64,
        /// Odd calls use the arena from this offset on.
        half_bytes: u32,
        /// The call's blocks that move data. A gate's are in the launch after it.
        workers: u32,
        /// Zero on one host. Two [`Notice`]s, for even and odd calls, and the word at `NOTICES_READ`.
        notices: u64,
        arena: u64,
        /// Zero if the rank has none.
        inbox: u64,
        rank: u32,
        ranks: u32,
        segment_bytes: u64,
        chunk_bytes: u64,
        first: Tiling,
        second: Tiling,
        /// The numbers of the type and the op, for the general module.
        element: u16,
        reduction: u16,
        trace_records: u32,
        scalar: u64,
        /// Where to read the scalar instead, or zero.
        scalar_address: u64,
        ll_offset: u32,
        ll_bytes: u32,
        /// Zero, or the address of a word that must be the same on all ranks, and that only the device
        /// knows. A combine's tells which dispatch its handle is from.
        stamp: u64,
        /// Room for `trace_records` of [`TraceRecord`] for each block.
        trace: u64,
    }

    /// Tells the host which call has started, since it does not see those that a graph replays.
    Notice {
        /// Written last.
        epoch: u64,
        launch: Launch,
        /// These two are as in the rank's headers.
        program: u64,
        stamp: u64,
        /// The proxy stores the result of the ranks' vote here: the epoch, above a bit that says whether
        /// the direct form runs.
        outcome: u64,
    }

    /// One step on one tile, in nanoseconds of the device's clock.
    TraceRecord {
        began: u64,
        /// When its waits were over.
        started: u64,
        ended: u64,
        step: u32,
        tile: u32,
    }

    /// The arguments of `target = target op source`.
    Accumulate {
        target: u64,
        source: u64,
        bytes: u64,
        element: u32,
        reduction: u32,
    }
}
