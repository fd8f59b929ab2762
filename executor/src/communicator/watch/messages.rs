//! Puts a device's report of a fault into words.

use super::waits::{CallId, name_ranks};
use super::{Faults, Signature};
use crate::{Error, ErrorKind};
use msccl_base::lock;
use msccl_kernels::records::*;
use msccl_wiring::Executable;
use std::mem::offset_of;
use std::time::Duration;

impl Faults {
    /// Lets messages name a program.
    pub fn learn(&self, fingerprint: u64, it: &Executable) {
        let name = || format!("{}, {}, {}", it.name, it.form, it.footprint.protocol);
        self.learn_name(fingerprint, name);
    }

    pub fn learn_name(&self, fingerprint: u64, name: impl FnOnce() -> String) {
        lock(&self.schedules).entry(Signature::shorten(fingerprint)).or_insert_with(name);
    }

    fn schedule(&self, signature: Signature) -> String {
        let fingerprint = signature.fingerprint();
        let known = lock(&self.schedules).get(&fingerprint).cloned();
        format!(
            "{} #{:06x}",
            known.as_deref().unwrap_or("unknown to this rank"),
            fingerprint & 0xff_ffff
        )
    }

    pub fn remember_refusal(&self, reason: String) {
        *lock(&self.refusal) = reason;
    }

    pub(super) fn name_call(&self, (signature, number): CallId) -> String {
        let communicator = self.log.communicator.as_deref().unwrap_or_default();
        format!(
            "{} on communicator {communicator}",
            signature.describe(number, &self.schedule(signature))
        )
    }

    pub(super) fn name_ranks(&self, ranks: impl Iterator<Item = usize>) -> String {
        name_ranks(ranks, |rank| &self.peers[rank].host)
    }

    pub(super) fn describe(&self, cause: u32) -> Error {
        let rank = self.rank;
        let [block, step, peer, detail, more_detail] = [
            offset_of!(Report, block),
            offset_of!(Report, step),
            offset_of!(Report, peer),
            offset_of!(Report, detail),
            offset_of!(Report, more_detail),
        ]
        .map(|offset| self.read(offset));
        let waited =
            format!("waited {:?} (MSCCL_TIMEOUT)", Duration::from_millis(self.watch.timeout_ms));
        let timeout = match cause {
            CAUSE_ABSENT => {
                format!("{waited} before step 0 for rank {peer}, which has not made this call")
            }
            CAUSE_STALLED => format!("block {block} step {step} {waited} for rank {peer}"),
            CAUSE_SEND_STALLED => format!("{waited} for rank {peer} to receive"),
            CAUSE_RECEIVE_STALLED => format!("{waited} for rank {peer} to send"),
            CAUSE_MESSAGE_SIZE => {
                let [(theirs, sent), (ours, expected)] = [detail, more_detail].map(|label| {
                    ((label >> MESSAGE_SIZE_BITS) as u16, label % (1 << MESSAGE_SIZE_BITS))
                });
                return Error::usage(match (theirs.wrapping_sub(ours) as i16).signum() {
                    0 => format!(
                        "rank {peer} sent {sent} bytes, and rank {rank} receives {expected}"
                    ),
                    1 => format!(
                        "rank {peer} refused the send that rank {rank} receives {expected} bytes from, and has gone on to its next"
                    ),
                    _ => format!(
                        "rank {rank} refused a receive that rank {peer} has sent {sent} bytes for, and has gone on to its next; it refused that because {}",
                        lock(&self.refusal)
                    ),
                });
            }
            CAUSE_REFUSED => {
                let call = self.name_call(self.noted_call());
                return Error::usage(match (detail as i8).wrapping_sub(more_detail as i8) > 0 {
                    true => format!(
                        "rank {peer} refused {call}, which rank {rank} makes, and has gone on to its next"
                    ),
                    false => format!(
                        "rank {rank} refused a call that rank {peer} makes, and has gone on to {call}; it refused that because {}",
                        lock(&self.refusal)
                    ),
                });
            }
            CAUSE_CAPACITY..=CAUSE_GROUPED_ROWS => {
                let (call, [one, other]) = (self.noted_call(), [detail as i64, more_detail as i64]);
                let problem = match cause {
                    CAUSE_CAPACITY => format!(
                        "rank {peer} sends {one} rows to rank {step}, which gets {other} from the ranks before that, and so passes its capacity{}",
                        call.0.capacity().map(|it| format!(" of {it}")).unwrap_or_default()
                    ),
                    CAUSE_SHARE => format!(
                        "rank {rank} sends {one} rows from row {other} on to rank {peer}, and those are not in its input"
                    ),
                    CAUSE_EXPERT => {
                        format!("token {one} of rank {rank} names {other}, which is no expert")
                    }
                    CAUSE_SLOT => format!(
                        "token {one} of rank {rank} names expert {other}, whose entry in the table is no slot"
                    ),
                    CAUSE_GROUPED_ROWS => format!(
                        "the experts of rank {rank} get at least {one} rows with their padding, and it has room for {other}"
                    ),
                    CAUSE_OTHER_DISPATCH => format!(
                        "the handle of rank {peer} is from {} dispatch than that of rank {rank}",
                        if one < other { "an earlier" } else { "a later" }
                    ),
                    _ => format!(
                        "the handle of rank {rank} is not that of a dispatch of its {other} tokens by this dispatcher"
                    ),
                };
                return Error::usage(format!("{problem}, in {}", self.name_call(call)));
            }
            CAUSE_MISMATCH => {
                let (call, theirs) =
                    (self.noted_call(), Signature { call: detail, program: more_detail });
                let [own, other] = call.0.differences(theirs, |it| self.schedule(it));
                return Error::usage(format!(
                    "at step 0, rank {rank} found rank {peer} in a different call, with {other}; rank {rank} has {own}, in {}",
                    self.name_call(call)
                ));
            }
            _ => return Error::new(ErrorKind::Aborted, format!("rank {rank} was aborted")),
        };
        let waits = &mut *lock(&self.waits);
        self.take_notes(waits);
        let mut awaited: std::collections::BTreeSet<_> = waits.by_peer.keys().copied().collect();
        awaited.insert(peer as usize);
        let (call, awaited) =
            (self.name_call(self.noted_call()), self.name_ranks(awaited.into_iter()));
        Error::remote(format!("rank {rank} {timeout}; in {call}, it was waiting for {awaited}"))
    }
}
