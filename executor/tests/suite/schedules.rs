//! Schedules give the right data in every form and protocol, at awkward counts and addresses.

use super::*;
use msccl_algorithms::Builtin;
use msccl_compiler::Placement;
use msccl_executor::{DataType, ReduceOp, Scalar};

fn in_both_placements(trial: Trial) -> [Trial; 2] {
    Placement::ALL.map(|placement| Trial { placement, ..trial.clone() })
}

on_targets!(every_builtin: cpu, lanes32, gpu, hosts);
fn every_builtin(target: Target) {
    let (rank_counts, counts): (&[usize], &[usize]) = match target {
        Target::Cpu => (&[1, 2, 3, 8], &[1, 1009]),
        // With more, the written forms of both hosts would not fit in one GPU.
        Target::Gpu if hosts::POSING.get() => (&[2, 3, 8], &[1, 1009, 32 << 10]),
        Target::Gpu => (&[2, 3, 8, 16], &[1, 1009, 32 << 10]),
        _ => (&[3], &[37]),
    };
    for &ranks in rank_counts {
        let mut trials = Vec::new();
        for name in Builtin::all().iter().map(|it| it.name) {
            let options =
                msccl_algorithms::LoadOptions { ranks: Some(ranks), ..Default::default() };
            let nodes = Some(if ranks % 2 == 0 { 2 } else { 1 });
            let loaded =
                msccl_algorithms::load(name, &msccl_algorithms::LoadOptions { nodes, ..options });
            let algorithm = Algorithm::of(loaded.unwrap().schedule.into());
            trials.extend(
                counts.iter().flat_map(|&count| in_both_placements(Trial::of(&algorithm, count))),
            );
        }
        let bytes = trials.iter().map(Trial::bytes).max().unwrap();
        for way in target.ways() {
            assert_right(&target.rigs(ranks, bytes, Some(way)), &trials);
        }
    }
}

on_targets!(awkward_counts_and_addresses: cpu, lanes32, lanes64, gpu, hosts);
fn awkward_counts_and_addresses(target: Target) {
    let counts: &[usize] = if target.is_emulated() {
        &[0, 1, 120, 1021]
    } else {
        &[0, 1, 2, 7, 119, 120, 121, 4093, 65536, 100_003]
    };
    let mut trials = Vec::new();
    for (name, dtype) in [
        ("allreduce_allpairs", DataType::F32),
        ("allreduce_ring", DataType::U8),
        ("alltoall_direct", DataType::Bf16),
    ] {
        let algorithm = builtin(name, 3);
        for (&count, offset) in counts.iter().flat_map(|count| [(count, 0), (count, 1)]) {
            trials.push(Trial {
                dtype,
                offset,
                placement: Placement::ALL[count % 2],
                ..Trial::of(&algorithm, count)
            });
        }
    }
    for way in target.ways() {
        assert_right(&target.rigs(3, 1 << 20, Some(way)), &trials);
    }
}

on_targets!(long_moves_at_every_skew: lanes32, gpu);
fn long_moves_at_every_skew(target: Target) {
    let length = if target.is_emulated() { 40_000 } else { 1_000_000 };
    let copies = [builtin("alltoall_direct", 2), builtin("allgather_direct", 2)];
    let mut trials: Vec<_> = (1..16)
        .map(|skew| Trial {
            dtype: DataType::U8,
            offset: skew * 7 % 16,
            ..Trial::of(&copies[skew % 2], length + skew)
        })
        .collect();
    for name in ["allreduce_allpairs", "reducescatter_direct"] {
        trials.push(Trial { offset: 3, ..Trial::of(&builtin(name, 2), length + 1) });
    }
    let ways = [Form::Staged, Form::Direct].map(|form| (form, Protocol::Simple));
    for way in ways.into_iter().filter(|&it| target.allows(it)) {
        assert_right(&target.rigs(2, 9 * length, Some(way)), &trials);
    }
}

on_targets!(many_tiles_reuse_their_slots: cpu, lanes32, gpu, hosts);
fn many_tiles_reuse_their_slots(target: Target) {
    let (ranks, count) = if target == Target::Gpu { (4, 12_000_001) } else { (3, 900_001) };
    let names = ["allreduce_allpairs", "broadcast_ring"];
    let trials = names.map(|name| Trial::of(&builtin(name, ranks), count));
    for way in target.ways() {
        let blocks = if target == Target::Gpu { 4 } else { 1 };
        let options = changed(target.options(Some(way)), |it| it.usual_blocks = Some(blocks));
        assert_right(&target.rigs_with(ranks, 4 * count, &options), &trials);
    }
}

on_targets!(forms_give_the_same_bits: cpu, lanes64, gpu);
fn forms_give_the_same_bits(target: Target) {
    let trials =
        ["allreduce_ring", "allreduce_tree", "allreduce_allpairs", "reducescatter_doubling"]
            .map(|name| Trial::of(&builtin(name, 5), 1003));
    let outputs = |target: Target, way| {
        let rigs = target.rigs(5, 1 << 16, Some(way));
        trials.each_ref().map(|trial| outputs_of_fractions(&rigs, trial))
    };
    let expected = outputs(Target::Cpu, (Form::Written, Protocol::Simple));
    assert!(expected[0] != expected[1], "the data does not tell orders of summation apart");
    for way in target.ways() {
        assert!(outputs(target, way) == expected, "{way:?}");
    }
}

/// Chunk 0 waits in output chunk 1, which a ragged buffer cuts short.
const PARKS_A_CHUNK: &str = r#"
<algo name="parks" proto="Simple" nchannels="1" nchunksperloop="2" ngpus="1" coll="allgather" inplace="0">
  <gpu id="0" i_chunks="2" o_chunks="2" s_chunks="0">
    <tb id="0" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="cpy" srcbuf="o" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="2" type="cpy" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>"#;

on_targets!(a_parked_chunk_survives_a_ragged_count: cpu, lanes32, gpu);
fn a_parked_chunk_survives_a_ragged_count(target: Target) {
    let algorithm = from_text(".xml", PARKS_A_CHUNK);
    let rigs = target.rigs(1, 4096, Some((Form::Written, Protocol::Simple)));
    for (count, form) in [(64, Form::Written), (61, Form::Staged)] {
        assert_right(&rigs, &[Trial::of(&algorithm, count)]);
        assert_eq!(rigs[0].comm.last_choice().unwrap().form, form);
    }
}

on_targets!(one_rank_scales_in_place: cpu, lanes32, gpu);
fn one_rank_scales_in_place(target: Target) {
    let algorithm = builtin("allreduce_ring", 1);
    for way in target.ways() {
        let rig = &target.rigs(1, 64, Some(way))[0];
        let buffer = rig.comm.device().allocate(12).unwrap();
        buffer.write(0, bytemuck::bytes_of(&[1f32, 2.0, 3.0])).unwrap();
        let op = ReduceOp::PreMulSum(Scalar::At(buffer.address() + 8));
        let data = rig.comm.device().allocate(8).unwrap();
        data.write(0, bytemuck::bytes_of(&[5f32, 7.0])).unwrap();
        let call = msccl_executor::Operation::run(
            &algorithm,
            data.address(),
            data.address(),
            2,
            DataType::F32,
            op,
        );
        // SAFETY: the buffers outlive the wait.
        unsafe { rig.comm.enqueue(&call, rig.stream.stream()) }.and_then(|()| rig.wait()).unwrap();
        let mut result = [0f32; 2];
        data.read(0, bytemuck::bytes_of_mut(&mut result)).unwrap();
        assert_eq!(result, [15.0, 21.0], "{way:?}");
    }
}

on_targets!(long_plans_span_pages: cpu, lanes32, gpu);
fn long_plans_span_pages(target: Target) {
    // Neighbouring chunks go different ways, so none merge.
    let source = "algorithm long: allreduce {
        ranks 2
        chunks 300
        for c in 0..300 {
            output[c % 2][c] = input[0][c] + input[1][c]
            output[1 - c % 2][c] = output[c % 2][c]
        }
    }";
    let trials = [Trial::of(&from_text(".msccl", source), 2999)];
    for way in target.ways() {
        assert_right(&target.rigs(2, 1 << 16, Some(way)), &trials);
    }
    let many_terms = [Trial::of(&builtin("allreduce_oneshot", 19), 33)];
    for way in target.ways().into_iter().filter(|it| it.0 == Form::Staged) {
        assert_right(&target.rigs(19, 1 << 16, Some(way)), &many_terms);
    }
}

on_targets!(flags_wrap_around: cpu, lanes32, gpu, hosts);
fn flags_wrap_around(target: Target) {
    let algorithm = builtin("allreduce_allpairs", 2);
    let trials: Vec<_> = (0..if target.is_emulated() { 8 } else { 300 })
        .map(|call| Trial::of(&algorithm, 1 + call % 3 * 40))
        .collect();
    for way in target.ways() {
        let options = changed(target.options(Some(way)), |it| it.first_round = (1 << 32) - 5);
        assert_right(&target.rigs_with(2, 4096, &options), &trials);
    }
}
