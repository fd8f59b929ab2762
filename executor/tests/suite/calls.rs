//! Calls as an application makes them: selection, groups, sends and receives, bias and split.

use super::*;
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::{Buffer, DataType, Group, Operation, ReduceOp};

/// A call of any standard collective, left to selection.
pub(super) fn random_trial(random: &mut fastrand::Rng, ranks: usize, most_bytes: usize) -> Trial {
    let kind = CollectiveKind::ALL[random.usize(..8)];
    let collective = Collective::standard(kind, Rank::new(random.usize(..ranks))).unwrap();
    let count = random.usize(..=most_bytes / 4 / ranks) >> random.u32(..12);
    let (placement, offset) = (Placement::ALL[random.usize(..2)], random.usize(..4) / 3);
    Trial { placement, offset, ..Trial::new(Shape { collective, ranks, segment_chunks: 1 }, count) }
}

on_targets!(selected_calls_of_mixed_kinds: cpu, lanes32, gpu, hosts);
fn selected_calls_of_mixed_kinds(target: Target) {
    let (calls, bytes) = if target.is_emulated() { (30, 1 << 14) } else { (150, 4 << 20) };
    let mut random = fastrand::Rng::with_seed(1);
    let trials: Vec<_> = (0..calls).map(|_| random_trial(&mut random, 4, bytes)).collect();
    assert_right(&target.rigs(4, bytes, None), &trials);
}

on_targets!(calls_that_differ_in_one_thing_share_no_cut: cpu, gpu);
fn calls_that_differ_in_one_thing_share_no_cut(target: Target) {
    let shape = Shape { collective: Collective::AllReduce, ranks: 3, segment_chunks: 1 };
    let kinds = [
        (DataType::F32, ReduceOp::Sum),
        (DataType::I32, ReduceOp::Sum),
        (DataType::F32, ReduceOp::Avg),
        (DataType::F32, ReduceOp::PreMulSum(msccl_executor::Scalar::Bits(0))),
    ];
    // There are more of these than are kept, and some come back soon and others late.
    let mut random = fastrand::Rng::with_seed(2);
    let trial = |_| {
        let ((dtype, op), offset) = (kinds[random.usize(..4)], random.usize(..2));
        Trial { dtype, op, offset, ..Trial::new(shape.clone(), 5usize.pow(random.u32(..7))) }
    };
    assert_right(&target.rigs(3, 1 << 16, None), &(0..150).map(trial).collect::<Vec<_>>());
}

fn words(rig: &Rig, values: impl IntoIterator<Item = i32>) -> Buffer {
    let values: Vec<i32> = values.into_iter().collect();
    let buffer = rig.comm.device().allocate(4 * values.len()).unwrap();
    buffer.write(0, bytemuck::cast_slice(&values)).unwrap();
    buffer
}

fn read(buffer: &Buffer) -> Vec<i32> {
    let mut values = vec![0; buffer.len() / 4];
    buffer.read(0, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

/// Submits each rank's operations as one group.
fn submit(rigs: &[Rig], operations: impl Fn(usize) -> Vec<Operation> + Sync) {
    let run = |rig: &Rig| {
        let mut group = Group::new();
        operations(rig.comm.rank())
            .into_iter()
            .for_each(|it| group.push(&rig.comm, it, rig.stream.stream()));
        // SAFETY: the tests' buffers outlive the wait.
        unsafe { group.submit() }.and_then(|()| rig.wait())
    };
    on_each(rigs, run).unwrap();
}

on_targets!(uneven_all_to_all: cpu, lanes32, gpu, hosts);
fn uneven_all_to_all(target: Target) {
    const ROOM: usize = 900_000;
    let rigs = target.rigs(3, 0, None);
    let count = |from: usize, to: usize| [0, 1, 4099, ROOM - 1][(2 * from + to) % 4];
    let value = |from: usize, at: usize| (from * 10 * ROOM + at) as i32;
    let inputs: Vec<_> =
        (0..3).map(|rank| words(&rigs[rank], (0..3 * ROOM).map(|at| value(rank, at)))).collect();
    let outputs: Vec<_> = rigs.iter().map(|rig| words(rig, vec![-1; 3 * ROOM])).collect();
    for _ in 0..2 {
        submit(&rigs, |rank| {
            let sent = [0, 1, 2].map(|peer| (peer * ROOM, count(rank, peer)));
            let received = [0, 1, 2].map(|peer| (peer * ROOM, count(peer, rank)));
            vec![Operation::all_to_all_v(
                inputs[rank].address(),
                &sent,
                outputs[rank].address(),
                &received,
                DataType::I32,
            )]
        });
    }
    for (rank, output) in outputs.iter().enumerate() {
        let expected = |at| {
            if at % ROOM < count(at / ROOM, rank) {
                value(at / ROOM, rank * ROOM + at % ROOM)
            } else {
                -1
            }
        };
        assert!(read(output).into_iter().eq((0..3 * ROOM).map(expected)), "rank {rank}");
    }
}

on_targets!(a_group_of_many_messages_keeps_their_order: cpu, lanes32, gpu, hosts);
fn a_group_of_many_messages_keeps_their_order(target: Target) {
    let rigs = target.rigs(2, 0, None);
    let inputs = [0, 1].map(|rank| words(&rigs[rank], (0..120).map(|at| 1000 * rank as i32 + at)));
    let outputs = [0, 1].map(|rank| words(&rigs[rank], [0; 120]));
    submit(&rigs, |rank| {
        let receives = (0..120).map(|at| {
            Operation::receive(outputs[rank].address() + 4 * at, 1, DataType::I32, 1 - rank)
        });
        receives
            .chain((0..120).map(|at| {
                Operation::send(inputs[rank].address() + 4 * at, 1, DataType::I32, 1 - rank)
            }))
            .collect()
    });
    assert_eq!([read(&outputs[1]), read(&outputs[0])], inputs.each_ref().map(read));
}

on_targets!(bias_is_each_ranks_own: cpu, lanes32, gpu);
fn bias_is_each_ranks_own(target: Target) {
    let rigs = target.rigs(2, 0, None);
    let data = [[1, 2, 3], [10, 20, 30]].map(|it| words(&rigs[it[0] as usize / 10], it));
    let biases = [0, 1].map(|rank| words(&rigs[rank], [100 << rank; 3]));
    submit(&rigs, |rank| {
        let (data, bias) = (data[rank].address(), biases[rank].address());
        vec![Operation::all_reduce_with_bias(data, data, bias, 3, DataType::I32, ReduceOp::Sum)]
    });
    assert_eq!(data.each_ref().map(read), [[111, 122, 133], [211, 222, 233]]);
}

on_targets!(one_thread_drives_all_ranks: cpu, stand_in, gpu);
fn one_thread_drives_all_ranks(target: Target) {
    let rigs = target.rigs(3, 0, None);
    let data: Vec<_> = (0..3).map(|rank| words(&rigs[rank], [rank as i32 + 1, 5])).collect();
    let mut group = Group::new();
    for (rig, data) in rigs.iter().zip(data.iter().map(Buffer::address)) {
        for op in [ReduceOp::Prod, ReduceOp::Sum] {
            group.push(
                &rig.comm,
                Operation::all_reduce(data, data, 2, DataType::I32, op),
                rig.stream.stream(),
            );
        }
    }
    // SAFETY: the buffers outlive the waits.
    unsafe { group.submit() }.unwrap();
    rigs.iter().for_each(|rig| rig.wait().unwrap());
    assert_eq!(data.iter().map(read).collect::<Vec<_>>(), [[18, 375]; 3]);
}

on_targets!(ranks_may_differ_in_placement: cpu, gpu);
fn ranks_may_differ_in_placement(target: Target) {
    let rigs = target.rigs(3, 12 << 20, None);
    for (collective, count) in
        [Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter]
            .into_iter()
            .flat_map(|it| [(it.clone(), 5), (it, 1 << 20)])
    {
        let trial = Trial::new(Shape { collective, ranks: 3, segment_chunks: 1 }, count);
        let run = |rig: &Rig| {
            rig.run_checked(
                &Trial { placement: Placement::ALL[rig.comm.rank() % 2], ..trial.clone() },
                1,
            )
        };
        assert!(
            on_each(&rigs, run).unwrap().iter().all(|it| it.checked > 0 && it.wrong == 0),
            "{trial:?}"
        );
    }
}

on_targets!(split_orders_by_key: cpu, stand_in, gpu);
fn split_orders_by_key(target: Target) {
    let split = |rig: &Rig| {
        let rank = rig.comm.rank();
        rig.comm.split((rank < 4).then_some(rank as u32 % 2), -(rank as i32))
    };
    let mut parts = on_each(&target.rigs(5, 0, None), split).unwrap();
    let places: Vec<_> =
        parts.iter().map(|it| it.as_ref().map(|comm| (comm.rank(), comm.ranks()))).collect();
    assert_eq!(places, [Some((1, 2)), Some((1, 2)), Some((0, 2)), Some((0, 2)), None]);
    let odd = rigs([3, 1].map(|rank| parts[rank].take().unwrap()).into(), 4096, false).unwrap();
    assert_right(
        &odd,
        &[Trial::new(Shape { collective: Collective::AllGather, ranks: 2, segment_chunks: 1 }, 9)],
    );
}

on_targets!(a_long_group_takes_turns_over_the_gpus: stand_in);
fn a_long_group_takes_turns_over_the_gpus(target: Target) {
    // Each call is a launch and an event, so one GPU's calls are more than its queue holds.
    const CALLS: i32 = 600;
    let rigs = target.rigs(2, 0, None);
    let data: Vec<_> = rigs.iter().map(|rig| words(rig, [0, rig.comm.rank() as i32 + 1])).collect();
    let mut group = Group::new();
    for (rig, at) in rigs.iter().zip(data.iter().map(Buffer::address)) {
        let call = Operation::all_reduce(at + 4, at, 1, DataType::I32, ReduceOp::Sum);
        (0..CALLS).for_each(|_| group.push(&rig.comm, call.clone(), rig.stream.stream()));
    }
    // SAFETY: the buffers outlive the waits.
    unsafe { group.submit() }.unwrap();
    rigs.iter().for_each(|rig| rig.wait().unwrap());
    assert_eq!(data.iter().map(read).collect::<Vec<_>>(), [[3, 1], [3, 2]]);
}
