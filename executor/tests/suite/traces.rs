//! Traces hold every step of a call once, at times that the program allows.

use super::*;
use msccl_compiler::StepRef;
use msccl_executor::{Trace, TraceEvent};
use std::collections::BTreeMap;

fn traced(rigs: &[Rig], trial: &Trial) -> Vec<Trace> {
    let run = |rig: &Rig| {
        let findings = rig.run_checked_by(trial, 1, || rig.enqueue(trial, 2))?;
        assert_eq!(findings.first, None);
        rig.comm.take_trace()
    };
    on_each(rigs, run).unwrap()
}

/// Gives the number of slices and tiles that ran.
fn assert_whole(traces: &[Trace], one_clock: bool) -> usize {
    let program = traces[0].variant.program();
    let mut rounds: BTreeMap<_, BTreeMap<StepRef, TraceEvent>> = BTreeMap::new();
    for &event in traces.iter().flat_map(|trace| &trace.events) {
        assert!(0 < event.began && event.began <= event.started && event.started <= event.ended);
        let earlier = rounds.entry((event.slice, event.tile)).or_default().insert(event.at, event);
        assert!(earlier.is_none(), "{event:?} is there twice");
    }
    for events in rounds.values() {
        assert!(events.keys().copied().eq(program.steps().map(|(at, _)| at)), "{events:?}");
        for (at, step) in program.steps() {
            if let Some(step) = at.step.checked_sub(1) {
                assert!(events[&StepRef { step, ..at }].ended <= events[&at].began, "{at}");
            }
            // A step's end is read after it has signalled, so only its start surely comes first.
            for wait in step.waits.iter().filter(|wait| one_clock || wait.rank == at.rank) {
                assert!(events[wait].started <= events[&at].started, "{at} after {wait}");
            }
        }
    }
    rounds.len()
}

on_targets!(a_trace_has_each_step_once_and_in_order: cpu, lanes32, gpu);
fn a_trace_has_each_step_once_and_in_order(target: Target) {
    let (algorithm, count) =
        (builtin("allreduce_allpairs", 3), if target.is_emulated() { 1 << 16 } else { 1 << 22 });
    let one_clock = target.devices(3).iter().all(|device| device.ordinal() == 0);
    let mut most_rounds = 0;
    for way in target.ways() {
        let options = changed(target.options(Some(way)), |it| it.trace = true);
        let rigs = target.rigs_with(3, 4 * count, &options);
        // The small call shows that nothing stays of the large one.
        let [large, small] = [count, 3].map(|count| traced(&rigs, &Trial::of(&algorithm, count)));
        assert!(large.iter().all(|trace| trace.variant.form() == way.0 && !trace.truncated));
        most_rounds = assert_whole(&large, one_clock).max(most_rounds);
        assert_eq!(assert_whole(&small, one_clock), 1, "{way:?}");
        assert!(rigs[0].comm.take_trace().is_err(), "a trace is taken once");
    }
    assert!(most_rounds > 1);
}
