//! The records of short programs, which the host links into a launch's arguments.

use super::{BATCH_SOURCES, Entry, Launch, declare};
use bytemuck::{Pod, Zeroable};
use std::fmt::Write;

records! {
    formulas {}
    constants {
        /// The most messages that a short program sends or receives at once.
        SHORT_MESSAGES: u32 = BATCH_SOURCES - 1;
        /// The sources and the destinations of a short program of the direct form.
        VISITS: u32 = 2 * BATCH_SOURCES;
    }

    /// A chunk of the input or the output. One that a short program lacks has no bytes.
    Span {
        offset: u32,
        bytes: u32,
    }

    /// Messages that a short program polls together.
    Arrivals {
        /// As every slot of a short program: for the first slice of an even call.
        slots: u64[BATCH_SOURCES],
        /// A bit for each slot that is used.
        present: u32,
        /// What a stall is reported with.
        step: u32,
        peers: u16[BATCH_SOURCES],
    }

    /// A short program, linked for one size. It sends chunks of its input, makes one move, and
    /// receives chunks of its output.
    ShortPlan {
        chunk_bytes: u32,
        /// Whether every chunk is that long, and starts on a word of its buffer.
        whole: u32,
        /// The lines that each slice takes of a chunk, and the room for its slots.
        tile_lines: u32,
        slice_bytes: u32,
        /// Whether every send is of `own`.
        sends_own: u32,
        send_count: u32,
        /// The move's chunk of the input.
        own: Span,
        sent: Span[SHORT_MESSAGES],
        sends: u64[SHORT_MESSAGES],
        /// The move's sources. One that is no message is `own`.
        terms: Arrivals,
        term_count: u32,
        move_flags: u16,
        forward_count: u16,
        term_flags: u8[BATCH_SOURCES],
        result: Span,
        forwards: u64[SHORT_MESSAGES],
        receives: Arrivals,
        received: Span[SHORT_MESSAGES],
    }

    ShortLaunch {
        launch: Launch,
        plan: ShortPlan,
    }

    /// A chunk of some rank's input or output.
    Visit {
        offset: u32,
        peer: u16,
        is_output: u8,
        flags: u8,
    }

    /// A short program of the direct form, linked for one size.
    DirectPlan {
        /// Of each visited chunk, and of a slice's share of it.
        bytes: u32,
        tile_bytes: u32,
        /// From one slice's progress words to the next's.
        word_bytes: u32,
        /// Whether each source goes to the destination of its number, and not all into one result.
        copies: u32,
        sources: u32,
        destinations: u32,
        signal_count: u8,
        wait_count: u8,
        move_flags: u8,
        step_flags: u8,
        wait_step: u32,
        /// The destinations start half way.
        visits: Visit[VISITS],
        signals: Entry[BATCH_SOURCES],
        waits: Entry[BATCH_SOURCES],
    }

    DirectLaunch {
        launch: Launch,
        plan: DirectPlan,
    }
}
