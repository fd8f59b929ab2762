//! gfx942's fp8, against the definition of its two formats.

use super::*;
use msccl_executor::{DataType, ReduceOp};
use msccl_kernels::arithmetic::Number;
use msccl_kernels::with_number;

const NAN: u8 = 0x80;

/// The bias is half the exponent's range; no exponent is reserved; negative zero is the NaN.
fn value(dtype: DataType, bits: u8) -> f64 {
    let mantissa_bits = if dtype == DataType::F8E4M3 { 3 } else { 2 };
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
    assert_eq!(range(DataType::F8E4M3), [2f64.powi(-10), 1.0, 240.0]);
    assert_eq!(range(DataType::F8E5M2), [2f64.powi(-17), 1.0, 57344.0]);
}

fn rigs() -> Vec<Rig> {
    Target::Lanes64.rigs(2, 1 << 16, Some((Form::Staged, Protocol::Simple)))
}

#[test]
fn every_pair_of_bytes_gives_the_nearest_value() {
    let rigs = rigs();
    let pairs = || (0..=u16::MAX).map(u16::to_le_bytes);
    for (dtype, op) in [(DataType::F8E4M3, ReduceOp::Avg), (DataType::F8E5M2, ReduceOp::Prod)] {
        let values: Vec<_> = (0..=u8::MAX).map(|bits| value(dtype, bits)).collect();
        let of = |bits: u8| values[usize::from(bits)];
        let trial = Trial { dtype, op, ..Trial::of(&builtin("allreduce_oneshot", 2), 1 << 16) };
        let outputs = outputs_of(&rigs, &trial, |rank, input| {
            input.iter_mut().zip(pairs()).for_each(|(element, pair)| *element = pair[rank])
        });
        for ([a, b], &found) in pairs().zip(&outputs[0]) {
            let exact = match op {
                ReduceOp::Avg => (of(a) + of(b)) / 2.0,
                _ => of(a) * of(b),
            };
            let expected = nearest(&values, exact);
            assert_eq!(found, expected, "the kernel's {dtype} {op:?} of {a:#x} and {b:#x}");
            let host = with_number!(dtype, in Fnuz, N => bytemuck::bytes_of(&N::nearest(exact))[0]);
            assert_eq!(host, expected, "the host's {dtype} for {exact}");
        }
    }
}

/// The host encodes the factor, and the checker the data, so both must follow the device's flavour.
#[test]
fn a_checked_average_is_right() {
    let trial = Trial::of(&builtin("allreduce_oneshot", 2), 1009);
    assert_right(&rigs(), &[Trial { dtype: DataType::F8E4M3, op: ReduceOp::Avg, ..trial }]);
}
