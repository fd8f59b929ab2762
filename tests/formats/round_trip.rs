//! A schedule means the same after a trip through XML.

#[allow(dead_code)]
#[path = "../../compiler/tests/lower/floats.rs"]
mod floats;
#[path = "../../compiler/tests/lower/random.rs"]
mod random;

use crate::{case_text, load_bytes, load_clean};
use msccl_algorithms::{LoadError, LoadOptions};
use msccl_compiler::xml::{self, Target};
use msccl_compiler::{Code, Placement, Schedule, Shape, Sources, Verified, lower_each};

/// The collective, its root, and every rank's buffers.
fn buffers(shape: &Shape) -> impl PartialEq + std::fmt::Debug {
    let sizes = shape.all_ranks().map(|it| (shape.input_chunks(it), shape.output_chunks(it)));
    let collective = (shape.collective.kind(), shape.collective.root());
    (collective, shape.segment_chunks, sizes.collect::<Vec<_>>())
}

fn assert_same_meaning(proof: &Verified, text: &str) {
    let (shape, placement) = (proof.program().shape(), proof.placement());
    let back = load_clean(text);
    assert_eq!(buffers(&back.header().shape), buffers(shape), "{text}");
    let inputs = floats::inputs(shape, 1);
    let found = floats::run(back.for_placement(placement).expect("it is served"), &inputs);
    let expected = floats::run(proof, &inputs);
    let kept = expected.iter().filter(|(slot, _)| slot.buffer != msccl_compiler::Buffer::Scratch);
    for (slot, value) in kept {
        assert_eq!(found[slot].to_bits(), value.to_bits(), "{slot} of {text}");
    }
}

#[test]
fn random_schedules_keep_their_buffers_root_and_bits() {
    let mut trips = 0;
    for (dataflow, options) in (0..150).map(random::case) {
        // Some random block hints clash, and are refused.
        let Ok(programs) = lower_each(&dataflow, &Placement::ALL, &options) else { continue };
        let schedule = Schedule::prove(programs, Sources::default()).unwrap();
        for (proof, target) in
            schedule.proofs().iter().flat_map(|it| Target::ALL.map(|to| (it, to)))
        {
            match xml::write(std::slice::from_ref(proof), target) {
                Ok((text, _)) => {
                    assert_same_meaning(proof, &text);
                    trips += 1;
                }
                Err(faults) => {
                    let name = &dataflow.header.name;
                    assert!(!faults[0].message.contains("own proof"), "{name}: {}", faults[0]);
                }
            }
        }
    }
    assert!(trips > 600, "only {trips} files were written");
}

/// The root gets the sum from a helper, so that both ranks send as much.
const SUM_AT_HELPER: &str = "algorithm helped: reduce {
    ranks 2
    root 1
    scratch partial
    partial[0] = input[1] + input[0]
    output[1] = partial[0]
}";

#[test]
fn a_root_that_is_not_stated_is_found_or_named_as_a_guess() {
    for proof in load_clean(SUM_AT_HELPER).proofs() {
        let (text, _) = xml::write(std::slice::from_ref(proof), Target::Rccl).unwrap();
        let unstated = text.replace(r#" root="1""#, "");
        assert_ne!(unstated, text);
        assert_same_meaning(proof, &unstated);
    }
    let help = |text: String| {
        let Err(LoadError::Rejected(it)) = load_bytes(text, &LoadOptions::default()) else {
            panic!("it should be rejected")
        };
        it.diagnostics[0].help.clone().unwrap_or_default()
    };
    let faulty = case_text("plans/broadcast.xml").replace("\"rcs\"", "\"r\"");
    assert!(help(faulty.clone()).contains("taken to be rank 1; give another with --root"));
    assert!(!help(faulty.replace("coll=", "root=\"1\" coll=")).contains("--root"));
}

/// One rank with two chunks of output, of which the file declares one as input.
fn custom_in_place(kind: &str, from: &str) -> String {
    format!(
        r#"<algo proto="Simple" nchunksperloop="2" ngpus="1" coll="custom" inplace="1">
        <gpu id="0" i_chunks="1" o_chunks="2" s_chunks="0"><tb id="0" send="-1" recv="-1" chan="0">
          <step type="{kind}" srcbuf="{from}" srcoff="0" dstbuf="o" dstoff="1" cnt="1" depid="-1"/>
        </tb></gpu></algo>"#
    )
}

#[test]
fn an_in_place_custom_file_has_its_declared_input_unless_it_reads_past_that() {
    let input = |text| load_clean(text).header().shape.input_chunks(Default::default());
    assert_eq!(input(custom_in_place("cpy", "i")), 1);
    assert_eq!(input(custom_in_place("re", "i")), 2);
    assert_eq!(input(custom_in_place("cpy", "o").replace("i_chunks=\"1\"", "i_chunks=\"0\"")), 2);
}

/// An all-gather for both placements whose own share is copied beside the send that reads it.
fn gather_with_copy(copied_to: fn(usize) -> usize) -> String {
    let gpus = [(0, 1), (1, 0)].map(|(rank, peer)| {
        format!(
            r#"<gpu id="{rank}" i_chunks="1" o_chunks="2" s_chunks="0">
            <tb id="0" send="{peer}" recv="{peer}" chan="0">
              <step type="s" srcbuf="i" srcoff="0" cnt="1" depid="-1"/>
              <step type="r" dstbuf="o" dstoff="{peer}" cnt="1" depid="-1"/></tb>
            <tb id="1" send="-1" recv="-1" chan="0">
              <step type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="{}" cnt="1" depid="-1"/>
            </tb></gpu>"#,
            copied_to(rank)
        )
    });
    let algo =
        r#"proto="LL" nchunksperloop="2" ngpus="2" coll="allgather" inplace="1" outofplace="1""#;
    format!("<algo {algo}>{}</algo>", gpus.concat())
}

#[test]
fn a_copy_onto_itself_is_no_race() {
    let text = gather_with_copy(|rank| rank);
    let schedule = load_clean(&text);
    let (written, warnings) = xml::write(schedule.proofs(), Target::Native).unwrap();
    assert_eq!((schedule.proofs().len(), warnings), (2, Vec::new()));
    schedule.proofs().iter().for_each(|proof| assert_same_meaning(proof, &written));
    let halved = LoadOptions { instances: Some(2), ..LoadOptions::default() };
    assert_eq!(load_bytes(&text, &halved).unwrap().schedule.proofs().len(), 2);

    let onto_the_peers_share = load_bytes(gather_with_copy(|_| 0), &LoadOptions::default());
    let Err(LoadError::Rejected(rejection)) = onto_the_peers_share else { panic!("it races") };
    assert_eq!(rejection.diagnostics[0].code, Code::Race);
}
