//! Emitted XML, judged by the model of upstream.

use crate::fuse::local_xml;
use crate::upstream::{self, Algo, Memory};
use crate::{assert_snapshot, case, case_text, corpus, listing, load, load_bytes, load_clean};
use msccl_algorithms::{Builtin, LoadOptions};
use msccl_compiler::xml::{self, Target};
use msccl_compiler::{Code, Diagnostic, Placement, Protocol, Schedule, Shape, Verified};

const UPSTREAM: [Target; 3] = [Target::Rccl, Target::Azure, Target::Msccl];

fn input_value(rank: usize, chunk: usize) -> u64 {
    fastrand::Rng::with_seed((rank << 32 | chunk) as u64).u64(..)
}

/// Every rank's output after a call on upstream, or `None` if it hangs.
fn outputs(algo: &Algo, shape: &Shape, in_place: bool, bytes: u64) -> Option<Vec<Vec<u64>>> {
    let whole = shape.loop_chunks() as usize;
    let memory = |(rank, gpu): (usize, &_)| {
        let share = rank * whole / shape.ranks;
        let starts = match &*algo.coll {
            _ if !in_place => [0, whole, 2 * whole],
            "allgather" | "gather" => [share, 0, whole],
            "reducescatter" | "reduce_scatter" | "scatter" => [0, share, whole],
            _ => [0, 0, whole],
        };
        let [input, _, scratch] = *gpu;
        let mut cells = vec![0xbad; 2 * whole + scratch];
        (0..input).for_each(|chunk| cells[starts[0] + chunk] = input_value(rank, chunk));
        Memory { cells, starts }
    };
    let sizes = algo.gpus.iter().map(|gpu| &gpu.sizes);
    let mut memories: Vec<_> = sizes.clone().enumerate().map(memory).collect();
    let output =
        |(it, sizes): (&Memory, &[usize; 3])| it.cells[it.starts[1]..][..sizes[1]].to_vec();
    upstream::run(algo, bytes, &mut memories)
        .then(|| memories.iter().zip(sizes).map(output).collect())
}

fn expected_outputs(shape: &Shape) -> Vec<Vec<u64>> {
    let sum = |rank, chunk| {
        let inputs = shape.contributions(rank, chunk);
        inputs.fold(0, |sum, it| input_value(it.rank.index(), it.offset as usize).wrapping_add(sum))
    };
    let output = |rank| (0..shape.output_chunks(rank)).map(|chunk| sum(rank, chunk)).collect();
    shape.all_ranks().map(output).collect()
}

/// Emits, and runs the file at both ends of its size range in each placement that it claims.
fn emit_and_run(proofs: &[Verified], target: Target) -> Result<Algo, Diagnostic> {
    let (text, _) = xml::write(proofs, target).map_err(|mut faults| faults.remove(0))?;
    let (algo, shape) = (upstream::parse(&text, target), proofs[0].program().shape());
    assert!(algo.in_place || algo.out_of_place);
    for (in_place, serves) in [(true, algo.in_place), (false, algo.out_of_place)] {
        for bytes in [algo.bytes.0, algo.bytes.1].into_iter().filter(|_| serves) {
            let found = outputs(&algo, shape, in_place, bytes).expect("it ends");
            assert!(algo.coll == "custom" || found == expected_outputs(shape), "{text}");
        }
    }
    Ok(algo)
}

/// Tries each proof on each target, and gives a line for each refusal.
fn refusals(name: &str, schedule: &Schedule) -> Vec<String> {
    let mut lines = Vec::new();
    for proof in schedule.proofs().chunks(1) {
        let (text, _) = xml::write(proof, Target::Native).unwrap();
        assert_eq!(
            xml::write(load_clean(&text).proofs(), Target::Native).unwrap().0,
            text,
            "{name}"
        );
        for target in UPSTREAM {
            if let Err(fault) = emit_and_run(proof, target) {
                assert!(!fault.message.contains("its own proof"), "{name}: {fault}");
                lines.push(format!("{name}, {}: {}", proof[0].placement(), fault.message));
            }
        }
    }
    lines
}

fn with_ranks(ranks: usize, placement: Placement) -> LoadOptions {
    LoadOptions { ranks: Some(ranks), placement: Some(placement), ..LoadOptions::default() }
}

fn refusal(schedule: &Schedule, target: Target) -> Diagnostic {
    xml::write(schedule.proofs(), target).unwrap_err().remove(0)
}

#[test]
fn built_ins_run_upstream_or_say_why_not() {
    let options = LoadOptions::default();
    let lines = Builtin::all().iter().flat_map(|it| refusals(it.name, &load(it.name, &options)));
    assert_snapshot("refusals", &lines.collect::<Vec<_>>().join("\n"));
}

#[test]
#[ignore = "needs MSCCL_CORPUS"]
fn corpus_converts_to_every_dialect() {
    for file in corpus() {
        let schedule = load(&file, &LoadOptions::default());
        let (text, _) = xml::write(schedule.proofs(), Target::Native).unwrap();
        assert_eq!(load_clean(text).header().shape, schedule.header().shape, "{file}");
        for line in refusals(&file, &schedule) {
            let expected = ["runs no custom", "the limit of rccl is 64"];
            assert!(expected.iter().any(|cause| line.contains(cause)), "{line}");
        }
    }
}

#[test]
fn one_file_serves_both_placements_without_fused_steps() {
    let ring = load(&case("plans/ring.xml"), &LoadOptions::default());
    let algo = emit_and_run(ring.proofs(), Target::Rccl).unwrap();
    assert!(algo.in_place && algo.out_of_place);
    assert_snapshot("ring-for-rccl", &xml::write(ring.proofs(), Target::Rccl).unwrap().0);
    for target in UPSTREAM {
        assert_eq!(emit_and_run(ring.proofs(), target).unwrap().bytes, (1024, 1 << 20));
    }
}

#[test]
fn the_size_range_ends_exactly_where_upstream_would_hang() {
    let allgather = r#"<algo proto="LL" nchunksperloop="34" ngpus="2" coll="allgather" inplace="1">
        <gpu id="0" i_chunks="0" o_chunks="34" s_chunks="0"><tb id="0" send="1" recv="1" chan="0">
          <step type="s" srcbuf="o" srcoff="0" cnt="17" depid="-1"/>
          <step type="r" dstbuf="o" dstoff="17" cnt="17" depid="-1"/></tb></gpu>
        <gpu id="1" i_chunks="0" o_chunks="34" s_chunks="0"><tb id="0" send="0" recv="0" chan="0">
          <step type="s" srcbuf="o" srcoff="17" cnt="17" depid="-1"/>
          <step type="r" dstbuf="o" dstoff="0" cnt="17" depid="-1"/></tb></gpu></algo>"#;
    for protocol in Protocol::ALL {
        let schedule = load_clean(allgather.replace("LL", protocol.name()));
        for target in UPSTREAM {
            let algo = emit_and_run(schedule.proofs(), target).unwrap();
            let past_the_end = outputs(&algo, &schedule.header().shape, true, algo.bytes.1 + 1);
            assert!(past_the_end.is_none(), "{protocol} {target}");
        }
    }
}

/// Two ranks that each send three chunks, one by one, before they receive any.
fn exchange(receive_into: &str) -> Schedule {
    let step = |kind, chunk| {
        format!(
            r#"<step type="{kind}" srcbuf="i" srcoff="{chunk}" dstbuf="{receive_into}"
                     dstoff="{}" cnt="1" depid="-1"/>"#,
            2 - chunk,
        )
    };
    let steps = ["s", "r"].map(|kind| [0, 1, 2].map(|chunk| step(kind, chunk)).concat()).concat();
    let gpus = [(0, 1), (1, 0)].map(|(rank, peer)| {
        format!(
            r#"<gpu id="{rank}" i_chunks="3" o_chunks="3" s_chunks="3">
               <tb id="0" send="{peer}" recv="{peer}" chan="0">{steps}</tb></gpu>"#
        )
    });
    let algo = r#"<algo proto="Simple" nchunksperloop="3" ngpus="2" coll="custom" inplace="1">"#;
    load_clean(format!("{algo}{}</algo>", gpus.concat()))
}

#[test]
fn sends_that_would_stall_their_block_get_their_own() {
    let algo = emit_and_run(exchange("s").proofs(), Target::Msccl).unwrap();
    assert_eq!(algo.gpus[0].blocks.len(), 2);
}

#[test]
fn a_file_that_hangs_at_all_its_sizes_is_refused() {
    // The first receive overwrites what the third send reads, so all three must be in flight.
    assert_eq!(refusal(&exchange("i"), Target::Msccl).code, Code::Deadlock);
}

#[test]
fn a_ring_that_fills_its_fifos_forwards_from_another_block() {
    let large = case_text("plans/ring.xml").replace("1024", "100000000").replace("1048576", "0");
    let algo = emit_and_run(load_clean(large).proofs(), Target::Azure).unwrap();
    assert_eq!((algo.gpus[0].blocks.len(), algo.bytes.1), (2, i64::MAX as u64));
}

#[test]
fn crowded_channels_and_long_messages_are_spread_out() {
    let alltoall = load("alltoall_direct", &with_ranks(40, Placement::OutOfPlace));
    let algo = emit_and_run(alltoall.proofs(), Target::Azure).unwrap();
    assert!(algo.gpus.iter().flat_map(|gpu| &gpu.blocks).any(|block| block.chan > 0));

    let text = case_text("plans/broadcast.xml");
    let wide = ["cnt", "i_chunks", "nchunksperloop"].iter().fold(text, |text, name| {
        text.replace(&format!("{name}=\"1\""), &format!("{name}=\"100\""))
    });
    let algo = emit_and_run(load_clean(wide).proofs(), Target::Rccl).unwrap();
    let counts: Vec<_> = algo.gpus[1].blocks[0].instructions.iter().map(|it| it.count).collect();
    assert_eq!(counts, [71, 29]);
}

#[test]
fn upstream_merges_no_reduces_that_it_would_get_wrong() {
    let odd_ones = ["re i0 o0 1", "cpy i1 o2 1", "re o0 o2 1", "re o2 o2 1"];
    let steps = [&["cpy i0 o0 2"], &["re i2 o0 2"; 40][..], &odd_ones].concat();
    let schedule = load_bytes(local_xml(false, &[&steps]), &<_>::default()).unwrap().schedule;
    let algo = emit_and_run(schedule.proofs(), Target::Msccl).unwrap();
    let found = outputs(&algo, &schedule.header().shape, false, 4).unwrap();
    let [a, b, c, d] = [0, 1, 2, 3].map(|chunk| std::num::Wrapping(input_value(0, chunk)));
    let [two, forty] = [2, 40].map(std::num::Wrapping);
    let first = two * a + forty * c;
    assert_eq!(found[0][..3], [first.0, (b + forty * d).0, (two * (b + first)).0]);
}

#[test]
fn a_wait_for_a_nop_becomes_a_wait_for_real_steps() {
    let relay: &[&str] = &["cpy i1 s1 1", "nop i0 o0 0 2:0"];
    let text = local_xml(false, &[&["cpy s0 o0 2 1:1"], relay, &["cpy i0 s0 1"]]);
    let schedule = load_bytes(text, &<_>::default()).unwrap().schedule;
    let algo = emit_and_run(schedule.proofs(), Target::Msccl).unwrap();
    assert_eq!(algo.gpus[0].blocks[0].instructions[0].waits, [(1, 0), (2, 0)]);
}

#[test]
fn a_passed_limit_is_named_with_the_targets_that_have_room() {
    let ring = load("allreduce_ring", &with_ranks(40, Placement::InPlace));
    let fault = refusal(&ring, Target::Azure);
    assert_eq!(fault.message, "rank 0 block 0 needs 79 steps, and the limit of azure is 64");
    assert!(fault.help.unwrap().ends_with("native, msccl"));
    let one_sided = load(&case("plans/version-1.json"), &LoadOptions::default());
    assert!(refusal(&one_sided, Target::Native).message.contains("another rank's buffer"));
}

#[test]
fn a_name_stays_text() {
    let name = "a&quot; x=&quot;&lt;é&gt; &amp; b";
    let schedule =
        load_clean(case_text("plans/ring.xml").replace("\"ring\"", &format!("\"{name}\"")));
    assert_eq!(schedule.header().name, "a\" x=\"<é> & b");
    let (text, _) = xml::write(schedule.proofs(), Target::Native).unwrap();
    assert_eq!(listing(&load_clean(text)), listing(&schedule));
    emit_and_run(schedule.proofs(), Target::Msccl).unwrap();
}
