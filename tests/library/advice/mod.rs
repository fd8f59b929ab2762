//! `msccl advise`, on records that are made up here. `tests/running` has those of real runs.

mod imports;
mod schedules;

use crate::{assert_refused, json, printed};
use msccl::{Advice, AdviceOptions, Job, Traffic};
use serde_json::{Value, json};
use std::path::Path;
use tempfile::TempDir;

/// An entry whose `samples` give each call's microseconds: in all, and until the peers were heard.
fn entry(
    kind: &str,
    bytes: u64,
    calls: u64,
    samples: impl IntoIterator<Item = (u64, u64)>,
) -> Value {
    let sample = |(call, (time, waited))| json!({"call": call, "time_ns": 1000 * time, "waited_ns": 1000 * waited});
    json!({
        "kind": kind, "root": 0, "min_bytes": bytes, "max_bytes": bytes, "named": false,
        "in_place": false, "choice": null, "calls": calls,
        "samples": (0..).zip(samples).map(sample).collect::<Value>(),
    })
}

fn record(id: &str, rank: usize, (ranks, nodes): (usize, usize), entries: Vec<Value>) -> Value {
    json!({
        "format": "msccl-record", "version": 1, "communicator": id, "name": null,
        "rank": rank, "ranks": ranks, "nodes": nodes, "entries": entries,
        "machine": {"device": "GPU", "cpu": false, "ranks_per_gpu": 1, "direct": true, "ll128": true, "topology": null},
    })
}

fn folder_of(files: impl IntoIterator<Item = impl ToString>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (index, text) in files.into_iter().enumerate() {
        std::fs::write(folder.path().join(format!("{index}.json")), text.to_string()).unwrap();
    }
    folder
}

/// One communicator, with each rank's entries.
fn job_of(shape: (usize, usize), entries: impl Fn(usize) -> Vec<Value>) -> TempDir {
    folder_of((0..shape.0).map(|rank| record("c0ffee00", rank, shape, entries(rank))))
}

/// Without any search.
fn ranked(path: impl AsRef<Path>) -> Advice {
    let mut options = AdviceOptions::default();
    options.top = 0;
    Job::open([path]).unwrap().advise(&options).unwrap()
}

/// Each entry's kind, bytes and calls.
fn calls_of(advice: &Advice) -> Vec<(&str, u64, u64)> {
    advice.entries.iter().map(|it| (it.kind.name(), it.bytes, it.calls)).collect()
}

#[test]
fn entries_are_ranked_by_the_time_of_all_ranks_together() {
    let pair = |id, rank| record(id, rank, (2, 1), vec![entry("allgather", 64, 100, [(10, 1)])]);
    let all = |rank| {
        let entries = vec![
            entry("allreduce", 4096, 10, [(20, 1)]),
            entry("allreduce", 1 << 20, 2, [(400, 1)]),
        ];
        record("all", rank, (4, 1), entries)
    };
    let folder =
        folder_of((0..4).map(all).chain([pair("a", 0), pair("a", 1), pair("b", 0), pair("b", 1)]));
    let advice = ranked(&folder);
    assert_eq!(
        calls_of(&advice),
        [("allgather", 64, 200), ("allreduce", 1 << 20, 2), ("allreduce", 4096, 10)]
    );
    assert_eq!(
        advice.entries.iter().map(|it| it.share.unwrap()).collect::<Vec<_>>(),
        [0.5, 0.4, 0.1]
    );
    assert_eq!((advice.communicators, advice.calls, advice.entries[0].communicators), (3, 212, 2));
}

#[test]
fn waiting_is_told_from_moving_and_only_a_rank_that_is_always_late_is_named() {
    // The first call has waited for a compiler. A rank that is no peer of the late one hears its own peers at once.
    let with_late = |late_in: fn(usize) -> usize| {
        let samples = |rank| {
            (0..10).map(move |call| match call {
                0 => (1_000_000, 1),
                _ if rank == late_in(call) => (100, 1),
                _ => (500, 1),
            })
        };
        ranked(job_of((4, 1), |rank| vec![entry("allreduce", 4096, 1000, samples(rank))]))
    };
    let (always, in_turn) =
        (with_late(|call| if call == 5 { 0 } else { 2 }), with_late(|call| call % 4));
    for advice in [&always, &in_turn] {
        assert_eq!(
            (advice.entries[0].measured_us, advice.entries[0].waiting_us),
            (Some(400.0), Some(300.0))
        );
        assert_eq!(advice.waiting_share, Some(0.75));
    }
    let [late] = &always.entries[0].late_ranks[..] else { panic!("{always:?}") };
    assert_eq!((late.rank, late.late_calls, late.sampled_calls, late.late_by_us), (2, 8, 9, 400.0));
    assert_eq!(in_turn.entries[0].late_ranks, []);

    let barely =
        job_of((4, 1), |rank| vec![entry("allreduce", 4096, 1000, [(500 + rank as u64, 1); 10])]);
    assert_eq!(ranked(barely).entries[0].late_ranks, []);
}

#[test]
fn a_root_that_ends_early_is_not_late_and_a_missing_rank_blames_nobody() {
    let rooted =
        job_of((2, 1), |rank| vec![entry("broadcast", 4096, 10, [([20, 500][rank], 10); 10])]);
    let entry_of = |folder| ranked(folder).entries.remove(0);
    let found = entry_of(rooted);
    assert_eq!(
        (found.measured_us, found.waiting_us, found.late_ranks.len()),
        (Some(260.0), Some(10.0), 0)
    );

    let partial = job_of((3, 1), |rank| {
        vec![entry("allreduce", 4096, 10, [[(500, 400), (300, 200), (100, 0)][rank]; 10])]
    });
    std::fs::remove_file(partial.path().join("2.json")).unwrap();
    assert!(ranked(&partial).notes[0].contains("lack some ranks"));
    let found = entry_of(partial);
    assert_eq!((found.waiting_us, found.late_ranks.len()), (Some(300.0), 0));
}

/// Uneven calls, of which one is sampled for each of `scales`.
fn uneven(scales: &[u64], sent_bytes: impl Iterator<Item = u64> + Clone) -> Value {
    let mut entry = entry("alltoallv", 4 << 20, 50, scales.iter().map(|_| (100, 1)));
    for (sample, scale) in entry["samples"].as_array_mut().unwrap().iter_mut().zip(scales) {
        sample["sent_bytes"] = sent_bytes.clone().map(|it| it * scale).collect();
    }
    entry
}

#[test]
fn a_jobs_node_may_be_an_nvlink_domain_of_several_hosts() {
    let folder = job_of((8, 1), |_| vec![entry("allreduce", 4096, 10, [(20, 1)])]);
    let advise = |machine: &str| {
        let mut options = AdviceOptions::default();
        (options.top, options.machine) = (0, Some(msccl::Machine::find(machine).unwrap()));
        Job::open([&folder]).unwrap().advise(&options)
    };
    assert_eq!(calls_of(&advise("nvl72").unwrap()), [("allreduce", 4096, 10)]);
    assert_refused(advise("nvl72:1"), "room for 4 ranks");
}

#[test]
fn counts_come_from_a_records_middle_sample() {
    let folder =
        job_of((2, 1), |rank| vec![uneven(&[900, 1, 30], [[0, 4000], [400, 8]][rank].into_iter())]);
    let line = format!(
        "simulate alltoall_direct -D ranks=2 --topology dgx1 --group 0,1 --counts {}",
        folder.path().display()
    );
    let result = &json(&[], &line)["results"][0];
    assert_eq!((&result["bytes"], &result["moved_bytes"]), (&json!(30 * 4008), &json!(30 * 4400)));

    let even = job_of((2, 1), |_| vec![entry("alltoall", 64, 1, [])]);
    assert_refused(Traffic::find(even.path().to_str().unwrap()), "no uneven call whose shares");
}

#[test]
fn a_faulty_record_is_refused_with_the_file_and_the_cause() {
    let whole = record("c0ffee00", 1, (2, 1), vec![entry("allreduce", 64, 2, [(1, 1); 2])]);
    for (place, value, cause) in [
        ("/version", json!(2), "version 2"),
        ("/rank", json!(2), "rank 2 is not one of 2"),
        ("/ranks", json!(1 << 20), "1 to 4096 ranks"),
        ("/nodes", json!(0), "do not divide"),
        ("/machine/ranks_per_gpu", json!(0), "cannot share a GPU"),
        ("/machine/topology", json!({"description": "", "gpus": [0]}), "places 1 ranks"),
        ("/entries/0/kind", json!("sum"), "`sum` is no kind of call"),
        ("/entries/0/root", json!(2), "entry 0: its root"),
        ("/entries/0/max_bytes", json!(u64::MAX), "past the limit"),
        ("/entries/0/calls", json!(1), "a sample of call 1"),
        ("/entries/0/samples/1/call", json!(0), "not in the order"),
        ("/entries/0/samples/1", json!({"call": 1, "sent_bytes": [1]}), "shares for 1 ranks"),
    ] {
        let mut faulty = whole.clone();
        *faulty.pointer_mut(place).unwrap() = value;
        let folder = folder_of([faulty]);
        assert_refused(Job::open([&folder]), cause);
        assert_refused(Job::open([&folder]), "0.json");
    }
    assert_refused(
        Job::open([folder_of([r#"{"format":"msccl-record","version":1,"ra"#])]),
        "EOF while parsing",
    );
    assert_refused(Job::open([folder_of([&whole, &whole])]), "rank 1 of communicator c0ffee00 too");
    assert_refused(
        Job::open([folder_of([whole.clone(), record("c0ffee00", 0, (4, 1), vec![])])]),
        "has 4 ranks here",
    );
    assert_refused(Job::open([folder_of([record("c0ffee00", 0, (2, 1), vec![])])]), "made no call");
    assert_refused(Job::open([folder_of(["notes"])]), "holds nothing that is a record");
    assert_refused(Job::open(["/no/such/record"]), "cannot read `/no/such/record`");

    let mut misplaced = whole;
    misplaced["machine"]["topology"] = json!({"description": msccl::Machine::find("dgx1").unwrap().to_toml().unwrap(), "gpus": [0, 8]});
    assert_refused(
        Job::open([folder_of([misplaced])]).unwrap().advise(&Default::default()),
        "GPU 8",
    );
}

#[test]
fn the_command_prints_the_ranking_and_the_late_rank() {
    let samples = |rank| [if rank == 1 { (100, 1) } else { (500, 400) }; 6];
    let folder = job_of((2, 1), |rank| {
        vec![entry("allreduce", 1 << 20, 1000, samples(rank)), entry("sendrecv", 64, 1, [(9, 0)])]
    });
    let text = printed(&[], &format!("advise {} --top 1", folder.path().display()));
    let row: Vec<_> = text.lines().nth(3).unwrap().split_whitespace().collect();
    assert_eq!(row[..7], ["100%", "allreduce", "1M", "1x2", "1000", "300.0", "67%"], "{text}");
    assert!(text.contains("and 1 more, with 0% of the time"), "{text}");
    assert!(
        text.contains(
            "Rank 1 of communicator c0ffee00 is late for allreduce of 1M, by 400 us, in 5 of 5"
        ),
        "{text}"
    );
}
