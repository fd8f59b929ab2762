//! Predictions, comparisons and syntheses.

use crate::{assert_refused, builtin};
use msccl::CollectiveKind::{AllGather, AllReduce, Broadcast};
use msccl::{Call, Comparison, Goal, Machine, Processors, Source};

fn advice(name: &str, machine: &str, bytes: u64) -> String {
    let machine = Machine::find(machine).unwrap();
    let schedule = Source::open(name).unwrap().load_on(&machine).unwrap();
    let prediction = machine.select(&Call::of(&schedule)).unwrap().simulate(bytes).unwrap();
    assert_eq!(prediction.to_string().contains("what to try"), !prediction.advice.is_empty());
    prediction.advice.join("\n")
}

#[test]
fn a_large_gap_comes_with_its_cause_and_what_to_try() {
    for (name, machine, bytes, cause) in [
        ("allreduce_oneshot", "dgx-h100", 256 << 20, "alone is busy for"),
        ("allreduce_ring", "dgx-h100", 1 << 10, "take fewer hops, even if"),
        ("allgather_ring", "mi300x", 256 << 20, "alone is busy for"),
    ] {
        let advice = advice(name, machine, bytes);
        assert!(advice.lines().next().unwrap_or_default().contains(cause), "{name}: {advice}");
        assert!(advice.contains("`msccl synth "), "{name}: {advice}");
    }
    assert_eq!(advice("alltoall_direct", "dgx-h100", 256 << 20), "");
}

#[test]
fn the_process_s_variables_count_only_when_asked_for() {
    let call = Call::collective(AllReduce, None);
    let chosen = |machine: Machine| machine.select(&call).unwrap().choice(1024).unwrap().algorithm;
    let machine = Machine::find("dgx-h100").unwrap();
    assert_ne!(chosen(machine.clone()), "allreduce_ring");
    let only_ring = |name: &str| (name == "MSCCL_ALGO").then(|| "allreduce_ring".to_owned());
    assert_eq!(chosen(machine.with_variables(only_ring).unwrap()), "allreduce_ring");
}

#[test]
fn a_synthesised_file_loads_and_takes_the_predicted_time() {
    let machine = Machine::find("dgx1").unwrap();
    let synthesis = machine.synthesise(&Goal::new(AllGather, [1024])).unwrap();
    let (file, result) = (&synthesis.files[0], &synthesis.results[0]);
    assert_eq!((&*file.name, &file.name), ("allgather_synth_1K.msccl", &result.file));
    let schedule = Source::from_text(&file.name, &file.text).load().unwrap();
    let prediction = machine.select(&Call::of(&schedule)).unwrap().simulate(1024).unwrap();
    assert!((prediction.time_us / result.time_us - 1.0).abs() < 0.05, "{prediction}\n{synthesis}");
}

#[test]
fn a_synthesised_file_by_itself_has_no_size_in_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mine.msccl").display().to_string();
    crate::printed(&[], &format!("synth allgather --topology dgx1 --bytes 1K -o {file}"));
    assert_eq!(Source::open(&file).unwrap().load().unwrap().summary().name, "allgather_synth");
}

#[test]
fn requests_that_make_no_sense_are_errors() {
    let machine = Machine::find("dgx1").unwrap();
    assert_refused(machine.select(&Call::collective(AllReduce, Some(0))), "1 to 4096 ranks, not 0");
    assert_refused(machine.select(&Call::collective(AllReduce, Some(9))), "try `dgx1:2`");
    assert_refused(machine.select(&Call::rooted(Broadcast, None, 8)), "8 is not one of 8 ranks");
    let no_nodes = Machine::assumed(Processors::Gpus, 0);
    assert_refused(no_nodes.select(&Call::collective(AllReduce, Some(4))), "do not divide");
    assert_refused(machine.synthesise(&Goal::new(AllGather, [])), "one size or more");

    let rivals =
        [2, 3].map(|ranks| machine.select(&Call::of(&builtin("allreduce_ring", ranks))).unwrap());
    assert_refused(Comparison::of(&rivals, &[1024]), "only schedules for one call");
    assert_refused(Comparison::of(&rivals[..0], &[1024]), "nothing to compare");
    assert_refused(Comparison::of(&rivals[..1], &[2, 1]), "ascending");
}
