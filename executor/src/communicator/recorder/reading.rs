//! Reads tallies while calls go on, and so takes only the samples that are whole.

use crate::{Address, Device, Result, cpu};
use msccl_devices::DeviceInternals;
use msccl_kernels::records::*;
use msccl_record::{CallKind, Entry, Sample};
use std::sync::atomic::Ordering;

/// # Safety
/// So many words at `address` are the device's, and live.
pub(super) unsafe fn copy(device: &Device, address: Address, words: usize) -> Result<Vec<u64>> {
    let mut copy = vec![0; words];
    // SAFETY: as the caller promises.
    unsafe {
        if device.driver().gpu().is_some() {
            device.driver().read(address, bytemuck::cast_slice_mut(&mut copy))?;
        } else {
            let places = copy.iter_mut().zip((address..).step_by(8));
            places.for_each(|(it, at)| *it = cpu::word(at).load(Ordering::Acquire));
        }
    }
    Ok(copy)
}

/// Gives the entry the count and the samples in the words of its tally.
pub(super) fn fill(entry: &mut Entry, tally: &[u64], ranks: usize) {
    let (kind, calls) = (entry.class.kind, (tally[0] >> PARTIAL_COUNT_BITS) as u32);
    let from = |offset: u32| &tally[offset as usize / 8..];
    let sample = |slot: u32| {
        let timing: Timing = bytemuck::cast_slice(&from(timing_offset(slot))[..4])[0];
        let call =
            timing.started_calls.checked_sub(1).map(|it| it as u32).filter(|&it| it < calls)?;
        let is_own = |word: u64| with_call_tag(word >> CALL_TAG_BITS, call) == word;
        // The clock has lost its high bits to the tag, and may have wrapped. A block may also end before the
        // one that starts the call has begun.
        let since_start = |word: u64| {
            let difference = word.wrapping_sub(timing.began) as i64 >> CALL_TAG_BITS;
            is_own(word).then_some(difference.max(0) as u64)
        };
        let (heard, ended) = (since_start(timing.heard), since_start(timing.ended));
        let has_shares = kind.is_uneven() && slot < CALLS_WITH_SHARES;
        let shares = has_shares.then(|| &from(shares_offset(slot, ranks as u32))[..ranks]);
        let shares = shares.filter(|it| it.iter().all(|&it| is_own(it)));
        is_own(timing.began).then(|| Sample {
            call: call.into(),
            time_ns: ended.and(ended.max(heard)),
            // The CPU notes no time if it finds all peers there at once.
            waited_ns: heard.or((kind != CallKind::SendRecv).then_some(0)),
            sent_bytes: shares.into_iter().flatten().map(|it| it >> CALL_TAG_BITS).collect(),
        })
    };
    // The tally is read long before its count can wrap twice.
    entry.calls += u64::from(calls.wrapping_sub(entry.calls as u32));
    entry.samples = (0..TIMED_CALLS).filter_map(sample).collect();
    entry.samples.sort_by_key(|it| it.call);
}

#[test]
fn a_count_goes_on_past_its_wrap_and_a_half_overwritten_slot_gives_no_time() {
    let class = msccl_record::Class::exact(CallKind::SendRecv, 0, 8);
    let calls = u64::from(u32::MAX);
    let mut entry = Entry { class, in_place: false, choice: None, calls, samples: Vec::new() };
    let mut tally = vec![0; timing_offset(TIMED_CALLS) as usize / 8];
    tally[0] = 3 << PARTIAL_COUNT_BITS | 5;
    // The clock wraps within call 0, and call 3 has not ended.
    let began = (1 << (64 - CALL_TAG_BITS)) - 100;
    for (call, began_by, ended_by) in [(0, 0, 0), (1, 1, 40), (2, 41, 2), (3, 3, 3)] {
        let [began, ended] = [with_call_tag(began, began_by), with_call_tag(began + 700, ended_by)];
        let words = [u64::from(call) + 1, began, 0, ended];
        tally[timing_offset(call) as usize / 8..][..4].copy_from_slice(&words);
    }
    fill(&mut entry, &tally, 2);
    assert_eq!(entry.calls, (1 << 32) + 3);
    let times: Vec<_> = entry.samples.iter().map(|it| (it.call, it.time_ns)).collect();
    assert_eq!(times, [(0, Some(700)), (1, None)]);
}
