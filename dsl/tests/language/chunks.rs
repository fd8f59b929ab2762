//! Assignments, buffers, hints and headers.

use crate::{body, evaluate};
use msccl_compiler::{Collective, Dataflow, Protocol, SizeRange, Slot};

const RING: &str = "\
# Each chunk goes round once to be summed, and once more to be shared.
algorithm allreduce_ring(ranks = 8): allreduce {
    chunks ranks
    for c in 0..ranks {
        let hop(k) = (c + k) % ranks
        output[hop(1)][c] = input[hop(0)][c] + input[hop(1)][c]
        for k in 2..ranks { output[hop(k)][c] = output[hop(k - 1)][c] + input[hop(k)][c] }
        for k in ranks..2 * ranks - 1 { output[hop(k)][c] = output[hop(k - 1)][c] }
    }
}
";

fn added(slots: &[Slot]) -> String {
    slots.iter().map(Slot::to_string).collect::<Vec<_>>().join(" + ")
}

fn listing(dataflow: &Dataflow) -> Vec<String> {
    let assignments = dataflow.assignments.iter();
    assignments
        .map(|it| format!("{} = {} x{}", it.destination, added(&it.sources), it.count))
        .collect()
}

#[test]
fn a_ring_is_recorded_in_order() {
    let lines = listing(&evaluate(RING).unwrap());
    assert_eq!(lines.len(), 8 * 14);
    assert_eq!(lines[14], "output[2][1] = input[1][1] + input[2][1] x1");
    assert_eq!(lines[20], "output[0][1] = output[7][1] + input[0][1] x1");
    assert_eq!(lines[27], "output[7][1] = output[6][1] x1");
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let expected = listing(&evaluate(RING).unwrap());
    for variant in [
        format!("\u{feff}{RING}"),
        RING.replace('\n', "\r\n"),
        RING.replace('\n', "\r"),
        RING.replace("    ", "\t"),
        RING.replace(' ', "\u{a0}"),
        RING.replace('\n', "  # remark ( \"\n\n"),
        RING.replace(" {", "\n{").replace("] + ", "] +\n"),
        RING.trim_end().to_owned(),
    ] {
        assert_eq!(listing(&evaluate(&variant).unwrap()), expected, "{variant}");
    }
}

#[test]
fn scratch_is_laid_out_by_rows() {
    let dataflow = body(
        "scratch one; scratch grid[3][2]; scratch none[0][5]
         one[3] = input[0][1]
         grid[1][1..] = input[2]
         output[0][..2] = grid[1][2]
         let tail = output[0][1..]
         tail[2] = grid[1][1..][0][1]
         tail[2] += one[3] + sum(input[r][r] for r in 1..3)
         output[1][2..2] = none[0]
         tail[2] += sum([])",
    )
    .unwrap();
    assert_eq!(dataflow.scratch_chunks, 7);
    let expected = [
        "scratch[3][0] = input[0][1] x1",
        "scratch[1][3] = input[2][0] x4",
        "output[0][0] = scratch[1][5] x2",
        "output[0][3] = scratch[1][4] x1",
        "output[0][3] = output[0][3] + scratch[3][0] + input[1][1] + input[2][2] x1",
    ];
    assert_eq!(listing(&dataflow), expected);
}

#[test]
fn a_named_sum_is_not_changed_by_its_uses() {
    let source = "let both = input[0] + input[1]; output[0] = both + input[2]; output[1] = both";
    assert_eq!(listing(&body(source).unwrap())[1], "output[1][0] = input[0][0] + input[1][0] x4");
}

#[test]
fn hints_reach_calls_and_end_with_their_braces() {
    let dataflow = body(
        "procedure copy(r) { output[r] = input[r] }
         copy(0); instances 2
         { channel 3; block 4; copy(1); { channel 5; copy(2) } }
         copy(3)",
    )
    .unwrap();
    let hints = dataflow.assignments.iter().map(|it| it.hints);
    let hints: Vec<_> = hints.map(|it| [it.channel, it.block, it.instances]).collect();
    let expected = [
        [None; 3],
        [Some(3), Some(4), Some(2)],
        [Some(5), Some(4), Some(2)],
        [None, None, Some(2)],
    ];
    assert_eq!(hints, expected);
}

#[test]
fn the_words_of_settings_can_be_names() {
    let dataflow = body(
        "scratch block[1]; block[0][0] = input[0][0]
         procedure channel(block) { block = input[1][1] }
         channel(output[0][0]); channel (2); let sizes = output[0][1]; sizes = block[0]",
    )
    .unwrap();
    let channels: Vec<_> = dataflow.assignments.iter().map(|it| it.hints.channel).collect();
    assert_eq!(channels, [None, None, Some(2)]);
}

#[test]
fn the_header_holds_the_settings() {
    let header =
        body("chunks 3; if ranks > 4 { protocol Simple } else { protocol ll128 }").unwrap().header;
    assert_eq!((header.shape.segment_chunks, header.protocol), (3, Protocol::Ll128));
    for (range, min, max) in
        [("1K..2K", 1024, Some(2047)), ("..=1K", 0, Some(1024)), ("4..", 4, None)]
    {
        assert_eq!(body(&format!("sizes {range}")).unwrap().header.sizes, SizeRange { min, max });
    }
}

#[test]
fn a_postcondition_is_listed_chunk_by_chunk() {
    let source = "algorithm a(ranks = 2): custom { chunks 2 -> 3; ensure output[1][1..] == input[0] + input[1] }";
    let shape = evaluate(source).unwrap().header.shape;
    let Collective::Custom(custom) = &shape.collective else { panic!("{shape:?}") };
    assert_eq!((custom.input_chunks, custom.output_chunks, shape.segment_chunks), (2, 3, 3));
    let stated = custom.postcondition.iter().flatten();
    let stated: Vec<_> = stated.map(|(slot, sum)| format!("{slot} == {}", added(sum))).collect();
    let expected =
        ["output[1][1] == input[0][0] + input[1][0]", "output[1][2] == input[0][1] + input[1][1]"];
    assert_eq!(stated, expected);
}
