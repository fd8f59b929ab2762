//! Carries LL messages across the network, so that neither kernel needs a fence or a separate flag.
//!
//! The sender's proxy polls a message's flags in the outbox, and packs the data without them into the
//! Simple slot of the same number, which nothing else uses. That travels as any slot in host memory does.
//! The receiver's proxy then puts the flags back. So flags take none of the network's bandwidth, and the
//! transport need not deliver a word's data and its flag together.

use super::Mailbox;
use super::links::Links;
use super::messages::{Item, Lines, Place, Region};
use super::tiles::{Cursor, Tiles};
use crate::Address;
use crate::cpu::{half, word};
use crate::ring::{post_word, posted_word};
use msccl_compiler::Protocol;
use msccl_kernels::records::{LINE_BYTES, LL_LINE_PAYLOAD};
use msccl_wiring::Tile;
use std::sync::atomic::Ordering::Relaxed;

const LINE: u64 = LINE_BYTES as u64;
const PAYLOAD: u64 = LL_LINE_PAYLOAD as u64;

/// Takes the data of a line in the outbox, if that is of this round, and clears the line. Kernels wipe old flags out
/// of arenas and inboxes but not of outboxes, where one could be taken for that of a much later round.
///
/// # Safety
/// The line is in the outbox, and the kernel writes it again only once the peer has had this data.
pub(super) unsafe fn take_line(line: Address, round: u64) -> Option<u64> {
    // SAFETY: as the caller promises.
    unsafe {
        let data = posted_word(line, round)?;
        [line, line + LINE / 2].into_iter().for_each(|it| word(it).store(0, Relaxed));
        Some(data)
    }
}

impl Tiles {
    /// Packs the lines of the cursor's batch that have come, and sends the batch once it has them all.
    pub(super) fn forward_lines(
        &self,
        cursor: &mut Cursor,
        mailbox: &Mailbox,
        links: &mut Links,
    ) -> bool {
        let (launch, route) = (&self.launch, &self.executable.line_routes[cursor.route]);
        let (chunks, peer) = (&route.batches[cursor.batch].chunks, route.peer.index());
        let tile = Tile::cut(launch, &launch.first, cursor.slice, cursor.tile);
        let (count, round) = (tile.ll_lines(), (self.epoch >> 8) + u64::from(cursor.tile));
        let offset = |protocol, slot| {
            half(launch, self.epoch) + mailbox.layout.slots(protocol).start + tile.slot_offset(slot)
        };
        for chunk in &chunks[(cursor.packed_lines / count) as usize..] {
            let [lines, packed] = [Protocol::Ll, Protocol::Simple]
                .map(|it| mailbox.outbox + offset(it, chunk.outbox_slot));
            for line in cursor.packed_lines % count..count {
                // SAFETY: the launch's check has found both slots within the outbox, and credits guard them.
                unsafe {
                    let Some(data) = take_line(lines + line * LINE, round) else { return false };
                    word(packed + line * PAYLOAD).store(data, Relaxed);
                }
                cursor.packed_lines += 1;
            }
        }
        for chunk in chunks {
            let start = mailbox.outbox + offset(Protocol::Simple, chunk.outbox_slot);
            let [to, packed] =
                [Protocol::Ll, Protocol::Simple].map(|it| offset(it, chunk.inbox_slot));
            // SAFETY: as above.
            unsafe {
                links.send(
                    peer,
                    start..start + count * PAYLOAD,
                    Place { region: Region::Inbox, offset: packed },
                )
            };
            links.tell(peer, Item::Lines(Lines { packed, to, count, round }));
        }
        cursor.packed_lines = 0;
        cursor.end_batch(route.batches.len());
        true
    }
}

impl Lines {
    /// `None` if they do not lie in the inbox.
    pub fn unpack(self, mailbox: &Mailbox, sender: usize) -> Option<()> {
        let Lines { packed, to, count, round } = self;
        let find = |offset, each: u64| {
            let place = Place { region: Region::Inbox, offset };
            mailbox
                .landing(sender, place, count.checked_mul(each)?)
                .filter(|it| it.is_multiple_of(each))
        };
        let (packed, lines) = (find(packed, PAYLOAD)?, find(to, LINE)?);
        for line in 0..count {
            // SAFETY: both are aligned and in the inbox, and are the sender's to write.
            unsafe {
                post_word(lines + line * LINE, word(packed + line * PAYLOAD).load(Relaxed), round)
            };
        }
        Some(())
    }
}
