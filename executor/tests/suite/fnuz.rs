//! FNUZ fp8, against the definition of its two formats.

use super::*;
use msccl_executor::{DataType, ReduceOp};

const NAN: u8 = 0x80;

/// The bias is half the exponent's range; no exponent is reserved; negative zero is the NaN.
fn value(dtype: DataType, bits: u8) -> f64 {
    let mantissa_bits = if dtype == DataType::F8E4M3Fnuz { 3 } else { 2 };
    let (bias, steps) = (1 << (6 - mantissa_bits), 1 << mantissa_bits);
    let (exponent, mantissa) = (i32::from(bits & 0x7f) / steps, i32::from(bits) % steps);
    let significand = f64::from(mantissa) / f64::from(steps) + f64::from(exponent.min(1));
    let magnitude = significand * 2f64.powi(exponent.max(1) - bias);
    match bits {
        NAN => f64::NAN,
        ..NAN => magnitude,
        _ => -magnitude,
    }
}

/// By search: ties go to an even mantissa, and what is too large to the largest number.
fn nearest(values: &[f64], wanted: f64) -> u8 {
    let distance = |bits: u8| ((values[usize::from(bits)] - wanted.abs()).abs(), bits % 2);
    let closer = |a: u8, b: u8| if distance(b) < distance(a) { b } else { a };
    match (0..NAN).fold(0, closer) {
        _ if wanted.is_nan() => NAN,
        magnitude if magnitude != 0 && wanted < 0.0 => magnitude | 0x80,
        magnitude => magnitude,
    }
}

#[test]
fn the_formats_have_their_published_ranges() {
    let range = |dtype| [0x01, 0x40, 0x7f].map(|bits| value(dtype, bits));
    assert_eq!(range(DataType::F8E4M3Fnuz), [2f64.powi(-10), 1.0, 240.0]);
    assert_eq!(range(DataType::F8E5M2Fnuz), [2f64.powi(-17), 1.0, 57344.0]);
}

on_targets!(every_pair_of_bytes_gives_the_nearest_value: cpu, lanes32, lanes64, gpu);
fn every_pair_of_bytes_gives_the_nearest_value(target: Target) {
    let mut options = target.options(Some((Form::Staged, Protocol::Simple)));
    // Each type and op is a kernel to compile, so one emulated GPU does that for all.
    if matches!(target, Target::Lanes32 | Target::StandIn) {
        options.specialise = msccl_executor::internal::Specialise::Never;
    }
    let rigs = target.rigs_with(2, 1 << 16, &options);
    let pairs = || (0..=u16::MAX).map(u16::to_le_bytes);
    let cases = [
        (DataType::F8E4M3Fnuz, DataType::F8E4M3, ReduceOp::Avg),
        (DataType::F8E5M2Fnuz, DataType::F8E5M2, ReduceOp::Prod),
    ];
    for (dtype, own, op) in cases {
        let values: Vec<_> = (0..=u8::MAX).map(|bits| value(dtype, bits)).collect();
        let of = |bits: u8| values[usize::from(bits)];
        let results_as = |dtype| {
            let trial = Trial { dtype, op, ..Trial::of(&builtin("allreduce_oneshot", 2), 1 << 16) };
            outputs_of(&rigs, &trial, |rank, input| {
                input.iter_mut().zip(pairs()).for_each(|(element, pair)| *element = pair[rank])
            })
        };
        let results = results_as(dtype);
        for ([a, b], &found) in pairs().zip(&results[0]) {
            let exact = match op {
                ReduceOp::Avg => (of(a) + of(b)) / 2.0,
                _ => of(a) * of(b),
            };
            assert_eq!(found, nearest(&values, exact), "the {dtype} {op:?} of {a:#x} and {b:#x}");
        }
        let is_native = rigs[0].comm.device().fp8() == Fnuz;
        assert_eq!(results_as(own) == results, is_native, "{own} is the device's own format");
    }
}

/// The host encodes the factor, and the checker the data, so both must follow the device's flavour.
#[test]
fn a_checked_average_is_right() {
    let rigs = Target::Lanes64.rigs(2, 1 << 16, Some((Form::Staged, Protocol::Simple)));
    let trial = Trial::of(&builtin("allreduce_oneshot", 2), 1009);
    assert_right(&rigs, &[Trial { dtype: DataType::F8E4M3, op: ReduceOp::Avg, ..trial }]);
}
