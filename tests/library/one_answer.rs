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
fn a_schedule_that_the_gpu_cannot_hold_gets_no_prediction() {
    let wide = Source::open("allgather_direct").unwrap().instances(16).load().unwrap();
    let call = Call::of(&wide).form(msccl::Form::Written);
    crate::assert_refused(Machine::find("shared-h100").unwrap().select(&call), "resident blocks");
}
