//! One rank's sends and receives on the CPU: `kernels/device/exchange.h`, with one FIFO.

use super::{Task, Turn, fault, list_mut, word};
use crate::Address;
use crate::operation::PerCall;
use msccl_kernels::records::*;
use msccl_wiring::ArenaLayout;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

struct Queue {
    /// Its current message, among those of all queues.
    at: usize,
    bytes_done: u64,
}

pub(crate) struct Exchanging<'a> {
    messages: &'a [Message],
    watch: Watch,
    fifos: Fifos,
    queues: PerCall<Queue>,
}

struct Fifos {
    layout: ArenaLayout,
    memory: Address,
    inbox: Address,
    rank: usize,
}

impl<'a> Exchanging<'a> {
    pub fn new(exchange: Exchange, layout: ArenaLayout, messages: &'a [Message]) -> Self {
        let mut queues = PerCall::<Queue>::new();
        for (at, message) in messages.iter().enumerate() {
            // Queues are numbered in the order of their first messages.
            if usize::from(message.queue) == queues.len() {
                queues.push(Queue { at, bytes_done: 0 });
            }
        }
        let Exchange { memory, inbox, .. } = exchange;
        let fifos = Fifos { layout, memory, inbox, rank: exchange.rank as usize };
        Exchanging { messages, watch: exchange.watch, fifos, queues }
    }
}

impl Task for Exchanging<'_> {
    fn watch(&self) -> Watch {
        self.watch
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
            let bytes =
                (message.bytes - queue.bytes_done).min(self.fifos.layout.fifo_slot_bytes.into());
            // SAFETY: as the caller promises.
            match (unsafe { self.fifos.move_piece(message, queue.bytes_done, bytes) }, outcome) {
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

impl Fifos {
    unsafe fn move_piece(&self, message: &Message, at: u64, bytes: u64) -> Turn {
        // SAFETY: messages name live buffers, and a slot is one side's alone until its flag changes.
        let copy = |from: Address, to: Address| unsafe {
            std::ptr::copy(from as *const u8, to as *mut u8, bytes as usize);
        };
        if message.kind == MESSAGE_COPY {
            copy(message.buffer + at, message.remote + at);
            return Turn::Moved;
        }
        // Fifo offsets count from the arena, and the messages' addresses from the first FIFO.
        let (peer, start) = (message.peer as usize, self.layout.fifo_heads.start);
        let fifo = |memory: Address, (head, slots): (u64, u64)| {
            (memory + head - start, memory + slots - start)
        };
        let (memory, there) =
            if message.far != 0 { (self.inbox, peer) } else { (self.memory, self.rank) };
        let (ours, our_slots) = fifo(memory, self.layout.fifo(peer));
        let (theirs, their_slots) = fifo(message.remote, self.layout.fifo(there));
        // SAFETY: the heads are words of live arenas.
        let field = |head: Address, offset: usize| unsafe { word(head + offset as u64) };

        let sends = message.kind == MESSAGE_SEND;
        let counter =
            field(ours, if sends { offset_of!(Fifo, sent) } else { offset_of!(Fifo, received) });
        let piece = counter.load(Relaxed);
        let slot = piece % 2 * u64::from(self.layout.fifo_slot_bytes);
        let flag_offset =
            [offset_of!(Fifo, even_flag), offset_of!(Fifo, odd_flag)][piece as usize % 2];
        let flag = (piece + 1) << MESSAGE_SIZE_BITS | message.bytes;
        if sends {
            if field(ours, offset_of!(Fifo, taken)).load(Acquire) + 2 <= piece {
                return Turn::Blocked(fault(CAUSE_SEND_STALLED, peer));
            }
            copy(message.buffer + at, their_slots + slot);
            field(theirs, flag_offset).store(flag, Release);
        } else {
            let seen = field(ours, flag_offset).load(Acquire);
            if (seen ^ flag) >> MESSAGE_SIZE_BITS != 0 {
                return Turn::Blocked(fault(CAUSE_RECEIVE_STALLED, peer));
            } else if seen != flag {
                let detail = seen & ((1 << MESSAGE_SIZE_BITS) - 1);
                return Turn::Failed(Report {
                    detail,
                    more_detail: message.bytes,
                    ..fault(CAUSE_MESSAGE_SIZE, peer)
                });
            }
            copy(our_slots + slot, message.buffer + at);
            field(theirs, offset_of!(Fifo, taken)).store(piece + 1, Release);
        }
        counter.store(piece + 1, Relaxed);
        Turn::Moved
    }
}
