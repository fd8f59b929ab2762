//! One rank's sends and receives on the CPU: `kernels/device/exchange.h`, with one FIFO.

use super::{Task, Turn, fault, list_mut, word};
use crate::Address;
use crate::operation::PerCall;
use msccl_kernels::records::*;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

struct Queue {
    /// Its current message, among those of all queues.
    at: usize,
    bytes_done: u64,
}

pub(crate) struct Exchanging<'a> {
    messages: &'a [Message],
    exchange: &'a Exchange,
    queues: PerCall<Queue>,
}

impl<'a> Exchanging<'a> {
    pub fn new(exchange: &'a Exchange, messages: &'a [Message]) -> Self {
        let mut queues = PerCall::<Queue>::new();
        for (at, message) in messages.iter().enumerate() {
            // Queues are numbered in the order of their first messages.
            if usize::from(message.queue) == queues.len() {
                queues.push(Queue { at, bytes_done: 0 });
            }
        }
        Exchanging { messages, exchange, queues }
    }
}

impl Task for Exchanging<'_> {
    fn watch(&self) -> Watch {
        self.exchange.watch
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        self.queues
            .iter()
            .filter_map(|it| self.messages.get(it.at))
            .for_each(|it| peer(it.peer.into()));
    }

    unsafe fn advance(&mut self) -> Turn {
        let mut outcome = Turn::Ended;
        for queue in &mut self.queues {
            let Some(message) = self.messages.get(queue.at) else { continue };
            if message.kind == MESSAGE_STORE {
                // SAFETY: as the caller promises.
                unsafe { list_mut(message.buffer, 2) }
                    .copy_from_slice(&[message.bytes, message.remote]);
                (queue.at, outcome) = (queue.at + 1, Turn::Moved);
                continue;
            }
            let bytes = (message.bytes - queue.bytes_done).min(self.exchange.slot_bytes.into());
            // SAFETY: as the caller promises.
            match (unsafe { move_piece(self.exchange, message, queue.bytes_done, bytes) }, outcome)
            {
                (failed @ Turn::Failed(_), _) => return failed,
                (Turn::Blocked(_), Turn::Moved | Turn::Blocked(_)) => {}
                (blocked @ Turn::Blocked(_), _) => outcome = blocked,
                _ => {
                    outcome = Turn::Moved;
                    queue.bytes_done += bytes;
                    if queue.bytes_done == message.bytes {
                        let later = self.messages[queue.at + 1..].iter();
                        let others = later.take_while(|it| it.queue != message.queue).count();
                        *queue = Queue { at: queue.at + 1 + others, bytes_done: 0 };
                    }
                }
            }
        }
        outcome
    }
}

/// # Safety
/// The memory that the exchange and the message name is live.
unsafe fn move_piece(exchange: &Exchange, message: &Message, at: u64, bytes: u64) -> Turn {
    // SAFETY: messages name live buffers, and a slot is one side's alone until its flag changes.
    let copy = |from: Address, to: Address| unsafe {
        std::ptr::copy(from as *const u8, to as *mut u8, bytes as usize);
    };
    if message.kind == MESSAGE_COPY {
        copy(message.buffer + at, message.remote + at);
        return Turn::Moved;
    }
    let (peer, slot_bytes) = (u64::from(message.peer), u64::from(exchange.slot_bytes));
    let fifo = |memory: Address, number: u64| {
        let head = memory + number * u64::from(FIFO_HEAD_BYTES);
        (head, memory + exchange.slots_offset + number * 2 * slot_bytes)
    };
    let (memory, there) = match message.far {
        0 => (exchange.memory, exchange.rank.into()),
        _ => (exchange.inbox, peer),
    };
    let ((ours, our_slots), (theirs, their_slots)) =
        (fifo(memory, peer), fifo(message.remote, there));
    // SAFETY: the heads are words of live arenas, and the counts of refusals are this rank's own.
    let field = |record: Address, offset: usize| unsafe { word(record + offset as u64) };

    let sends = message.kind == MESSAGE_SEND;
    let counter =
        field(ours, if sends { offset_of!(Fifo, sent) } else { offset_of!(Fifo, received) });
    let piece = counter.load(Relaxed);
    let slot = piece % 2 * slot_bytes;
    let flag_offset = [offset_of!(Fifo, even_flag), offset_of!(Fifo, odd_flag)][piece as usize % 2];
    let refusals = match exchange.refusals {
        0 => 0,
        table => field(table + 16 * peer, if sends { 0 } else { 8 }).load(Relaxed) as u16,
    };
    let label = u64::from(refusals) << MESSAGE_SIZE_BITS | message.bytes;
    let flag = (piece + 1) << LABEL_BITS | label;
    if sends {
        if field(ours, offset_of!(Fifo, taken)).load(Acquire) + 2 <= piece {
            return Turn::Blocked(fault(CAUSE_SEND_STALLED, peer as usize));
        }
        copy(message.buffer + at, their_slots + slot);
        field(theirs, flag_offset).store(flag, Release);
    } else {
        let seen = field(ours, flag_offset).load(Acquire);
        if (seen ^ flag) >> LABEL_BITS != 0 {
            return Turn::Blocked(fault(CAUSE_RECEIVE_STALLED, peer as usize));
        } else if seen != flag {
            let (detail, report) =
                (seen % (1 << LABEL_BITS), fault(CAUSE_MESSAGE_SIZE, peer as usize));
            return Turn::Failed(Report { detail, more_detail: label, ..report });
        }
        copy(our_slots + slot, message.buffer + at);
        field(theirs, offset_of!(Fifo, taken)).store(piece + 1, Release);
    }
    counter.store(piece + 1, Relaxed);
    Turn::Moved
}
