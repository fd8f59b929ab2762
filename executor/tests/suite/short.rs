//! The short routines, which run small calls of one or two hops in the interpreter's place.

use super::*;
use msccl_compiler::Placement;
use msccl_executor::internal::Specialise;
use msccl_executor::{DataType, UniqueId};
use msccl_kernels::records::{DirectLaunch, ShortLaunch};

const SHORT: [&str; 9] = [
    "allreduce_oneshot",
    "allreduce_allpairs",
    "alltoall_direct",
    "allgather_direct",
    "reducescatter_direct",
    "broadcast_direct",
    "reduce_direct",
    "gather_direct",
    "scatter_direct",
];

/// Whole and ragged chunks, on and off their alignment, in both placements.
fn trials(algorithm: &Algorithm) -> Vec<Trial> {
    let sizes = [
        (DataType::F32, 0, 64),
        (DataType::F32, 1, 35),
        (DataType::U8, 3, 1),
        (DataType::U8, 0, 301),
    ];
    let trial = |(placement, (dtype, offset, count))| Trial {
        placement,
        dtype,
        offset,
        ..Trial::of(algorithm, count)
    };
    Placement::ALL
        .into_iter()
        .flat_map(|placement| sizes.map(|it| trial((placement, it))))
        .collect()
}

#[test]
fn small_calls_of_one_or_two_hops_run_a_short_routine() {
    for protocol in [Protocol::Ll, Protocol::Ll128] {
        let (device, timeline) = emulated::with_timeline();
        let options = Target::Lanes32.options(Some((Form::Staged, protocol)));
        let rigs =
            rigs(Communicator::local(&vec![device; 4], &options).unwrap(), 1 << 12, false).unwrap();
        for (name, short) in
            SHORT.map(|it| (it, true)).into_iter().chain([("allreduce_ring", false)])
        {
            assert_right(&rigs, &trials(&builtin(name, 4)));
            let launches = std::mem::take(&mut timeline.lock().unwrap().argument_bytes);
            let as_expected = |bytes: &usize| (*bytes == size_of::<ShortLaunch>()) == short;
            assert!(!launches.is_empty() && launches.iter().all(as_expected), "{name} {protocol}");
        }
    }
}

/// A buffer that is off its alignment is found out only on the device, which then interprets.
#[test]
fn small_calls_of_one_direct_step_run_a_short_routine() {
    let (device, timeline) = emulated::with_timeline();
    let options = Target::Lanes32.options(Some((Form::Direct, Protocol::Simple)));
    let rigs =
        rigs(Communicator::local(&vec![device; 4], &options).unwrap(), 1 << 14, false).unwrap();
    for name in &SHORT[1..] {
        let trial = |(offset, count)| Trial { offset, ..Trial::of(&builtin(name, 4), count) };
        assert_right(&rigs, &[(0, 64), (1, 64), (0, 16), (0, 1012)].map(trial));
        let launches = std::mem::take(&mut timeline.lock().unwrap().argument_bytes);
        assert_eq!(launches, [size_of::<DirectLaunch>(); 16], "{name}");
    }
}

on_targets!(a_short_routine_and_the_interpreter_understand_each_other: lanes32, lanes64, gpu);
fn a_short_routine_and_the_interpreter_understand_each_other(target: Target) {
    const RANKS: usize = 8;
    let is_short =
        |way: &Way| way.0 == Form::Direct || (way.0 == Form::Staged && way.1 != Protocol::Simple);
    for way in target.ways().into_iter().filter(is_short) {
        let (id, devices) = (UniqueId::new().unwrap(), target.devices(RANKS));
        let join = |rank: usize| {
            let mut options = target.options(Some(way));
            // The general module has only the interpreter.
            options.specialise = [Specialise::BeforeUse, Specialise::Never][rank % 2];
            Communicator::join(&id, rank, RANKS, &devices[rank], &options).unwrap()
        };
        let comms = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..RANKS).map(|rank| scope.spawn(move || join(rank))).collect();
            threads.into_iter().map(|it| it.join().unwrap()).collect()
        });
        let rigs = rigs(comms, 1 << 14, false).unwrap();
        SHORT[..4].iter().for_each(|name| assert_right(&rigs, &trials(&builtin(name, RANKS))));
    }
}
