//! Every type with every op.

use super::*;
use msccl_executor::{DataType, ReduceOp, Scalar};
use msccl_kernels::{KernelSpec, Reduction};

const OPS: [ReduceOp; 6] = [
    ReduceOp::Sum,
    ReduceOp::Prod,
    ReduceOp::Max,
    ReduceOp::Min,
    ReduceOp::Avg,
    ReduceOp::PreMulSum(Scalar::Bits(0)),
];

/// Each pair is a kernel to compile, so the stand-in takes each format and each op only once.
fn pairs(target: Target) -> Vec<(DataType, ReduceOp)> {
    use DataType::*;
    if target.is_emulated() {
        return vec![
            (F8E4M3, OPS[0]),
            (F8E5M2Fnuz, OPS[1]),
            (F16, OPS[2]),
            (F64, OPS[3]),
            (I8, OPS[4]),
            (Bf16, OPS[5]),
        ];
    }
    DataType::ALL.iter().flat_map(|&dtype| OPS.map(|op| (dtype, op))).collect()
}

/// The CPU's outputs for the numbers that `trial` means on the device of `rigs`.
fn outputs_on_cpu(cpu: &[Rig], rigs: &[Rig], trial: &Trial) -> Vec<Vec<u8>> {
    let dtype = trial.dtype.in_flavour(rigs[0].comm.device().fp8());
    outputs_of_noise(cpu, &Trial { dtype, ..trial.clone() })
}

fn compile_side_by_side(device: &Device) {
    std::thread::scope(|scope| {
        for &dtype in DataType::ALL.iter().filter(|it| it.is_fixed()) {
            let divided =
                Some(ReduceOp::Avg.reduction(dtype)).filter(|&it| it == Reduction::DividedSum);
            let combines = [
                Reduction::Sum,
                Reduction::Prod,
                Reduction::Max,
                Reduction::Min,
                Reduction::ScaledSum,
            ]
            .into_iter()
            .chain(divided.or(Some(Reduction::SaturatedSum)));
            scope.spawn(move || {
                let gpu = device.driver().gpu().unwrap();
                combines.for_each(|it| _ = gpu.compile(&KernelSpec::new(dtype, it)).unwrap())
            });
        }
    });
}

on_targets!(every_type_and_op: cpu, lanes32, gpu);
fn every_type_and_op(target: Target) {
    if target == Target::Gpu {
        compile_side_by_side(&target.devices(1)[0]);
    }
    let mut trials = Vec::new();
    for algorithm in ["allreduce_ring", "reducescatter_direct"].map(|name| builtin(name, 3)) {
        trials.extend(pairs(target).into_iter().map(|(dtype, op)| Trial {
            dtype,
            op,
            ..Trial::of(&algorithm, 211)
        }));
    }
    for way in target.ways() {
        // The direct form takes no scalar that differs between ranks.
        let mut trials = trials.clone();
        trials.retain(|trial| way.0 != Form::Direct || !matches!(trial.op, ReduceOp::PreMulSum(_)));
        assert_right(&target.rigs(3, 1 << 16, Some(way)), &trials);
    }
}

on_targets!(random_bits_give_the_bits_of_the_cpu: lanes32, gpu);
fn random_bits_give_the_bits_of_the_cpu(target: Target) {
    if target == Target::Gpu {
        compile_side_by_side(&target.devices(1)[0]);
    }
    let algorithm = builtin("allreduce_allpairs", 3);
    let cpu = Target::Cpu.rigs(3, 4 << 20, None);
    for protocol in [Protocol::Simple, Protocol::Ll] {
        let rigs = target.rigs(3, 4 << 20, Some((Form::Staged, protocol)));
        for (dtype, op) in pairs(target) {
            let count =
                if target == Target::Gpu || protocol == Protocol::Simple { 300_007 } else { 1009 };
            let trial = Trial { dtype, op, ..Trial::of(&algorithm, count) };
            assert!(
                outputs_of_noise(&rigs, &trial) == outputs_on_cpu(&cpu, &rigs, &trial),
                "{dtype} {op:?} {protocol}"
            );
        }
    }
}

on_targets!(the_general_module_gives_the_bits_of_the_cpu: lanes32, gpu);
fn the_general_module_gives_the_bits_of_the_cpu(target: Target) {
    let (algorithm, cpu) = (builtin("allreduce_allpairs", 3), Target::Cpu.rigs(3, 1 << 16, None));
    for way in target.ways().into_iter().filter(|way| way.0 == Form::Staged) {
        let options = changed(target.options(Some(way)), |it| {
            it.specialise = msccl_executor::internal::Specialise::Never
        });
        let rigs = target.rigs_with(3, 1 << 16, &options);
        for (turn, (dtype, op)) in pairs(Target::Cpu).into_iter().enumerate() {
            let trial = Trial { dtype, op, offset: turn % 4, ..Trial::of(&algorithm, 601) };
            assert!(
                outputs_of_noise(&rigs, &trial) == outputs_on_cpu(&cpu, &rigs, &trial),
                "{dtype} {op:?} {way:?}"
            );
        }
    }
}
