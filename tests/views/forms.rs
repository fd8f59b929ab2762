//! The optimised forms, as `msccl compile` shows them.

use crate::{msccl, printed};
use msccl_algorithms::{Builtin, LoadOptions, load};
use msccl_compiler::{DIRECT_RANKS, Form, Placement, optimize};
use std::path::{Path, PathBuf};

fn compile(options: &str) -> String {
    printed(Path::new("."), &format!("compile {options}"))
}

#[test]
fn optimised_listings_stay_as_they_are() {
    for (name, placement) in
        [("allreduce_allpairs", ""), ("allreduce_ring", ""), ("alltoall_direct", " --in-place")]
    {
        for form in ["staged", "direct"] {
            let listing = compile(&format!("{name} -D ranks=3 --form {form}{placement}"));
            insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
                insta::assert_snapshot!(format!("{name}-{form}"), listing);
            });
        }
    }
}

#[test]
fn the_listing_ends_with_a_summary_of_the_forms() {
    let schedule = "allreduce_allpairs -D ranks=4 --instances 2";
    let plain = compile(&format!("{schedule} --no-optimize"));
    assert_eq!(plain, compile(&format!("{schedule} --form written")));
    let listing = compile(schedule);
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!("summary", listing.strip_prefix(&plain).unwrap());
    });
}

#[test]
fn the_summary_says_what_it_leaves_out() {
    let wide = compile("broadcast_direct -D ranks=65");
    assert!(wide.ends_with("none: the direct form serves at most 64 ranks\n"), "{wide}");
    let large = compile("alltoall_direct -D ranks=150 --out-of-place");
    assert!(large.lines().last().unwrap().starts_with("forms: not compared"));
    let refused = |line| msccl(Path::new("."), line).status;
    assert_eq!(refused("compile broadcast_direct -D ranks=65 --form direct"), 1);
    assert_eq!(refused("compile broadcast_direct --form staged --emit xml"), 2);
}

#[test]
fn an_optimised_plan_loads_again() {
    let folder = tempfile::tempdir().unwrap();
    for schedule in ["allreduce_tree --form staged", "alltoall_two_step --form direct"] {
        printed(folder.path(), &format!("compile {schedule} -o plan.json"));
        assert_eq!(printed(folder.path(), "compile plan.json --no-optimize"), compile(schedule));
    }
}

fn assert_has_every_form(name: &str, options: &LoadOptions) {
    let schedule = load(name, options).unwrap_or_else(|it| panic!("{name}: {it}")).schedule;
    let forms = if schedule.header().shape.ranks <= DIRECT_RANKS { 1..3 } else { 1..2 };
    for (proof, &form) in schedule
        .proofs()
        .iter()
        .flat_map(|it| Form::ALL[forms.clone()].iter().map(move |form| (it, form)))
    {
        for wish in [&Placement::ALL[..1], &Placement::ALL[1..], &Placement::ALL] {
            let fault = optimize(proof, form, wish).err();
            assert_eq!(fault, None, "{name} {options:?} to {form} {wish:?}");
        }
    }
}

#[test]
fn every_builtin_has_every_form() {
    for builtin in Builtin::all() {
        for (ranks, nodes) in [(1, 1), (2, 1), (5, 1), (6, 2), (8, 2)] {
            let options =
                LoadOptions { ranks: Some(ranks), nodes: Some(nodes), ..Default::default() };
            assert_has_every_form(builtin.name, &options);
        }
    }
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_files_have_every_form() {
    let folder = PathBuf::from(std::env::var_os("MSCCL_CORPUS").expect("MSCCL_CORPUS is set"));
    let table = std::fs::read_to_string(folder.join("expected.tsv")).unwrap();
    let accepted: Vec<_> = table.lines().filter_map(|row| row.split_once("\tok\t")).collect();
    assert!(!accepted.is_empty());
    for (file, _) in accepted {
        assert_has_every_form(folder.join(file).to_str().unwrap(), &LoadOptions::default());
    }
}
