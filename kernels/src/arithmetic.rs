//! Arithmetic on elements. `kernels/device/numbers.h` states the rules, and must give the same bits.

use crate::{DataType, Fp8Flavour, Reduction};

pub trait Number {
    type Bits: bytemuck::Pod + Into<u64>;
    /// As [`DataType::is_narrow_float`].
    const NARROW: bool = false;
    fn add(a: Self::Bits, b: Self::Bits) -> Self::Bits;
    /// Where the sum of two finite floats would be infinite, it gives the nearest finite one.
    fn add_saturating(a: Self::Bits, b: Self::Bits) -> Self::Bits {
        Self::add(a, b)
    }
    fn multiply(a: Self::Bits, b: Self::Bits) -> Self::Bits;
    fn least(a: Self::Bits, b: Self::Bits) -> Self::Bits;
    fn most(a: Self::Bits, b: Self::Bits) -> Self::Bits;
    fn divide(a: Self::Bits, divisor: u32) -> Self::Bits;
    fn nearest(value: f64) -> Self::Bits;
    fn value(bits: Self::Bits) -> f64;

    fn truncate(word: u64) -> Self::Bits {
        bytemuck::pod_read_unaligned(&word.to_le_bytes()[..size_of::<Self::Bits>()])
    }
}

macro_rules! integers {
    ($($name:ident: $bits:ty as $value:ty, divided as $wide:ty;)*) => {$(
        pub struct $name;

        #[allow(clippy::unnecessary_cast)]
        impl Number for $name {
            type Bits = $bits;
            #[inline(always)]
            fn add(a: $bits, b: $bits) -> $bits { a.wrapping_add(b) }
            #[inline(always)]
            fn multiply(a: $bits, b: $bits) -> $bits { a.wrapping_mul(b) }
            #[inline(always)]
            fn least(a: $bits, b: $bits) -> $bits { (a as $value).min(b as $value) as $bits }
            #[inline(always)]
            fn most(a: $bits, b: $bits) -> $bits { (a as $value).max(b as $value) as $bits }
            fn divide(a: $bits, divisor: u32) -> $bits { (a as $value as $wide / divisor as $wide) as $bits }
            fn nearest(value: f64) -> $bits { value as $value as $bits }
            fn value(bits: $bits) -> f64 { bits as $value as f64 }
        }
    )*};
}

integers! {
    I8: u8 as i8, divided as i32;
    U8: u8 as u8, divided as u32;
    I32: u32 as i32, divided as i32;
    U32: u32 as u32, divided as u32;
    I64: u64 as i64, divided as i64;
    U64: u64 as u64, divided as u64;
}

macro_rules! floats {
    ($($name:ident: $bits:ty as $wide:ty, $decode:expr, $encode:expr $(, NaN $nan:literal)?;)*) => {$(
        pub struct $name;

        impl $name {
            #[inline(always)]
            fn encode(value: $wide) -> $bits {
                if value.is_nan() { [$($nan,)? <$bits>::MAX >> 1][0] } else { $encode(value) }
            }

            #[inline(always)]
            fn extreme(a: $bits, b: $bits, least: bool) -> $bits {
                let (x, y): ($wide, $wide) = ($decode(a), $decode(b));
                if x.is_nan() {
                    if y.is_nan() { Self::encode(y) } else { b }
                } else if x == y {
                    if least { a | b } else { a & b }
                } else if (least && y < x) || (!least && y > x) {
                    b
                } else {
                    a
                }
            }
        }

        #[allow(clippy::unnecessary_cast)]
        impl Number for $name {
            type Bits = $bits;
            const NARROW: bool = size_of::<$bits>() < size_of::<f32>();
            #[inline(always)]
            fn add(a: $bits, b: $bits) -> $bits { Self::encode($decode(a) + $decode(b)) }
            #[inline(always)]
            fn add_saturating(a: $bits, b: $bits) -> $bits {
                let (sum, is_finite) = (Self::add(a, b), |bits| $decode(bits).is_finite());
                // The largest finite value's bits are those of infinity, less one.
                sum - <$bits>::from(!is_finite(sum) & is_finite(a) & is_finite(b))
            }
            #[inline(always)]
            fn multiply(a: $bits, b: $bits) -> $bits { Self::encode($decode(a) * $decode(b)) }
            #[inline(always)]
            fn least(a: $bits, b: $bits) -> $bits { Self::extreme(a, b, true) }
            #[inline(always)]
            fn most(a: $bits, b: $bits) -> $bits { Self::extreme(a, b, false) }
            fn divide(a: $bits, _: u32) -> $bits { a }
            #[inline(always)]
            fn nearest(value: f64) -> $bits { Self::encode(value as $wide) }
            #[inline(always)]
            fn value(bits: $bits) -> f64 { $decode(bits) as f64 }
        }
    )*};
}

floats! {
    F64: u64 as f64, f64::from_bits, f64::to_bits;
    F32: u32 as f32, f32::from_bits, f32::to_bits;
    F16: u16 as f32, decode_half, encode_half;
    Bf16: u16 as f32, decode_brain, encode_brain;
    F8E4M3Ocp: u8 as f32, decode_byte::<3, false>, encode_byte::<3, false>;
    F8E5M2Ocp: u8 as f32, decode_byte::<2, false>, encode_byte::<2, false>;
    F8E4M3Fnuz: u8 as f32, decode_byte::<3, true>, encode_byte::<3, true>, NaN 0x80;
    F8E5M2Fnuz: u8 as f32, decode_byte::<2, true>, encode_byte::<2, true>, NaN 0x80;
}

fn decode_half(bits: u16) -> f32 {
    half::f16::from_bits(bits).to_f32()
}

fn encode_half(value: f32) -> u16 {
    half::f16::from_f32(value).to_bits()
}

#[inline(always)]
fn decode_brain(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn encode_brain(value: f32) -> u16 {
    half::bf16::from_f32(value).to_bits()
}

/// The exponent of the least normal number, and the bits of the largest finite one.
const fn byte_format(mantissa: i32, fnuz: bool) -> (i32, u8) {
    match (mantissa, fnuz) {
        (3, false) => (-6, 0x7e),
        (3, true) => (-7, 0x7f),
        (_, false) => (-14, 0x7b),
        (_, true) => (-15, 0x7f),
    }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

fn decode_byte<const MANTISSA: i32, const FNUZ: bool>(bits: u8) -> f32 {
    let (least_exponent, largest) = byte_format(MANTISSA, FNUZ);
    let magnitude = bits & 0x7f;
    let octave = (i32::from(magnitude >> MANTISSA) - 1).max(0);
    let steps = i32::from(magnitude) - (octave << MANTISSA);
    let value = match magnitude {
        0x7c if MANTISSA == 2 && !FNUZ => f32::INFINITY,
        _ if magnitude > largest || (FNUZ && bits == 0x80) => f32::NAN,
        _ => steps as f32 * power_of_two(least_exponent + octave - MANTISSA),
    };
    if bits & 0x80 == 0 { value } else { -value }
}

fn encode_byte<const MANTISSA: i32, const FNUZ: bool>(value: f32) -> u8 {
    let (least_exponent, largest) = byte_format(MANTISSA, FNUZ);
    let magnitude = value.abs().min(decode_byte::<MANTISSA, FNUZ>(largest));
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(least_exponent);
    let steps = (magnitude * power_of_two(MANTISSA - exponent)).round_ties_even() as i32;
    let bits = (((exponent - least_exponent) << MANTISSA) + steps) as u8;
    bits | u8::from(value.is_sign_negative() && !(FNUZ && bits == 0)) << 7
}

/// Evaluates `$body` with `$number` as the [`Number`] of a type from [`DataType::in_flavour`].
#[macro_export]
macro_rules! with_number {
    ($dtype:expr, $number:ident => $body:expr) => {
        with_number!($dtype, $number => $body,
            I8 U8 I32 U32 I64 U64 F16 F32 F64 Bf16 F8E4M3Ocp F8E5M2Ocp F8E4M3Fnuz F8E5M2Fnuz)
    };
    ($dtype:expr, $number:ident => $body:expr, $($name:ident)*) => {
        match $dtype {
            $($crate::DataType::$name => {
                type $number = $crate::arithmetic::$name;
                $body
            })*
            other => unreachable!("{other} has no arithmetic"),
        }
    };
}

/// The bits of the element that is nearest to `value`.
#[allow(clippy::useless_conversion, reason = "only some types' bits are 64 wide")]
pub fn nearest(dtype: DataType, fp8: Fp8Flavour, value: f64) -> u64 {
    with_number!(dtype.in_flavour(fp8), N => N::nearest(value).into())
}

#[inline(always)]
pub fn reduce<N: Number>(how: Reduction, a: N::Bits, b: N::Bits) -> N::Bits {
    match how {
        Reduction::Sum | Reduction::ScaledSum | Reduction::DividedSum => N::add(a, b),
        Reduction::SaturatedSum => N::add_saturating(a, b),
        Reduction::Prod => N::multiply(a, b),
        Reduction::Max => N::most(a, b),
        Reduction::Min => N::least(a, b),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_values_of_its_standard() {
        for (bits, value) in
            [(0x01, 2f64.powi(-9)), (0x08, 2f64.powi(-6)), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)]
        {
            assert_eq!((F8E4M3Ocp::value(bits), F8E4M3Ocp::nearest(value)), (value, bits));
        }
        for (bits, value) in [(0x01, 2f64.powi(-16)), (0x3c, 1.0), (0x7b, 57344.0), (0xc2, -3.0)] {
            assert_eq!((F8E5M2Ocp::value(bits), F8E5M2Ocp::nearest(value)), (value, bits));
        }
        assert!(F8E4M3Ocp::value(0x7f).is_nan() && F8E5M2Ocp::value(0x7d).is_nan());
        assert_eq!(F8E5M2Ocp::value(0xfc), f64::NEG_INFINITY);
    }

    #[test]
    fn fp8_rounds_to_even_and_saturates() {
        let rounded = [17.0, 19.0, 1000.0, -1e9].map(|it| F8E4M3Ocp::value(F8E4M3Ocp::nearest(it)));
        assert_eq!(rounded, [16.0, 20.0, 448.0, -448.0]);
    }

    #[test]
    fn min_and_max_pass_over_nan_and_order_the_zeros() {
        let [nan, one, zero, negative_zero] = [-f32::NAN, 1.0, 0.0, -0.0].map(f32::to_bits);
        for (a, b, least, most) in
            [(nan, one, one, one), (zero, negative_zero, negative_zero, zero)]
        {
            assert_eq!(
                [F32::least(a, b), F32::least(b, a), F32::most(a, b), F32::most(b, a)],
                [least, least, most, most]
            );
        }
    }

    #[test]
    fn signed_integers_divide_towards_zero() {
        assert_eq!(
            (I8::divide(-7i8 as u8, 2) as i8, U8::divide(249, 2), I8::divide(100, 300)),
            (-3, 124, 0)
        );
    }
}
