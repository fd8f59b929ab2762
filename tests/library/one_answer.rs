//! The runtime, the library and every command say the same of what would run.

use crate::{builtin, json, printed};
use msccl::{Call, Choice, CollectiveKind, Machine, Placement, Processors, Source};
use msccl_executor::{Backend, Communicator, Device, Options};
use msccl_harness::{Rig, Trial};
use serde_json::Value;

const SIZES: [u64; 2] = [3 << 10, 3 << 19];

/// What the ranks run for `trial`, at about this size.
fn really_run(rigs: &[Rig], trial: &Trial, bytes: u64) -> (u64, msccl_executor::Choice) {
    let count = bytes as usize / Trial { count: 1, ..trial.clone() }.bytes();
    let trial = Trial { count, ..trial.clone() };
    let findings = msccl_harness::on_each(rigs, |rig| rig.run_checked(&trial, 0)).unwrap();
    assert!(findings.iter().all(|it| it.wrong == 0), "{trial:?}");
    (trial.bytes() as u64, rigs[0].comm.last_choice().unwrap())
}

#[test]
fn a_communicator_runs_what_the_library_says() {
    const RANKS: usize = 4;
    let devices = [(); RANKS].map(|()| Device::open(Backend::Cpu, 0).unwrap());
    let comms = Communicator::local(&devices, &Options::from_vars(|_| None).unwrap()).unwrap();
    let rigs = msccl_harness::rigs(comms, SIZES[1] as usize, false).unwrap();
    let machine = Machine::assumed(Processors::Cpu, 1);
    for schedule in msccl::builtins().map(|it| builtin(it.name, RANKS)) {
        let named = Trial::of(&schedule.algorithm(), 0);
        let mut calls = vec![(Call::of(&schedule), named.clone())];
        if schedule.collective() != CollectiveKind::Custom {
            let selected = Trial { algorithm: None, ..named };
            calls.push((Call::collective(schedule.collective(), Some(RANKS)), selected));
        }
        for ((call, trial), placement) in
            calls.iter().flat_map(|it| Placement::ALL.map(|to| (it, to)))
        {
            let call = call.clone().in_place(placement == Placement::InPlace);
            let selection = machine.select(&call).unwrap();
            for size in SIZES {
                let (bytes, ran) = really_run(&rigs, &Trial { placement, ..trial.clone() }, size);
                let said = selection.choice(bytes).unwrap();
                assert_eq!(
                    (said.algorithm, said.form, said.protocol),
                    (ran.algorithm, ran.form, ran.protocol),
                    "{call:?} at {bytes} bytes"
                );
            }
        }
    }
}

/// The values of the heading of a page.
fn facts(page: &str) -> Vec<String> {
    let data = page.split_once("type=\"application/json\">").unwrap().1.split_once("</script>");
    let data: Value = serde_json::from_str(data.unwrap().0).unwrap();
    data["facts"].as_array().unwrap().iter().map(|it| it[1].as_str().unwrap().to_owned()).collect()
}

/// `subject` is a built-in or a collective, and `call` the same for the library.
fn assert_commands_agree(subject: &str, call: &Call, topology: &str, variables: &[(&str, &str)]) {
    let lookup = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    let machine = Machine::find(topology).unwrap().with_variables(lookup).unwrap();
    for placement in ["", "--in-place"] {
        let selection = machine.select(&call.clone().in_place(!placement.is_empty())).unwrap();
        let Choice { algorithm, form, protocol, .. } = selection.choice(16 << 20).unwrap();
        let time_us = selection.simulate(16 << 20).unwrap().time_us;
        let arguments = format!("{subject} --topology {topology} --bytes 16M {placement}");

        let simulated = json(variables, &format!("simulate {arguments}"));
        let error_us = simulated["time_us"].as_f64().unwrap() - time_us;
        assert!(error_us.abs() < 1e-6, "{variables:?} {arguments}: {time_us} and {simulated}");
        let selected =
            call.ranks().is_none().then(|| json(variables, &format!("select {arguments}")));
        for report in selected.into_iter().chain([simulated]) {
            let found = [&report["algorithm"], &report["form"], &report["protocol"]];
            assert_eq!(
                found,
                [&algorithm, form.name(), protocol.name()],
                "{variables:?} {arguments}"
            );
        }
        let facts = facts(&printed(variables, &format!("view {arguments}")));
        for expected in [format!("{form}, {protocol}"), format!("{time_us:.2} µs")] {
            assert!(
                facts.contains(&expected),
                "{variables:?} {arguments}: no `{expected}` in {facts:?}"
            );
        }
    }
}

#[test]
fn select_simulate_and_view_say_what_the_library_says() {
    for msccl::Builtin { name, collective, parameters, .. } in msccl::builtins() {
        // Selection leaves these out on one node.
        let is_for_nodes = parameters.iter().any(|it| it.name == "nodes");
        let topology = if is_for_nodes { "dgx-h100:2" } else { "dgx-h100" };
        let schedule =
            Source::open(name).unwrap().load_on(&Machine::find(topology).unwrap()).unwrap();
        assert_commands_agree(name, &Call::of(&schedule), topology, &[]);
        if collective != CollectiveKind::Custom {
            let call = Call::collective(collective, None);
            assert_commands_agree(collective.name(), &call, topology, &[("MSCCL_ALGO", name)]);
        }
    }
}

#[test]
fn naming_a_built_in_gives_what_selecting_it_gives() {
    let choice = |variables: &[_], subject: &str| {
        let report =
            json(variables, &format!("simulate {subject} --topology dgx-h100 --bytes 16M"));
        ["form", "protocol", "time_us"].map(|key| report[key].clone())
    };
    for (name, collective) in [("allreduce_oneshot", "allreduce"), ("reduce_direct", "reduce")] {
        assert_eq!(choice(&[], name), choice(&[("MSCCL_ALGO", name)], collective), "{name}");
    }
}

#[test]
fn a_named_schedule_obeys_the_variables_as_in_the_runtime() {
    let line = "simulate allreduce_allpairs --topology dgx-h100 --bytes 16M";
    assert_eq!(json(&[], line)["form"], "direct");
    assert_eq!(json(&[("NCCL_PROTO", "LL")], line)["protocol"], "LL");
    assert_eq!(json(&[("NCCL_P2P_DISABLE", "1")], line)["form"], "staged");
    assert_eq!(json(&[("MSCCL_OPTIMIZE", "0")], line)["form"], "written");
}

#[test]
fn every_prediction_obeys_a_limit_on_blocks() {
    let folder = tempfile::tempdir().unwrap();
    let synth = format!("synth allgather -o {}", folder.path().join("s.msccl").display());
    for command in ["select allgather", "simulate allgather", &synth] {
        let line = format!("{command} --topology dgx-h100 --bytes 64M");
        let time_us = |variables| json(variables, &line)["time_us"].as_f64().unwrap();
        assert!(time_us(&[("NCCL_MAX_CTAS", "2")]) > 2.0 * time_us(&[]), "{command}");
    }
}

#[test]
fn a_schedule_that_the_gpu_cannot_hold_gets_no_prediction() {
    let wide = Source::open("allgather_direct").unwrap().instances(16).load().unwrap();
    let call = Call::of(&wide).form(msccl::Form::Written);
    let limit = |name: &str| (name == "NCCL_MAX_CTAS").then(|| "32".to_owned());
    let machine = Machine::find("shared-h100").unwrap().with_variables(limit).unwrap();
    crate::assert_refused(machine.select(&call), "resident blocks");
}

#[test]
fn amd_gpus_get_only_what_the_hip_back_end_would_run() {
    let folder = tempfile::tempdir().unwrap();
    // Two GPUs under one PCIe switch, with or without xGMI between them.
    let pair_of = |target: &str, has_xgmi: bool| {
        let gpu = |(rank, own, other)| {
            let link = format!("<xgmi target='0000:{other}:00.0' count='1'/>");
            let link = if has_xgmi { &link } else { "" };
            format!(
                "<pci busid='0000:{own}:00.0'><gpu rank='{rank}' gcn='{target}'>{link}</gpu></pci>"
            )
        };
        let gpus = [(0, "02", "03"), (1, "03", "02")].map(gpu).concat();
        let file = folder.path().join(format!("{target}-{has_xgmi}.xml"));
        let switch = format!("<pci busid='0000:01:00.0' class='0x060400'>{gpus}</pci>");
        std::fs::write(&file, format!("<system><cpu numaid='0'>{switch}</cpu></system>")).unwrap();
        file.to_str().unwrap().to_owned()
    };
    let allows = |name: &str, switch: &str| {
        let lookup = |it: &str| (it == "MSCCL_XGMI_DIRECT").then(|| switch.to_owned());
        let machine = Machine::find(name).unwrap().with_variables(lookup).unwrap();
        let call = Call::of(&builtin("allreduce_allpairs", 2));
        [call.clone().protocol(msccl::Protocol::Ll128), call.form(msccl::Form::Direct)]
            .map(|it| machine.select(&it).and_then(|it| it.choice(1 << 20)).is_ok())
    };
    for (name, switch, ll128_and_direct) in [
        ("mi300x".into(), "", [true, true]),
        ("mi300x".into(), "0", [true, false]),
        ("dgx-h100".into(), "0", [true, true]),
        (pair_of("gfx950", true), "1", [true, true]),
        (pair_of("gfx950", true), "0", [true, false]),
        (pair_of("gfx942", false), "", [false, false]),
        (pair_of("gfx908", true), "", [false, false]),
        (pair_of("gfx1100", false), "", [false, false]),
    ] {
        assert_eq!(allows(&name, switch), ll128_and_direct, "{name} with `{switch}`");
    }
    let line = "simulate allreduce_allpairs --topology mi300x --bytes 16M";
    assert_eq!(json(&[("MSCCL_XGMI_DIRECT", "0")], line)["form"], "staged");
    let off = |it: &str| (it == "MSCCL_XGMI_DIRECT").then(|| "off".into());
    crate::assert_refused(
        Machine::find("mi300x").unwrap().with_variables(off),
        "`off` is not valid",
    );
}
