//! Sums of narrow floats, on data in which every term matters.

use super::*;
use msccl_compiler::{Collective, Shape};
use msccl_executor::{DataType, ReduceOp};
use msccl_kernels::arithmetic::{Bf16, Number};
use msccl_kernels::with_number;
use std::collections::HashSet;

/// Of like size and either sign, so that nearly every partial sum would have to be rounded.
fn elements<N: Number>(rank: usize, count: usize) -> Vec<N::Bits> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..count).map(|_| N::nearest(random.f64() * 12.0 - 5.0)).collect()
}

/// `reference` gets one element of each rank, and gives their result before its last rounding.
fn assert_follows(
    rigs: &[Rig],
    trial: &Trial,
    reference: impl Fn(&[f32], &dyn Fn(f32) -> f32) -> f32,
) {
    with_number!(trial.dtype, in rigs[0].comm.device().fp8(), N => {
        let inputs: Vec<_> = (0..rigs.len()).map(|rank| elements::<N>(rank, trial.count)).collect();
        let rounded = |value: f32| N::value(N::nearest(value.into())) as f32;
        let result = |index: usize| {
            let terms: Vec<_> = inputs.iter().map(|it| N::value(it[index]) as f32).collect();
            N::nearest(reference(&terms, &rounded).into())
        };
        let expected: Vec<_> = (0..trial.count).map(result).collect();
        let fill = |rank: usize, to: &mut [u8]| to.copy_from_slice(bytemuck::cast_slice(&inputs[rank]));
        for output in outputs_of(rigs, trial, fill) {
            let choice = rigs[0].comm.last_choice();
            assert!(output == bytemuck::cast_slice::<_, u8>(&expected), "{trial:?} by {choice:?}");
        }
    })
}

/// Each pair is a kernel to compile, so a stand-in takes few.
fn pairs(target: Target) -> Vec<(DataType, ReduceOp)> {
    use {DataType::*, ReduceOp::*};
    if target.is_emulated() {
        return vec![(F8E4M3, Sum), (Bf16, Avg)];
    }
    [F16, Bf16, F8E4M3, F8E5M2].into_iter().flat_map(|it| [(it, Sum), (it, Avg)]).collect()
}

on_targets!(a_sum_on_one_rank_rounds_once: cpu, lanes32, gpu);
fn a_sum_on_one_rank_rounds_once(target: Target) {
    // Eleven sources are more than one batch.
    for (name, ranks) in
        [("allreduce_oneshot", 3), ("allreduce_allpairs", 6), ("allreduce_allpairs", 11)]
    {
        let algorithm = builtin(name, ranks);
        for way in target.ways() {
            let rigs = target.rigs(ranks, 1 << 14, Some(way));
            for (offset, (dtype, op)) in pairs(target).into_iter().enumerate() {
                let trial = Trial { dtype, op, offset: offset % 3, ..Trial::of(&algorithm, 1211) };
                let divisor = if op == ReduceOp::Avg { ranks as f32 } else { 1.0 };
                assert_follows(&rigs, &trial, |terms, _| terms.iter().sum::<f32>() / divisor);
            }
        }
    }
}

on_targets!(a_sum_that_travels_is_rounded_on_each_rank: cpu, lanes32, gpu);
fn a_sum_that_travels_is_rounded_on_each_rank(target: Target) {
    let algorithm = from_text(".msccl", TWO_GROUPS);
    for way in target.ways() {
        let rigs = target.rigs(5, 1 << 14, Some(way));
        for (dtype, op) in pairs(target) {
            let trial = Trial { dtype, op, ..Trial::of(&algorithm, 777) };
            let ranks = if op == ReduceOp::Avg { 5.0 } else { 1.0 };
            assert_follows(&rigs, &trial, |x, rounded| {
                (rounded((x[0] + x[1] + x[2]) / ranks) * ranks + x[3] + x[4]) / ranks
            });
        }
    }
}

on_targets!(an_invariant_element_keeps_its_bits_in_any_batch: cpu, lanes32, gpu, hosts);
fn an_invariant_element_keeps_its_bits_in_any_batch(target: Target) {
    const RANKS: usize = 4;
    const TOKEN: usize = 250;
    let vllm = [("NCCL_ALGO", "ring,tree;allreduce:tree"), ("NCCL_MAX_NCHANNELS", "1")];
    let sglang =
        [("NCCL_ALGO", "allreduce:tree"), ("NCCL_MIN_NCHANNELS", "8"), ("NCCL_MAX_NCHANNELS", "8")];
    let batches: &[usize] = if target.is_emulated() { &[1, 3, 40] } else { &[1, 3, 40, 700, 9000] };
    for vars in [&[("MSCCL_INVARIANT", "1")][..], &vllm, &sglang] {
        let lookup = |name: &str| vars.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let settings = Options::from_vars(lookup).unwrap().settings;
        let options = changed(target.options(None), |it| it.settings = settings);
        let rigs =
            target.rigs_with(RANKS, RANKS * TOKEN * 2 * batches[batches.len() - 1], &options);
        for collective in [Collective::AllReduce, Collective::ReduceScatter] {
            let mut results = HashSet::new();
            for &tokens in batches {
                let shape =
                    Shape { collective: collective.clone(), ranks: RANKS, segment_chunks: 1 };
                let trial = Trial {
                    dtype: DataType::Bf16,
                    op: ReduceOp::Avg,
                    ..Trial::new(shape, tokens * TOKEN)
                };
                let outputs = outputs_of(&rigs, &trial, |rank, input| {
                    let token = elements::<Bf16>(rank, TOKEN);
                    input
                        .chunks_mut(2 * TOKEN)
                        .for_each(|it| it.copy_from_slice(bytemuck::cast_slice(&token)));
                });
                results
                    .extend(outputs.iter().flat_map(|it| it.chunks(2 * TOKEN).map(<[u8]>::to_vec)));
            }
            assert_eq!(results.len(), 1, "{vars:?} {collective:?}");
        }
    }
}

const TWO_GROUPS: &str = "
algorithm two_groups(ranks = 5): allreduce {
    output[0] = input[0] + input[1] + input[2]
    output[3] = output[0] + input[3] + input[4]
    for r in 0..ranks if r != 3 { output[r] = output[3] }
}
";
