//! MSCCL_RECORD's files outlast their process, however it ends.

use crate::*;
use msccl_record::Record;

/// The calls that the rank's file has so far.
fn recorded_calls(rank: usize) -> u64 {
    let mut files = std::fs::read_dir("record").unwrap().map(|it| it.unwrap().path());
    let file = files.find(|it| it.to_str().unwrap().ends_with(&format!("-{rank}.json"))).unwrap();
    let record = Record::parse(&std::fs::read_to_string(file).unwrap()).unwrap();
    record.entries.iter().map(|it| it.calls).sum()
}

fn await_that(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it has not happened that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_rank_that_is_killed_or_never_destroys_leaves_its_calls() {
    on_ranks(3, |me| {
        let comm = me.join("id", &options(&[("MSCCL_RECORD", "record")])).unwrap();
        (1..=4).for_each(|count| small_sum(&comm, count).unwrap());
        match me.rank {
            0 => await_that("the others' files are whole", || {
                (1..3).all(|it| recorded_calls(it) == 4)
            }),
            1 => std::process::exit(PASSED),
            _ => {
                await_that("the thread has written", || recorded_calls(2) == 4);
                me.die()
            }
        }
    });
}

#[test]
fn a_bad_folder_fails_start_up_and_one_that_goes_bad_gets_a_warning() {
    let printed = on_ranks(2, |me| {
        std::fs::write("file", "").unwrap();
        let folder = ["fine", "file/record"][me.rank];
        let outcome = me.join("bad", &options(&[("MSCCL_RECORD", folder)]));
        assert_says(outcome, &["MSCCL_RECORD: cannot write in `file/record`: Not a directory"]);

        // The ranks need not all record.
        let comm = me.join("id", &options(&[("MSCCL_RECORD", ["record", ""][me.rank])])).unwrap();
        if me.rank == 0 {
            std::fs::remove_dir_all("record").unwrap();
        }
        small_sum(&comm, 5).unwrap();
    });
    assert_eq!(printed.matches("the record lacks the latest calls").count(), 1, "{printed}");
}
