//! `--counts`, and the benchmark of dispatch and combine.

use super::*;

fn save_counts(folder: &Folder, shape: &str, counts: &[i64]) {
    let data: Vec<_> = counts.iter().flat_map(|it| it.to_le_bytes()).collect();
    folder.save_array("<i8", "False", shape, &data);
}

const COUNTS: [i64; 16] = [0, 1, 2, 3, 0, 0, 0, 0, 70_000, 0, 0, 5, 1, 1, 1, 1];

#[test]
fn run_and_bench_take_a_file_of_counts() {
    let folder = Folder::new();
    save_counts(&folder, "(4, 4)", &COUNTS);
    for (subject, algorithm) in
        [("alltoall_bruck", "alltoall_bruck"), ("alltoallv --host-counts", "alltoall_direct")]
    {
        let report = folder.json(&format!("run {subject} --counts in.npy --dtype bf16"));
        assert_eq!((&report["checked"], &report["wrong"]), (&70_015.into(), &0.into()), "{report}");
        assert_eq!((&report["bytes"], &report["algorithm"]), (&140_010.into(), &algorithm.into()));
        let row = &folder.json(&format!("bench {subject} --counts in.npy -n 1"))["rows"][0];
        assert_eq!((&row["total_bytes"], &row["wrong"]), (&280_060.into(), &0.into()), "{row}");
    }
    let scaled = folder.json("run alltoall --counts in.npy --bytes 4K")["bytes"].as_u64().unwrap();
    assert!((4080..=4096).contains(&scaled), "{scaled}");
}

#[test]
fn each_skew_fills_the_largest_buffer() {
    for (skew, total) in
        [("uniform", 4800), ("zipf", 2500), ("hot", 2400), ("sparse", 4800), ("pair", 1200)]
    {
        let line = format!("bench alltoall_pivot -g 4 -d u8 -n 1 -b 1200 -e 1200 --counts {skew}");
        let row = &Folder::new().json(&line)["rows"][0];
        let found = ["bytes", "total_bytes", "wrong"].map(|it| row[it].as_u64());
        assert_eq!(found, [Some(1200), Some(total), Some(0)], "{skew}");
    }
}

#[test]
fn counts_that_are_none_are_refused() {
    let folder = Folder::new();
    folder.assert_refused(
        "run alltoall --counts warm",
        "the skews are uniform, zipf, hot, sparse, pair",
    );
    folder.assert_refused("run alltoall --counts absent.npy", "cannot read `absent.npy`");
    folder.assert_refused("run allreduce_ring --counts hot", "`allreduce_ring` computes allreduce");
    folder.assert_refused("bench alltoall --counts hot -g 0", "1 to 4096 ranks, not 0");
    save_counts(&folder, "(4, 4)", &COUNTS);
    folder.assert_refused(
        "bench alltoall --counts in.npy -g 3",
        "counts for 4 ranks, and the call has 3",
    );
    save_counts(&folder, "(2, 8)", &COUNTS);
    folder.assert_refused("run alltoall --counts in.npy", "it is 2 by 8");
    save_counts(&folder, "(2, 2)", &[0, 1, -7, 3]);
    folder.assert_refused("run alltoall --counts in.npy", "row 1, column 0 is -7");
    folder.save_array("<f4", "False", "(1, 1)", &0.5f32.to_le_bytes());
    folder.assert_refused("run alltoall --counts in.npy", "is 0.5, and a count is a whole number");
}

fn predictions(folder: &Folder, line: &str) -> Vec<Value> {
    let run = folder.msccl(&format!("simulate {line} --json"), &[]);
    assert!(run.status.success(), "{line}: {}", String::from_utf8_lossy(&run.stderr));
    serde_json::from_slice::<Value>(&run.stdout).unwrap()["results"].as_array().unwrap().clone()
}

#[test]
fn simulate_follows_the_counts_along_the_routes() {
    let folder = Folder::new();
    let mut counts = [0; 256];
    counts[16 + 10] = 1 << 20;
    save_counts(&folder, "(16, 16)", &counts);
    let found = predictions(
        &folder,
        "alltoall_direct alltoall_three_step --topology dgx-h100:2 --counts in.npy --dtype bf16",
    );
    let moved = |it: &Value| (it["hops"].as_u64().unwrap(), it["moved_bytes"].as_u64().unwrap());
    // Rank 1 is its node's way out, so its share for rank 10 is relayed only by rank 8.
    assert_eq!(found.iter().map(moved).collect::<Vec<_>>(), [(1, 2 << 20), (3, 4 << 20)]);
    assert_eq!(found[0]["links"][0]["bytes"], f64::from(2 << 20));
}

#[test]
fn the_traffic_decides_which_schedule_is_faster() {
    let direct_wins = |skew: &str| {
        let line = format!(
            "alltoall_direct alltoall_three_step --topology dgx-h100:4 --bytes 256M --counts {skew}"
        );
        let times: Vec<_> =
            predictions(&Folder::new(), &line).iter().map(|it| it["time_us"].as_f64()).collect();
        times[0] < times[1]
    };
    // Relays spread what a hot rank receives over its node's network cards.
    assert_eq!(["uniform", "hot"].map(direct_wins), [true, false]);
}

#[test]
fn bench_times_and_checks_dispatch_and_combine() {
    let folder = Folder::new();
    for (subject, algorithm) in [
        ("dispatch --fp8", "alltoall_direct"),
        ("dispatch --by-expert 8", "alltoall_direct"),
        ("alltoall_bruck -d f32", "alltoall_bruck"),
    ] {
        let report = folder.json(&format!(
            "bench {subject} -g 4 -n 1 --tokens 0,5 --hidden 200 --top-k 4 --experts 4"
        ));
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(
            rows.iter().map(|it| it["rows"].as_f64().unwrap()).collect::<Vec<_>>(),
            [0.0, 20.0]
        );
        assert!(rows.iter().all(|it| it["wrong"] == 0 && it["algorithm"] == algorithm), "{report}");
        assert!(
            ["dispatch_us", "combine_us", "both_us"]
                .iter()
                .all(|&it| rows[1][it].as_f64() > Some(0.0))
        );
    }
    folder.assert_refused("bench dispatch -d i32", "combine adds f32, f16 or bf16");
    folder.assert_refused("bench dispatch -b 1K", "take --tokens");
    folder.assert_refused("bench allreduce --tokens 4", "computes allreduce");
}
