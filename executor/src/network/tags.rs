//! Tells the messages of a communicator's ranks from any others that reach UCX's ports.
//!
//! Each header has a tag: an HMAC of the header, its receiver and the length of its body, under a key
//! that only the ranks have. A message is admitted once, so that whoever has seen it cannot send it
//! again with another body. The body itself is not covered, since that would cost a pass over all data.

use msccl_transport::Signer;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

pub(super) type Tag = [u8; 16];

/// `header` is all of it but the tag.
pub(super) fn tag(signer: &Signer, receiver: usize, header: [&[u8]; 2], body_bytes: u64) -> Tag {
    let signature = signer.sign(&[&context(receiver, body_bytes), header[0], header[1]]);
    std::array::from_fn(|at| signature[at])
}

fn context(receiver: usize, body_bytes: u64) -> [u8; 16] {
    bytemuck::cast([receiver as u64, body_bytes].map(u64::to_le))
}

/// The sequence numbers that have come from one sender: all below `next`, and the `early` ones.
#[derive(Default)]
struct Seen {
    next: u64,
    early: BTreeSet<u64>,
}

/// One rank's check of what arrives.
pub(super) struct Verifier {
    signer: Signer,
    receiver: usize,
    by_sender: FxHashMap<u32, Seen>,
}

impl Verifier {
    pub fn new(signer: Signer, receiver: usize) -> Verifier {
        Verifier { signer, receiver, by_sender: FxHashMap::default() }
    }

    /// `sender` and `sequence` are read from `header`, so the tag covers them.
    pub fn admits(
        &mut self,
        (sender, sequence): (u32, u64),
        (tag, header): (&Tag, &[u8]),
        body_bytes: u64,
    ) -> bool {
        if !self.signer.verifies(&[&context(self.receiver, body_bytes), header], tag) {
            return false;
        }
        let seen = self.by_sender.entry(sender).or_default();
        if sequence != seen.next {
            return sequence > seen.next && seen.early.insert(sequence);
        }
        seen.next += 1;
        while seen.early.remove(&seen.next) {
            seen.next += 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_holds_for_one_key_receiver_header_and_length() {
        let (ours, theirs) = (Signer::new(&[1; 32]), Signer::new(&[2; 32]));
        let mut verifier = Verifier::new(ours.clone(), 3);
        for (tag, is_right) in [
            (tag(&theirs, 3, [b"note", b"rest"], 8), false),
            (tag(&ours, 4, [b"note", b"rest"], 8), false),
            (tag(&ours, 3, [b"note", b"more"], 8), false),
            (tag(&ours, 3, [b"note", b"rest"], 9), false),
            (tag(&ours, 3, [b"note", b"rest"], 8), true),
        ] {
            assert_eq!(verifier.admits((0, 0), (&tag, b"noterest"), 8), is_right);
        }
    }

    #[test]
    fn messages_are_admitted_in_any_order_and_only_once() {
        let signer = Signer::new(&[1; 32]);
        let mut verifier = Verifier::new(signer.clone(), 0);
        let admitted = [1u8, 1, 0, 0, 1, 3, 2, 3, 4].map(|sequence| {
            let tag = tag(&signer, 0, [&[sequence], &[]], 0);
            verifier.admits((5, sequence.into()), (&tag, &[sequence]), 0)
        });
        assert_eq!(admitted, [true, false, true, false, false, true, true, false, true]);
    }
}
