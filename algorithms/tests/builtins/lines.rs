//! Transfers keep the lines that they stem from, through lowering and the optimiser.

use super::out_of_place;
use msccl_algorithms::{Builtin, LoadOptions, load};
use msccl_compiler::{Form, Placement, Program, Role, Schedule, Span, Statement, optimize};
use std::collections::BTreeSet;
use std::sync::Arc;

fn in_form(schedule: &Schedule, form: Form) -> Arc<Program> {
    let proof = &schedule.proofs()[0];
    Arc::clone(optimize(proof, form, &[Placement::OutOfPlace]).unwrap().program())
}

/// Each statement of each transfer, with the transfer's rank.
fn statements(program: &Program) -> Vec<(usize, Statement)> {
    let transfers =
        program.steps().flat_map(|(at, step)| (0..step.transfers.len()).map(move |it| (at, it)));
    let each = transfers.flat_map(|(at, transfer)| {
        let found = program.statements(at, transfer);
        assert_ne!(found, [], "{at} of {}", program.header.name);
        found.into_iter().map(move |it| (at.rank.index(), it))
    });
    each.collect()
}

/// The text of every statement and call that some transfer stems from.
fn texts(schedule: &Schedule, form: Form) -> BTreeSet<String> {
    let found = statements(&in_form(schedule, form)).into_iter();
    let spans = found.flat_map(|(_, it)| it.calls.into_iter().chain([it.span]));
    spans.map(|span| text(schedule, span).to_owned()).collect()
}

fn text(schedule: &Schedule, span: Span) -> &str {
    &schedule.sources().text(span.file).unwrap()[span.start as usize..][..span.len.into()]
}

#[test]
fn no_form_of_a_builtin_loses_a_line() {
    for builtin in Builtin::all() {
        let schedule = out_of_place(builtin.name, &[]);
        for form in [Form::Staged, Form::Direct] {
            assert_eq!(texts(&schedule, form), texts(&schedule, Form::Written), "{form}");
        }
    }
}

#[test]
fn a_copy_that_is_dropped_keeps_its_line() {
    let schedule = out_of_place("alltoall_bruck", &[]);
    for form in Form::ALL {
        let starts: Vec<_> = texts(&schedule, form).iter().map(|it| it[..5].to_owned()).collect();
        assert_eq!(starts, ["inbox", "outbo", "outpu"], "{form}");
    }
}

#[test]
fn every_ranks_network_send_counts_for_its_line() {
    let schedule = out_of_place("alltoall_two_step", &[("nodes", 4), ("gpus", 8)]);
    for form in Form::ALL {
        let mut found = statements(&in_form(&schedule, form));
        found.retain(|(_, it)| {
            it.role == Role::Sends && text(&schedule, it.span) == "arrived = gathered"
        });
        let ranks: BTreeSet<_> = found.iter().map(|&(rank, _)| rank).collect();
        assert_eq!(ranks.len(), 32, "{form}");
    }
}

#[test]
fn a_librarys_time_counts_for_the_call() {
    let schedule = out_of_place("allgather_ring", &[]);
    for form in Form::ALL {
        let program = in_form(&schedule, form);
        let mut counted = BTreeSet::new();
        for (at, _) in program.steps().filter(|(_, step)| !step.transfers.is_empty()) {
            let shares = program.shares(at, |_| 1.0);
            let total: f64 = shares.iter().map(|it| it.of_waiting + it.of_working).sum();
            assert!((total - 2.0).abs() < 1e-9, "{form} {at}: {shares:?}");
            counted.extend(shares.iter().map(|it| &text(&schedule, it.span)[..10]));
        }
        assert_eq!(Vec::from_iter(counted), ["output[r][", "pass_along"], "{form}");
    }
}

#[test]
fn every_step_of_xml_is_kept_when_fused_and_optimised() {
    for name in ["allpairs", "ring", "broadcast", "gather"] {
        let path = format!("{}/../tests/formats/plans/{name}.xml", env!("CARGO_MANIFEST_DIR"));
        let schedule = load(&path, &LoadOptions::default()).unwrap().schedule;
        let xml = std::fs::read_to_string(&path).unwrap();
        let working = (1..)
            .zip(xml.lines())
            .filter(|(_, it)| it.contains("<step") && !it.contains("\"nop\""));
        let working: BTreeSet<usize> = working.map(|(number, _)| number).collect();
        for form in Form::ALL {
            let found = statements(&in_form(&schedule, form));
            let lines =
                found.iter().map(|(_, it)| schedule.sources().locate(it.span).unwrap().line);
            assert_eq!(lines.collect::<BTreeSet<_>>(), working, "{name} {form}");
        }
    }
}
