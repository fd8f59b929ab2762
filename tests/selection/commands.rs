//! `msccl select`, `msccl simulate` and `msccl check --topology`.

use crate::{Folder, Vars, assert_mentions, assert_near, data, exchange};
use serde_json::Value;
use std::process::Command;

/// The exit status, standard output and standard error.
pub fn msccl(vars: &Vars<'_>, line: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_msccl"));
    command.args(line.split(' ')).current_dir(data("")).env_clear().envs(vars.iter().copied());
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn report(vars: &Vars<'_>, line: &str) -> Value {
    let (status, stdout, stderr) = msccl(vars, &format!("{line} --json"));
    assert_eq!(status, 0, "{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

fn each<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    list.as_array().unwrap().iter().map(move |item| &item[key])
}

#[test]
fn select_and_simulate_agree_on_what_runs_and_on_its_time() {
    let kinds = ["allreduce", "alltoall", "allgather", "broadcast", "reduce"];
    for (kind, (nodes, bytes)) in kinds
        .into_iter()
        .flat_map(|it| [(1, "1K"), (1, "32M"), (2, "32K"), (2, "32M")].map(|call| (it, call)))
        .chain([("alltoall", (4, "32M"))])
    {
        let call = format!("{kind} --topology dgx-h100:{nodes} --bytes {bytes}");
        let selected = report(&[], &format!("select {call}"));
        let winner = selected["algorithm"].as_str().unwrap();
        let simulated =
            report(&[], &format!("simulate {winner} --topology dgx-h100:{nodes} --bytes {bytes}"));
        let way = |it: &Value| [it["form"].clone(), it["protocol"].clone()];
        assert_eq!(way(&selected), way(&simulated), "{call}");
        let [predicted, played] =
            [&selected["time_us"], &simulated["in_a_row_us"]].map(|it| it.as_f64().unwrap());
        assert_near(predicted, played, 0.25, &call);
    }
}

#[test]
fn select_and_simulate_find_the_same_winner_across_hosts() {
    let selected = report(&[], "select alltoall --ranks 32 --nodes 4 --bytes 64M");
    let rivals =
        report(&[], "simulate alltoall_direct alltoall_two_step --topology dgx-h100:4 --bytes 64M");
    let time = |it: &&Value| it["in_a_row_us"].as_f64().unwrap();
    let fastest =
        rivals["results"].as_array().unwrap().iter().min_by(|a, b| time(a).total_cmp(&time(b)));
    assert_eq!(fastest.unwrap()["algorithm"], selected["algorithm"]);
}

#[test]
fn a_simulation_across_hosts_has_ll_everywhere_and_ll128_only_within_each() {
    for (bytes, across, within) in [("4K", "LL", "LL"), ("1M --protocol LL128", "Simple", "LL128")]
    {
        let line = format!(
            "simulate allreduce_hierarchical --topology dgx-h100:4 --bytes {bytes} --timeline"
        );
        let report = report(&[], &line);
        let messages = report["timeline"]["messages"].as_array().unwrap();
        let way = |it: &Value| {
            let [from, to] = ["from", "to"].map(|end| it[end]["rank"].as_u64().unwrap() / 8);
            Some((from == to, it["protocol"].as_str()?.to_owned()))
        };
        let ways: std::collections::BTreeSet<_> = messages.iter().filter_map(way).collect();
        assert_eq!(Vec::from_iter(ways), [(false, across.to_owned()), (true, within.to_owned())]);
    }
}

#[test]
fn select_explains_every_other_schedule() {
    let folder = Folder::new();
    let small = folder.add("a.xml", exchange("small", 0, 1024));
    folder.add("b.xml", exchange("shadowed", 0, 512));
    let vars = [("MSCCL_ALGO_DIR", folder.path())];
    let explain = |call: &str| {
        let report = report(&vars, &format!("select {call}"));
        let reasons: Vec<_> = each(&report["others"], "reason").flat_map(Value::as_str).collect();
        (report["source"].clone(), reasons.join("\n"))
    };
    for (call, source, reason) in [
        ("allreduce --ranks 2 --bytes 8", &*small, "a.xml comes before it"),
        ("allreduce --ranks 2 --bytes 1K", &small, "loaded schedules come before built-ins"),
        ("allreduce --ranks 2 --bytes 1025", "built-in", "sizes from 0 to 1024 bytes"),
        ("allreduce --ranks 2 --bytes 8 --in-place", "built-in", "only out-of-place"),
        ("allreduce --ranks 4 --bytes 8 --cpu", "built-in", "it is for 2 ranks"),
        ("allgather --ranks 2 --bytes 8 --shared-gpu", "built-in", "it computes allreduce"),
        ("alltoall --ranks 4 --bytes 8 --nodes 2", "built-in", "times as long"),
    ] {
        let (found, reasons) = explain(call);
        assert_eq!(found, source, "{call}");
        assert_mentions(&reasons, &[reason]);
    }
    let (_, text, _) = msccl(&vars, "select allreduce --ranks 2 --bytes 8");
    assert!(text.starts_with(&format!("small ({small})")), "{text}");
}

#[test]
fn failures_have_their_exit_status() {
    let folder = Folder::new();
    let bad = folder.add("bad.xml", exchange("bad", 0, 0).replace("\"rrc\"", "\"r\""));
    let select = "select allreduce --ranks 2 --bytes 8";
    let simulate = |rest| format!("simulate allreduce_ring {rest}");
    for (var, line, status, complaint) in [
        (("MSCCL_XML_FILES", &*bad), select.into(), 1, "msccl::wrong_result"),
        (("MSCCL_XML_FILES", "none.xml"), select.into(), 2, "none.xml"),
        (("NCCL_PROTO", "fast"), select.into(), 2, "LL, LL128, Simple"),
        (("A", ""), "select reduce --ranks 2 --root 2 --bytes 8".into(), 2, "root"),
        (("A", ""), simulate("--topology dgx-h10 --bytes 8"), 2, "dgx-a100, dgx-h100"),
        (("A", ""), simulate("--topology dgx1:0 --bytes 8"), 2, "1 to 4096"),
        (("A", ""), simulate("-D ranks=20 --topology dgx1 --bytes 8"), 2, "try `dgx1:3`"),
        (("A", ""), simulate("--topology dgx1 --bytes 2K..1K"), 2, "ends before"),
        (("A", ""), simulate("allgather_ring --topology dgx1 --bytes 8"), 2, "one call"),
        (("A", ""), simulate("--topology dgx1:9 --bytes 8 --form direct"), 2, "at most 64"),
        (("A", ""), format!("simulate {bad} --topology dgx1 --bytes 8"), 1, "wrong_result"),
    ] {
        let (found, _, stderr) = msccl(&[var], &line);
        assert_eq!(found, status, "{line}");
        assert_mentions(&stderr, &[complaint]);
    }
}

#[test]
fn simulate_accounts_for_the_time_by_source_line() {
    let line = "simulate exchange.xml --topology dgx-h100 --bytes 8G --form written";
    let report = report(&[], &format!("{line} --timeline"));
    let number = |value: &Value| value.as_f64().unwrap();
    let path_us: f64 = each(&report["critical_path"], "time_us").map(number).sum();
    assert_near(number(&report["launch_us"]) + path_us, number(&report["time_us"]), 1e-9, "path");
    assert!(
        each(&report["critical_path"], "line")
            .all(|line| [4, 5, 10, 11].iter().any(|it| line == it))
    );
    assert_eq!(report["protocol"], "LL");
    assert_near(number(&report["busiest_link"]["bytes"]), 16.0 * f64::from(1 << 30), 1e-9, "LL");
    assert_eq!(number(&report["timeline"]["traffic"][0]["bytes"]), 8.0 * f64::from(1 << 30));
    assert!(number(&report["gap"]) > 2.0);
    let (_, text, _) = msccl(&[], line);
    assert_mentions(&text, &["bandwidth bound", "busiest link", "exchange.xml:", "type=\"s\""]);
}

#[test]
fn simulate_names_the_size_where_the_fastest_changes() {
    let line = "simulate allreduce_oneshot allreduce_ring --topology dgx-h100 --bytes";
    let table = report(&[], &format!("{line} 1K..1G"));
    assert_eq!(table["results"].as_array().unwrap().len(), 2 * 21);
    let [crossover] = &table["crossovers"].as_array().unwrap()[..] else { panic!("{table}") };
    assert_eq!(crossover["above"], "allreduce_ring");
    let bytes = crossover["bytes"].as_u64().unwrap();
    let around = report(&[], &format!("{line} {},{}", bytes * 9 / 10, bytes * 11 / 10));
    let times: Vec<_> = each(&around["results"], "time_us").flat_map(Value::as_f64).collect();
    assert!(times[0] < times[1] && times[2] > times[3], "{times:?}");
}

#[test]
fn check_warns_of_missing_paths_and_still_succeeds() {
    let (status, stdout, stderr) = msccl(&[], "check allreduce_ring --topology nccl-dump.xml");
    assert_eq!(status, 0);
    assert_mentions(&stdout, &["ok: allreduce on 3 ranks"]);
    assert_mentions(&stderr, &["msccl::topology", "ranks 0 and 1", "cpu1"]);
    assert_eq!(msccl(&[], "check allreduce_ring --topology dgx-h100:2").2, "");
}

#[test]
fn a_source_with_an_error_at_this_size_is_passed_over_with_that_error() {
    let folder = Folder::new();
    let source = |body: &str| format!("algorithm mine(ranks = 4): allgather {{\n{body}\n}}");
    let copies = "for r in 0..ranks, p in 0..4 { output[p][r] = input[r] }";
    let faulty = folder.add("faulty.msccl", source(copies));
    let choosy = source(&format!("require ranks == 4, \"four only\"\n{copies}"));
    let choosy = folder.add("choosy.msccl", choosy);
    let files = format!("{faulty}:{choosy}:exchange.xml");
    let vars = [("MSCCL_XML_FILES", &*files), ("NCCL_DEBUG", "INFO")];

    let report = report(&vars, "select allgather --ranks 3 --bytes 3K");
    let reasons: Vec<_> = each(&report["others"], "reason").flat_map(Value::as_str).collect();
    assert_mentions(&reasons.join("\n"), &["faulty.msccl:2:", "four only"]);

    let (status, _, log) = msccl(&vars, "bench allgather --ranks 3 --backend cpu -b 3K -e 3K");
    assert_eq!(status, 0, "{log}");
    let line = |file: &str| log.lines().find(|it| it.contains(file)).unwrap_or_default();
    assert_mentions(line("faulty.msccl"), &["WARN", "passed over", "faulty.msccl:2:"]);
    assert_mentions(line("choosy.msccl"), &["INFO", "passed over", "four only"]);
    assert_mentions(line("exchange.xml"), &["INFO", "passed over", "it is for 2 ranks"]);
}
