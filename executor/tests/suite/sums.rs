//! Sums of narrow floats, on data in which every term matters.

use super::*;
use msccl_compiler::{Collective, Shape};
use msccl_executor::internal::Specialise;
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
    with_number!(trial.dtype.in_flavour(rigs[0].comm.device().fp8()), N => {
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
    floats().filter(|it| it.is_narrow_float()).flat_map(|it| [(it, Sum), (it, Avg)]).collect()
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

/// The bits of a float type's largest finite value, and its sign bit.
fn largest_and_sign(dtype: DataType) -> (u64, u64) {
    let largest = match dtype {
        DataType::F64 => f64::MAX.to_bits(),
        DataType::F32 => f32::MAX.to_bits().into(),
        DataType::F16 => 0x7bff,
        DataType::Bf16 => 0x7f7f,
        DataType::F8E4M3Ocp => 0x7e,
        DataType::F8E5M2Ocp => 0x7b,
        _ => 0x7f,
    };
    (largest, 1 << (8 * dtype.size() - 1))
}

fn floats() -> impl Iterator<Item = DataType> {
    DataType::ALL.iter().copied().filter(|it| it.is_float() && it.is_fixed())
}

/// Rank 0's averages, at every position, of four inputs: the largest value, its negative, the largest
/// with an infinity on rank 1 (a NaN in the formats that have none), and the least positive value.
fn extreme_averages(rigs: &[Rig], algorithm: &Algorithm, dtype: DataType) -> [Vec<u64>; 4] {
    let ((largest, sign), size) = (largest_and_sign(dtype), dtype.size());
    let trial = Trial { dtype, op: ReduceOp::Avg, ..Trial::of(algorithm, 8 * rigs.len()) };
    let outputs = outputs_of(rigs, &trial, |rank, input| {
        let inputs = [largest, sign | largest, largest + u64::from(rank == 1), 1];
        for (element, bits) in input.chunks_mut(size).zip(inputs.iter().cycle()) {
            element.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
    });
    let bits = |element: &[u8]| element.iter().rfold(0, |bits, &it| bits << 8 | u64::from(it));
    [0, 1, 2, 3].map(|column| outputs[0].chunks(size).skip(column).step_by(4).map(bits).collect())
}

#[test]
fn an_average_of_the_largest_value_never_overflows() {
    let summing = ["allreduce", "reducescatter", "reduce"];
    let names = msccl_algorithms::Builtin::all().iter().map(|it| it.name);
    let names: Vec<_> =
        names.filter(|it| summing.contains(&it.split('_').next().unwrap())).collect();
    // Rounding errors reach the edge on 10 ranks in f32, f16 and bf16, and on 11 in f64.
    for ranks in [2, 3, 4, 6, 8, 10, 11] {
        // Some built-ins take only some rank counts.
        let loaded =
            names.iter().filter_map(|&it| Some((it, Algorithm::load(it, Some(ranks)).ok()?)));
        let mut algorithms: Vec<_> = loaded.collect();
        algorithms
            .push(("custom", from_text(".msccl", &CHAIN.replace("RANKS", &ranks.to_string()))));
        assert!(algorithms.len() >= 10, "{ranks}");
        for way in Target::Cpu.ways() {
            let rigs = Target::Cpu.rigs(ranks, 1 << 14, Some(way));
            for ((name, algorithm), dtype) in
                algorithms.iter().flat_map(|it| floats().map(move |dtype| (it, dtype)))
            {
                if way.0 == Form::Written && name.starts_with("reduce_") {
                    continue;
                }
                let what = format!("{dtype} by {name} on {ranks} ranks, {way:?}");
                let (largest, sign) = largest_and_sign(dtype);
                let [highest, lowest, beyond, least] = extreme_averages(&rigs, algorithm, dtype);
                let one_hop = ["oneshot", "allpairs", "direct"].iter().any(|it| name.ends_with(it));
                let rounds_once = one_hop && dtype.is_narrow_float();
                let is_exact = rounds_once || (ranks.is_power_of_two() && dtype.size() > 1);
                // Otherwise each rank's addition may lose half a unit in the last place.
                let lost = if is_exact { 0 } else { ranks as u64 / 2 };
                for bits in highest.into_iter().chain(lowest.iter().map(|it| it ^ sign)) {
                    assert!((largest - lost..=largest).contains(&bits), "{what}: {bits:#x}");
                }
                assert!(dtype.size() == 1 || beyond.iter().all(|&it| it == largest + 1), "{what}");
                assert!(!rounds_once || least.iter().all(|&it| it == 1), "{what}: {least:?}");
            }
        }
    }
}

on_targets!(extreme_averages_have_the_bits_of_the_cpu: lanes32, gpu);
fn extreme_averages_have_the_bits_of_the_cpu(target: Target) {
    // Each type is a kernel to compile, so a stand-in leaves most to the general module.
    let compiled =
        |it: &DataType| !target.is_emulated() || matches!(it, DataType::Bf16 | DataType::F32);
    let chain = from_text(".msccl", &CHAIN.replace("RANKS", "10"));
    let algorithms = [builtin("allreduce_oneshot", 10), builtin("reducescatter_ring", 10), chain];
    let cpu = Target::Cpu.rigs(10, 1 << 14, None);
    for way in target.ways().into_iter().filter(|way| way.0 != Form::Written) {
        for specialise in [Specialise::BeforeUse, Specialise::Never] {
            let options = changed(target.options(Some(way)), |it| it.specialise = specialise);
            let rigs = target.rigs_with(10, 1 << 14, &options);
            let is_general = specialise == Specialise::Never;
            let count = if is_general || !target.is_emulated() { 3 } else { 2 };
            for dtype in floats().filter(|it| is_general || compiled(it)) {
                for algorithm in &algorithms[..count] {
                    let [found, expected] =
                        [&rigs, &cpu].map(|it| extreme_averages(it, algorithm, dtype));
                    assert_eq!(found, expected, "{dtype} {way:?} {specialise:?} {algorithm:?}");
                }
            }
        }
    }
}

/// A custom collective, whose average scales each input whatever its type.
const CHAIN: &str = "
algorithm chain(ranks = RANKS): custom {
    ensure output[0] == sum(input[r] for r in 0..ranks)
    output[ranks - 1] = input[ranks - 1]
    for k in 1..ranks { output[ranks - 1 - k] = output[ranks - k] + input[ranks - 1 - k] }
}
";

const TWO_GROUPS: &str = "
algorithm two_groups(ranks = 5): allreduce {
    output[0] = input[0] + input[1] + input[2]
    output[3] = output[0] + input[3] + input[4]
    for r in 0..ranks if r != 3 { output[r] = output[3] }
}
";
