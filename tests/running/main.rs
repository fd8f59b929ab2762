//! `msccl run`, `bench` and `tune`, on the CPU back end.

mod uneven;

use serde_json::Value;
use std::process::{Command, Output};

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Folder(tempfile::tempdir().unwrap())
    }

    /// Runs a command line whose words hold no spaces.
    fn msccl(&self, line: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
        command.args(line.split(' ')).current_dir(&self.0).env_clear();
        command.envs(variables.iter().copied()).output().unwrap()
    }

    fn json(&self, line: &str) -> Value {
        let run = self.msccl(&format!("{line} --backend cpu --json"), &[]);
        assert!(run.status.success(), "{line}: {}", String::from_utf8_lossy(&run.stderr));
        serde_json::from_slice(&run.stdout).unwrap()
    }

    fn assert_refused(&self, line: &str, cause: &str) {
        let run = self.msccl(&format!("{line} --backend cpu"), &[]);
        let message = String::from_utf8_lossy(&run.stderr);
        assert!(run.status.code() == Some(2) && message.contains(cause), "{line}: {message}");
    }

    fn save_array(&self, code: &str, by_column: &str, shape: &str, data: &[u8]) {
        let header =
            format!("{{'descr': '{code}', 'fortran_order': {by_column}, 'shape': {shape}, }}");
        let file =
            [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat();
        std::fs::write(self.0.path().join("in.npy"), file).unwrap();
    }

    fn load_array<T: npyz::Deserialize>(&self) -> (Vec<u64>, Vec<T>) {
        let bytes = std::fs::read(self.0.path().join("out.npy")).unwrap();
        let array = npyz::NpyFile::new(&bytes[..]).unwrap();
        (array.shape().to_vec(), array.into_vec().unwrap())
    }
}

const ON_ARRAYS: &str = "-D ranks=2 --input in.npy --output out.npy";

#[test]
fn run_checks_every_element_in_every_protocol() {
    for protocol in ["LL", "LL128", "Simple"] {
        let options =
            format!("--bytes 2002 --dtype bf16 --op avg --in-place --protocol {protocol}");
        let report = Folder::new().json(&format!("run allreduce_tree -D ranks=3 {options}"));
        assert_eq!((&report["checked"], &report["wrong"]), (&3003.into(), &0.into()), "{report}");
    }
}

#[test]
fn a_stored_plan_of_any_form_runs() {
    let folder = Folder::new();
    for form in ["written", "staged", "direct"] {
        let line = format!("compile allreduce_allpairs -D ranks=3 --form {form} -o {form}.json");
        assert!(folder.msccl(&line, &[]).status.success(), "{line}");
        for options in ["", " --no-optimize", " --in-place"] {
            let report = folder.json(&format!("run {form}.json --bytes 400004{options}"));
            assert_eq!(
                (&report["checked"], &report["wrong"]),
                (&300_003.into(), &0.into()),
                "{report}"
            );
        }
    }
}

#[test]
fn instances_change_no_bits() {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(1));
    let stored = folder.msccl("compile allreduce_ring -D ranks=4 --instances 3 -o three.json", &[]);
    assert!(stored.status.success());
    // The written form can split the second count's chunks in three, and not the first's.
    for count in [1 << 14, 3 << 14] {
        let data: Vec<_> = (0..4 * count).flat_map(|_| random.f32().to_le_bytes()).collect();
        folder.save_array("<f4", "False", &format!("(4, {count})"), &data);
        let bits = |schedule: &str| {
            folder.json(&format!("run {schedule} --input in.npy --output out.npy"));
            folder.load_array::<f32>().1
        };
        let expected = bits("allreduce_ring -D ranks=4");
        assert!(bits("allreduce_tree -D ranks=4") != expected, "the data hides the order of a sum");
        for form in ["written", "staged", "direct"] {
            for schedule in ["allreduce_ring -D ranks=4 --instances 3", "three.json"] {
                assert!(
                    bits(&format!("{schedule} --form {form}")) == expected,
                    "{schedule} {form} {count}"
                );
            }
        }
    }
}

#[test]
fn arrays_give_the_same_result_however_they_are_stored() {
    let by_row = [1i32, 2, 3, 4, 10, 20, 30, 40];
    let by_column = [1i32, 10, 2, 20, 3, 30, 4, 40];
    for (code, order, data) in [
        ("<i4", "False", by_row.map(i32::to_le_bytes)),
        (">i4", "False", by_row.map(i32::to_be_bytes)),
        ("<i4", "True", by_column.map(i32::to_le_bytes)),
    ] {
        let folder = Folder::new();
        folder.save_array(code, order, "(2, 4)", data.as_flattened());
        folder.json(&format!("run reducescatter_ring {ON_ARRAYS}"));
        assert_eq!(folder.load_array(), (vec![2, 2], vec![11i32, 22, 33, 44]), "{code} {order}");
        folder.json(&format!("run alltoall_direct {ON_ARRAYS}"));
        assert_eq!(folder.load_array(), (vec![2, 4], vec![1i32, 2, 10, 20, 3, 4, 30, 40]));
    }
}

#[test]
fn bf16_travels_as_its_bits() {
    let (folder, [one, two, three]) = (Folder::new(), [0x3f80u16, 0x4000, 0x4040]);
    folder.save_array("<u2", "False", "(2, 1)", [one, two].map(u16::to_le_bytes).as_flattened());
    folder.assert_refused(&format!("run allreduce_ring {ON_ARRAYS}"), "--dtype");
    folder.json(&format!("run allreduce_ring {ON_ARRAYS} --dtype bf16"));
    assert_eq!(folder.load_array(), (vec![2, 1], vec![three; 2]));
}

#[test]
fn an_unfit_array_is_refused_and_nothing_is_written() {
    for (shape, bytes, cause) in [
        ("(3, 2)", 24, "3 rows"),
        ("(2, 3)", 24, "equal shares"),
        ("(6,)", 24, "two axes"),
        ("(2, 4)", 31, "31 bytes"),
        ("(2, 4000000000000)", 8, "8 bytes"),
    ] {
        let folder = Folder::new();
        folder.save_array("<f4", "False", shape, &vec![0; bytes]);
        folder.assert_refused(&format!("run alltoall_direct {ON_ARRAYS}"), cause);
        assert!(!folder.0.path().join("out.npy").exists());
    }
}

#[test]
fn bench_sweeps_sizes_in_both_placements() {
    let folder = Folder::new();
    let report = folder.json("bench allgather -g 3 -b 1200 -e 20K -f 4 -n 2 -d half");
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.iter().map(|row| &row["count"]).eq([200, 800, 3200].map(Value::from).iter()));
    for measure in rows.iter().flat_map(|row| [&row["out_of_place"], &row["in_place"]]) {
        assert_eq!(measure["wrong"], 0);
        assert!(measure["algorithm"].as_str().unwrap().starts_with("allgather_"), "{measure}");
    }
    folder.assert_refused("bench allreduce -b 2K -e 1K", "more than -e");
    folder.assert_refused("bench allreduce -b 1K -e 1K -o mean", "avg");
}

#[test]
fn selection_follows_the_table_that_tune_writes() {
    let folder = Folder::new();
    let rows = folder.json("tune allreduce --ranks 3 -b 4K -e 64K -f 16 -o table.json");
    assert_eq!(rows.as_array().unwrap().len(), 2);
    for row in rows.as_array().unwrap() {
        let line =
            format!("bench allreduce -g 3 -b {0} -e {0} -n 1 --backend cpu --json", row["bytes"]);
        let run = folder.msccl(&line, &[("MSCCL_TUNING_FILE", "table.json")]);
        let report: Value = serde_json::from_slice(&run.stdout).unwrap();
        assert_eq!(report["rows"][0]["out_of_place"]["algorithm"], row["best"]);
    }
}

#[test]
fn tune_loses_nothing_of_a_table_that_the_user_has_not_named() {
    let folder = Folder::new();
    let path = folder.0.path().join("msccl-tuning.json");
    let entries_after = |arguments: &str| {
        folder.json(&format!("tune {arguments} --ranks 2"));
        let table: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let entry = |it: &Value| format!("{} {}", it["collective"], it["ranges"][0]["min_bytes"]);
        table["collectives"].as_array().unwrap().iter().map(entry).collect::<Vec<_>>().join(", ")
    };
    entries_after("gather scatter -b 1K -e 1K");
    assert_eq!(entries_after("scatter -b 4K -e 4K"), r#""gather" 512, "scatter" 2048"#);
    assert_eq!(entries_after("gather -b 1K -e 1K -o msccl-tuning.json"), r#""gather" 512"#);

    let of_another_device =
        r#"{"format": "msccl-tuning", "version": 2, "device": "Example GPU", "collectives": []}"#;
    for (text, cause) in
        [(of_another_device, "measured on Example GPU"), ("{}", "not a tuning table")]
    {
        std::fs::write(&path, text).unwrap();
        folder.assert_refused("tune gather --ranks 2 -b 1K -e 1K", cause);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
    }
}
