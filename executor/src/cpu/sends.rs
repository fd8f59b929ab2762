//! One rank's sends and receives on the CPU: the twin of `kernels/device/sends.h`, without windows.

use super::{Task, Turn, copy, fault, list_mut};
use crate::operation::PerCall;
use crate::ring::{End, Flow, is_done, mark, post_word, posted_word};
use msccl_kernels::records::*;
use std::sync::atomic::Ordering::Release;

struct Queue<'a> {
    /// Those that have yet to end.
    messages: &'a [Message],
    /// Of the first of them. `None` until its header has left or come.
    next_piece: Option<u64>,
}

pub(crate) struct Sends<'a> {
    call: &'a SendLaunch,
    queues: PerCall<Queue<'a>>,
}

impl<'a> Sends<'a> {
    /// The messages are in the order of their queues.
    pub fn new(call: &'a SendLaunch, messages: &'a [Message]) -> Self {
        let queues =
            messages.chunk_by(|one, other| (one.kind, one.peer) == (other.kind, other.peer));
        Sends {
            call,
            queues: queues.map(|messages| Queue { messages, next_piece: None }).collect(),
        }
    }
}

impl Task for Sends<'_> {
    fn watch(&self) -> Watch {
        self.call.watch
    }

    unsafe fn awaited(&self, peer: &mut dyn FnMut(usize)) {
        self.queues.iter().filter_map(|it| it.messages.first()).for_each(|it| peer(it.peer.into()));
    }

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: as the caller promises.
        Turn::of_all(self.queues.iter_mut().map(|it| unsafe { it.advance(self.call) }))
    }
}

impl Queue<'_> {
    /// # Safety
    /// The memory that the messages name is live.
    unsafe fn advance(&mut self, call: &SendLaunch) -> Result<Turn, Report> {
        let [message, later @ ..] = self.messages else { return Ok(Turn::Ended) };
        // SAFETY: as the caller promises.
        let turn = unsafe {
            if message.kind == MESSAGE_COPY {
                copy(message.buffer, message.remote, message.bytes);
                Turn::Ended
            } else {
                self.transfer(&call.rings[usize::from(message.ring)], message)?
            }
        };
        let Turn::Ended = turn else { return Ok(turn) };
        *self = Queue { messages: later, next_piece: None };
        Ok(Turn::Moved)
    }

    unsafe fn transfer(&mut self, shape: &SendRing, message: &Message) -> Result<Turn, Report> {
        // SAFETY: as for `advance`. The queue's counts are this rank's own.
        unsafe {
            let counts = list_mut::<u64>(message.queue, 2);
            let (round, label) =
                (counts[1] + 1, u64::from(counts[0] as u16) << MESSAGE_SIZE_BITS | message.bytes);
            let (sends, peer) = (message.kind == MESSAGE_SEND, usize::from(message.peer));
            let [local, remote, slots] = [message.local, message.remote, message.data]
                .map(|it| it + round % 2 * u64::from(shape.half_bytes));
            let offsets = RingEnd { peer: message.peer.into(), ..shape.offsets };
            let ring =
                if sends { offsets.placed(remote, local) } else { offsets.placed(local, remote) };
            let ring = RingEnd { slots, ..ring };

            if self.next_piece.is_none() && sends {
                if !is_done(message.local, round.saturating_sub(2)) {
                    return Err(fault(CAUSE_SEND_STALLED, peer));
                }
                post_word(ring.header, label, round);
            } else if self.next_piece.is_none() {
                let detail =
                    posted_word(ring.header, round).ok_or(fault(CAUSE_RECEIVE_STALLED, peer))?;
                if detail != label {
                    return Ok(Turn::Failed(Report {
                        detail,
                        more_detail: label,
                        ..fault(CAUSE_MESSAGE_SIZE, peer)
                    }));
                }
            }
            let (flow, number) =
                (Flow::new(shape.pieces, message.bytes, round), self.next_piece.get_or_insert(0));
            let (buffer, ring) = (End::Buffer(message.buffer), End::Ring(ring));
            let (from, to) = if sends { (buffer, ring) } else { (ring, buffer) };
            *number += u64::from(flow.move_piece(from, to, *number)?);
            if flow.piece(*number).is_some() {
                return Ok(Turn::Moved);
            }
            if !sends {
                super::word(message.remote).store(mark(round, 1), Release);
            }
            counts[1] = round;
            Ok(Turn::Ended)
        }
    }
}
