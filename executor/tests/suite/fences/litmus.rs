//! The model's verdicts on the smallest programs that show each of its rules.

use crate::emulated::shim::Operation::{self, *};
use crate::emulated::shim::{Event, Site};
use crate::ordering::model::{Grid, Model, scope_of};
use msccl_kernels::Routine;

/// A GPU, and a thread of its launch, which has two blocks of two warps.
type Who = (usize, u32);
const A: Who = (0, 0);
const A_LANE: Who = (0, 1);
const A_WARP: Who = (0, 32);
const A_BLOCK: Who = (0, 64);
const B: Who = (1, 0);
const B_WARP: Who = (1, 32);
const C: Who = (2, 0);

const DATA: u64 = 0x1000;
const FLAG: u64 = 0x2000;
const OTHER_FLAG: u64 = 0x3000;
const UNCACHED: u64 = 0x4000;

#[derive(Clone, Copy)]
enum Step {
    Do(Who, Operation, u64),
    /// The GPU's launch ends, and the next starts early.
    Relaunch(usize),
    HostWrites(usize),
    HostReads(usize),
}
use Step::*;

/// The report of the first fault. A step's line is its number, from one.
fn fault(steps: &[Step]) -> Option<String> {
    let grid = Grid { routine: Routine::Simple, blocks: 2, threads: 64, warp_lanes: 32 };
    let mut model = Model::default();
    model.history.add_uncached(UNCACHED..UNCACHED + 0x1000);
    let mut launches = [(); 3].map(|()| model.add_gpu()).map(|gpu| model.start(gpu, grid, true));
    let mut all = (1..).zip(steps.iter().copied().chain([0, 1, 2].map(Relaunch)));
    let outcome = all.try_for_each(|(line, step)| match step {
        Do((gpu, thread), operation, address) => {
            let (site, bytes) = (
                Site::new(c"litmus", line),
                if matches!(operation, LoadLine | StoreLine) { 16 } else { 8 },
            );
            let event = Event { operation, thread, address, bytes, changes_nothing: false, site };
            model.apply(&mut launches[gpu], &event, scope_of(operation))
        }
        Relaunch(gpu) => {
            model.end(&mut launches[gpu]).map(|()| launches[gpu] = model.start(gpu, grid, true))
        }
        HostWrites(gpu) => model.copy(gpu, DATA..DATA + 8, true),
        HostReads(gpu) => model.copy(gpu, DATA..DATA + 8, false),
    });
    outcome.err().map(|it| model.describe(&it))
}

/// The steps have no fault, but have one if any of those between the first and the last is left out.
#[track_caller]
fn assert_just_ordered(steps: &[Step]) {
    assert_eq!(fault(steps), None);
    for omitted in 1..steps.len() - 1 {
        let rest = [&steps[..omitted], &steps[omitted + 1..]].concat();
        assert!(fault(&rest).is_some(), "step {} is needless", omitted + 1);
    }
}

#[track_caller]
fn assert_unordered(steps: &[Step]) {
    assert!(fault(steps).is_some());
}

#[test]
fn a_report_names_both_accesses() {
    assert_eq!(
        fault(&[Do(A_BLOCK, StorePlain, DATA), Do(B_WARP, LoadPlain, DATA)]).unwrap(),
        "nothing orders two accesses to 0x1000:\n  \
         a store at litmus:1, by thread 0 of block 1 in launch 1 of GPU 0 (Simple)\n  \
         a load at litmus:2, by thread 32 of block 0 in launch 1 of GPU 1 (Simple)"
    );
}

#[test]
fn a_message_needs_a_release_and_an_acquire_that_reach_each_other() {
    let message = |store, reader, load| {
        [
            Do(A, StorePlain, DATA),
            Do(A, store, FLAG),
            Do(reader, load, FLAG),
            Do(reader, LoadPlain, DATA),
        ]
    };
    assert_just_ordered(&message(StoreRelease, B, LoadAcquire));
    assert_just_ordered(&message(StoreReleaseDevice, A_BLOCK, LoadAcquire));
    assert_unordered(&message(StoreReleaseDevice, B, LoadAcquire));
    assert_unordered(&message(StoreRelaxed, B, LoadAcquire));
    assert_unordered(&message(StoreRelease, B, LoadRelaxed));
    assert_unordered(&message(StoreLine, B, LoadLine));
}

#[test]
fn a_release_covers_nothing_after_it() {
    assert_unordered(&[
        Do(A, StoreRelease, FLAG),
        Do(A, StorePlain, DATA),
        Do(B, LoadAcquire, FLAG),
        Do(B, LoadPlain, DATA),
    ]);
}

#[test]
fn fences_order_the_relaxed_accesses_of_their_own_thread() {
    let message = |fencer| {
        [
            Do(A_WARP, StorePlain, DATA),
            Do(A, Barrier, 0),
            Do(fencer, FenceSystem, 0),
            Do(A, StoreRelaxed, FLAG),
            Do(B, LoadRelaxed, FLAG),
            Do(B, FenceSystem, 0),
            Do(B, LoadPlain, DATA),
        ]
    };
    assert_just_ordered(&message(A));
    assert_unordered(&message(A_WARP));
}

#[test]
fn order_is_cumulative_through_barriers_and_scopes() {
    assert_just_ordered(&[
        Do(A_BLOCK, StorePlain, DATA),
        Do(A_BLOCK, StoreReleaseDevice, OTHER_FLAG),
        Do(A_WARP, LoadAcquire, OTHER_FLAG),
        Do(A, Barrier, 0),
        Do(A, StoreRelease, FLAG),
        Do(B_WARP, LoadAcquire, FLAG),
        Do(B, Barrier, 0),
        Do(B, LoadPlain, DATA),
    ]);
}

#[test]
fn a_warp_orders_only_its_own_lanes_and_not_by_a_vote() {
    let steps =
        |meeting, reader| [Do(A, StorePlain, DATA), Do(A, meeting, 0), Do(reader, LoadPlain, DATA)];
    assert_just_ordered(&steps(WarpConverge, A_LANE));
    assert_unordered(&steps(WarpConverge, A_WARP));
    assert_unordered(&steps(WarpVote, A_LANE));
    assert_unordered(&steps(Barrier, A_BLOCK));
}

#[test]
fn a_later_store_to_a_flag_keeps_its_release_only_within_the_block() {
    let overtaken = |by| {
        [
            Do(A, StorePlain, DATA),
            Do(A, StoreRelease, FLAG),
            Do(A, Barrier, 0),
            Do(by, StoreRelaxed, FLAG),
            Do(B, LoadAcquire, FLAG),
            Do(B, LoadPlain, DATA),
        ]
    };
    assert_eq!(fault(&overtaken(A_WARP)), None);
    assert_unordered(&overtaken(A_BLOCK));
}

#[test]
fn a_relaxed_credit_frees_what_was_loaded_before_a_barrier_but_not_what_was_stored() {
    let credit = |access, overwrite| {
        [
            Do(A_WARP, access, DATA),
            Do(A, Barrier, 0),
            Do(A, StoreRelaxed, FLAG),
            Do(B, LoadRelaxed, FLAG),
            Do(B, overwrite, DATA),
        ]
    };
    assert_just_ordered(&credit(LoadPlain, StorePlain));
    assert_unordered(&credit(StorePlain, StorePlain));
}

#[test]
fn every_lane_that_has_loaded_must_be_waited_for() {
    assert_unordered(&[
        Do(A_LANE, LoadPlain, DATA),
        Do(A, LoadPlain, DATA),
        Do(A, StoreRelease, FLAG),
        Do(B, LoadAcquire, FLAG),
        Do(B, StorePlain, DATA),
    ]);
}

#[test]
fn a_line_needs_no_fence_but_must_not_be_overwritten_under_its_reader() {
    let (sent, read) = (Do(B, StoreLine, DATA), Do(A, LoadLine, DATA));
    let credit = [Do(A, Barrier, 0), Do(A, StoreRelaxed, FLAG), Do(B, LoadRelaxed, FLAG)];
    assert_eq!(fault(&[&[sent, read][..], &credit, &[sent]].concat()), None);
    assert_unordered(&[sent, read, credit[0], credit[1], sent]);
    assert_eq!(fault(&[sent, read, Do(A, PollFailed, 0), credit[0], sent]), None);
}

#[test]
fn a_wipe_must_land_before_the_line_that_is_awaited() {
    let wipe = [
        Do(A, StoreLine, DATA),
        Do(A, FenceSystem, 0),
        Do(A, StoreRelaxed, FLAG),
        Do(B, LoadRelaxed, FLAG),
    ];
    let (sent, read) = (Do(B, StoreLine, DATA), Do(A, LoadLine, DATA));
    assert_eq!(fault(&[&wipe[..], &[sent, read]].concat()), None);
    assert_unordered(&[wipe[0], wipe[2], wipe[3], sent, read]);
    assert_eq!(fault(&[wipe[0], sent]), None);
}

#[test]
fn a_launch_sees_the_one_before_once_it_has_awaited_it() {
    assert_just_ordered(&[
        Do(A_BLOCK, StorePlain, DATA),
        Relaunch(0),
        Do(A, AwaitEarlierLaunches, 0),
        Do(A, LoadPlain, DATA),
    ]);
}

#[test]
fn a_peer_sees_earlier_work_only_through_a_release() {
    assert_just_ordered(&[
        HostWrites(0),
        Relaunch(0),
        Do(A, AwaitEarlierLaunches, 0),
        Do(A, ReleaseEarlierLaunches, 0),
        Do(A, StoreRelaxed, FLAG),
        Do(B, LoadAcquire, FLAG),
        Do(B, LoadPlain, DATA),
    ]);
}

#[test]
fn the_end_of_a_launch_lands_its_stores_only_in_uncached_memory() {
    let reuse = |address| {
        [
            Do(A, StorePlain, address),
            Relaunch(0),
            Do(A, AwaitEarlierLaunches, 0),
            Do(A, StoreRelaxed, FLAG),
            Do(C, LoadRelaxed, FLAG),
            Do(C, StorePlain, address),
        ]
    };
    assert_just_ordered(&reuse(UNCACHED));
    assert_unordered(&reuse(DATA));
}

#[test]
fn the_host_follows_only_what_its_own_gpu_has_awaited() {
    assert_just_ordered(&[
        Do(A, StorePlain, DATA),
        Do(A, StoreRelease, FLAG),
        Do(B, LoadAcquire, FLAG),
        Relaunch(1),
        HostReads(1),
    ]);
    assert_just_ordered(&[
        Do(A, LoadPlain, DATA),
        Do(A, Barrier, 0),
        Do(A, StoreRelaxed, FLAG),
        Do(B, LoadRelaxed, FLAG),
        Relaunch(1),
        HostWrites(1),
    ]);
}
