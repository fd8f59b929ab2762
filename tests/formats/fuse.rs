//! Which steps of an XML file become one.

use crate::{listing, load_bytes};
use std::fmt::Write;

/// A one-rank custom schedule. A step reads `TYPE SOURCE DESTINATION COUNT [BLOCK:STEP]`.
pub fn local_xml(in_place: bool, blocks: &[&[&str]]) -> String {
    let mut xml = format!(
        r#"<algo proto="LL" nchunksperloop="4" ngpus="1" coll="custom" inplace="{}" outofplace="1">
           <gpu id="0" i_chunks="4" o_chunks="4" s_chunks="4">"#,
        u8::from(in_place),
    );
    for (id, steps) in blocks.iter().enumerate() {
        write!(xml, r#"<tb id="{id}" send="-1" recv="-1" chan="0">"#).unwrap();
        for step in *steps {
            let words: Vec<_> = step.split(' ').collect();
            let [(src, from), (dst, to)] = [words[1], words[2]].map(|it| it.split_at(1));
            let (block, position) = words.get(4).unwrap_or(&"-1:-1").split_once(':').unwrap();
            write!(xml, r#"<step type="{}" srcbuf="{src}" srcoff="{from}" "#, words[0]).unwrap();
            write!(xml, r#"dstbuf="{dst}" dstoff="{to}" cnt="{}" "#, words[3]).unwrap();
            write!(xml, r#"depid="{block}" deps="{position}"/>"#).unwrap();
        }
        xml += "</tb>";
    }
    xml + "</gpu></algo>"
}

/// The listing's lines, from the first block's steps on.
fn fused(in_place: bool, blocks: &[&[&str]]) -> Vec<String> {
    let schedule = load_bytes(local_xml(in_place, blocks), &<_>::default()).unwrap().schedule;
    let text = listing(&schedule);
    let lines = text.lines().skip_while(|line| *line != "rank 0 block 0").skip(1);
    lines.map(|line| line.trim().to_owned()).collect()
}

#[test]
fn a_chain_of_any_length_becomes_one_sum() {
    let steps = [vec!["cpy i0 o0 1"], vec!["re i1 o0 1"; 40]].concat();
    let sum = format!("output[0] = input[0]{}", " + input[1]".repeat(40));
    assert_eq!(fused(false, &[&steps]), [sum]);
}

#[test]
fn unequal_counts_stay_apart() {
    assert_eq!(
        fused(false, &[&["cpy i0 o0 2", "re i2 o0 2", "re i1 o0 1"]]),
        ["output[0..2] = input[0..2] + input[2..4]", "output[0] = output[0] + input[1]"],
    );
}

#[test]
fn a_source_that_is_the_sum_in_place_stays_apart() {
    let steps: &[&str] = &["cpy i1 o0 1", "re i0 o0 1"];
    assert_eq!(fused(false, &[steps]), ["output[0] = input[1] + input[0]"]);
    assert_eq!(fused(true, &[steps]), ["output[0] = input[1]", "output[0] = output[0] + input[0]"]);
}

#[test]
fn an_awaited_step_ends_a_chain() {
    let sum: &[&str] = &["cpy i0 o0 1", "re i1 o0 1", "re s0 o0 1 1:0"];
    let expected = [
        "0: output[0] = input[0] + input[1]",
        "output[0] = output[0] + scratch[0]  after b1:0",
        "rank 0 block 1",
        "0: scratch[0] = output[0]  after b0:0",
    ];
    assert_eq!(fused(false, &[sum, &["cpy o0 s0 1 0:1"]]), expected);
}

#[test]
fn a_nop_within_a_chain_keeps_its_wait() {
    let sum: &[&str] = &["cpy i0 o0 1", "nop i0 o0 0 1:0", "re s0 o0 1"];
    let lines = fused(false, &[sum, &["cpy i1 s0 1"]]);
    assert_eq!(lines[0], "output[0] = input[0] + scratch[0]  after b1:0");
}

#[test]
fn an_awaited_nop_stays_a_step() {
    // Were it folded into the next step, that step and block 2 would wait for each other.
    let relay: &[&str] = &["nop i0 o0 0", "nop i0 o0 0 1:0", "cpy s1 o0 1 2:0"];
    let lines = fused(false, &[relay, &["cpy i0 s0 1"], &["cpy s0 s1 1 0:1"]]);
    assert_eq!(lines[..2], ["0: wait  after b1:0", "output[0] = scratch[1]  after b2:0"]);
    assert_eq!(lines[5], "0: scratch[1] = scratch[0]  after b0:0");
}
