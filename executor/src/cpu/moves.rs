//! One move on the CPU, in the widest vector instructions that this processor has.

use crate::Address;
use msccl_kernels::arithmetic::Number;
use msccl_kernels::records::{OPERAND_FRESH, OPERAND_SUMMED};
use msccl_kernels::with_number;
use msccl_kernels::{DataType, Reduction};
use std::mem::MaybeUninit;

/// Partial results of this size stay in the first-level cache.
const STRETCH_BYTES: usize = 8 << 10;
const VECTOR_ELEMENTS: usize = 32;
/// As in `kernels/device/arithmetic.h`.
const HEADROOM: f32 = 1.0 / 65536.0;
const _: () = assert!(msccl_compiler::limits::RANKS as f32 * HEADROOM <= 0.5);

#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub dtype: DataType,
    pub reduction: Reduction,
    pub scalar: u64,
}

pub(super) struct Move<'a> {
    /// Each with its operand's flags.
    pub sources: &'a [(Address, u8)],
    pub destinations: &'a [Address],
    pub bytes: usize,
    pub completes: bool,
}

/// `target = target op source`.
///
/// # Safety
/// Both hold `bytes`, and are aligned for the type.
pub(crate) unsafe fn accumulate(
    dtype: DataType,
    reduction: Reduction,
    target: Address,
    source: Address,
    bytes: usize,
) {
    let sources = [(target, 0), (source, 0)];
    let reduction = if reduction == Reduction::DividedSum { Reduction::Sum } else { reduction };
    let it = Move { sources: &sources, destinations: &[target], bytes, completes: false };
    // SAFETY: as the caller promises.
    unsafe { it.run(Arithmetic { dtype, reduction, scalar: 0 }) }
}

impl Move<'_> {
    /// # Safety
    /// Every operand holds `bytes`, and overlaps no other unless it is equal to it.
    pub unsafe fn run(&self, arithmetic: Arithmetic) {
        // SAFETY: as the caller promises.
        unsafe {
            match self.sources {
                &[(source, flags)] if !is_scaled(arithmetic.reduction, flags) => {
                    self.spread(source, 0, self.bytes);
                }
                _ => with_number!(arithmetic.dtype, N => self.dispatch::<N>(arithmetic)),
            }
        }
    }

    unsafe fn spread(&self, from: Address, at: usize, bytes: usize) {
        for to in self.destinations.iter().map(|&it| it + at as u64).filter(|&to| to != from) {
            // SAFETY: as for `run`.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        }
    }

    unsafe fn dispatch<N: Number>(&self, arithmetic: Arithmetic) {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
            unsafe fn widest<N: Number>(it: &Move, arithmetic: Arithmetic) {
                // SAFETY: as for `run`.
                unsafe { it.reduce::<N>(arithmetic) }
            }
            #[target_feature(enable = "avx2")]
            unsafe fn wide<N: Number>(it: &Move, arithmetic: Arithmetic) {
                // SAFETY: as for `run`.
                unsafe { it.reduce::<N>(arithmetic) }
            }
            if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
                // SAFETY: as for `run`, and the processor has the instructions.
                return unsafe { widest::<N>(self, arithmetic) };
            } else if is_x86_feature_detected!("avx2") {
                // SAFETY: as above.
                return unsafe { wide::<N>(self, arithmetic) };
            }
        }
        // SAFETY: as for `run`.
        unsafe { self.reduce::<N>(arithmetic) }
    }

    #[inline(always)]
    unsafe fn reduce<N: Number>(&self, arithmetic: Arithmetic) {
        let Arithmetic { reduction: how, scalar, .. } = arithmetic;
        let widens = match how {
            Reduction::Sum | Reduction::ScaledSum | Reduction::SaturatedSum => {
                self.sources.len() > 2
            }
            Reduction::DividedSum => true,
            Reduction::Prod | Reduction::Max | Reduction::Min => false,
        };
        if N::NARROW && widens {
            // SAFETY: as for `run`.
            return unsafe { self.sum_in_f32::<N>(arithmetic) };
        }
        let mut stretches = MaybeUninit::<[[u64; STRETCH_BYTES / 8]; 2]>::uninit();
        let partial = stretches.as_mut_ptr() as Address;
        let (factor, last) = (N::truncate(scalar), self.sources.len() - 1);
        for at in (0..self.bytes).step_by(STRETCH_BYTES) {
            let bytes = STRETCH_BYTES.min(self.bytes - at);
            let mut sum = 0;
            // SAFETY: as for `run`; a stretch is written before it is read.
            unsafe {
                for (index, &(source, flags)) in self.sources.iter().enumerate() {
                    let mut term = source + at as u64;
                    if is_scaled(how, flags) {
                        let scaled = partial + (index.min(1) * STRETCH_BYTES) as u64;
                        term = zip::<N>(scaled, term, term, bytes, |a, _| N::multiply(a, factor));
                    }
                    // An earlier result could overwrite a source that is still to be read.
                    let to = if index == last { self.destinations[0] + at as u64 } else { partial };
                    sum = match how {
                        _ if index == 0 => term,
                        Reduction::Prod => zip::<N>(to, sum, term, bytes, N::multiply),
                        Reduction::Max => zip::<N>(to, sum, term, bytes, N::most),
                        Reduction::Min => zip::<N>(to, sum, term, bytes, N::least),
                        Reduction::SaturatedSum => {
                            zip::<N>(to, sum, term, bytes, N::add_saturating)
                        }
                        _ => zip::<N>(to, sum, term, bytes, N::add),
                    };
                }
                if self.completes && how == Reduction::DividedSum {
                    zip::<N>(sum, sum, sum, bytes, |a, _| N::divide(a, scalar as u32));
                }
                self.spread(sum, at, bytes);
            }
        }
    }

    /// Rounds once, as `Arithmetic::take` in `kernels/device/arithmetic.h` does.
    #[inline(always)]
    unsafe fn sum_in_f32<N: Number>(
        &self,
        Arithmetic { dtype, reduction: how, scalar }: Arithmetic,
    ) {
        const STRETCH: usize = STRETCH_BYTES / size_of::<f32>();
        let (size, factor, ranks) = (size_of::<N::Bits>(), N::truncate(scalar), scalar as f32);
        let averages = matches!(how, Reduction::DividedSum | Reduction::SaturatedSum);
        let unit = if averages { HEADROOM } else { 1.0 };
        let divisor = if how == Reduction::DividedSum { ranks * unit } else { unit };
        // fp8 saturates when it is rounded, so any larger bound serves it.
        let largest =
            f32::from_bits(if dtype == DataType::F16 { 0x477f_e000 } else { 0x7f7f_0000 });
        let mut totals = [0f32; STRETCH];
        for at in (0..self.bytes).step_by(STRETCH * size) {
            let totals = &mut totals[..STRETCH.min((self.bytes - at) / size)];
            totals.fill(-0.0);
            for &(source, flags) in self.sources {
                let terms = (source + at as u64) as *const N::Bits;
                // SAFETY: as for `run`.
                let terms = unsafe { std::slice::from_raw_parts(terms, totals.len()) };
                let pairs = totals.iter_mut().zip(terms);
                if is_scaled(how, flags) {
                    let product = |it| N::value(N::multiply(it, factor)) as f32;
                    pairs.for_each(|(sum, &it)| *sum += product(it) * unit);
                } else {
                    let divided = how == Reduction::DividedSum && flags & OPERAND_SUMMED != 0;
                    let weight = if divided { divisor } else { unit };
                    pairs.for_each(|(sum, &it)| *sum += N::value(it) as f32 * weight);
                }
            }
            if averages {
                for sum in totals.iter_mut() {
                    let average = *sum / divisor;
                    *sum = if sum.is_finite() { average.clamp(-largest, largest) } else { average };
                }
            }
            let first = self.destinations[0] + at as u64;
            // SAFETY: as for `run`; every source of the stretch has been read.
            unsafe {
                let results = std::slice::from_raw_parts_mut(first as *mut N::Bits, totals.len());
                results
                    .iter_mut()
                    .zip(&*totals)
                    .for_each(|(to, &sum)| *to = N::nearest(sum.into()));
                self.spread(first, at, totals.len() * size);
            }
        }
    }
}

fn is_scaled(how: Reduction, operand_flags: u8) -> bool {
    how.scales() && operand_flags & OPERAND_FRESH != 0
}

/// Gives `to`, which may be `a` or `b`. Whole arrays are read before one is written, which lets the
/// compiler use vectors in spite of that.
#[inline(always)]
unsafe fn zip<N: Number>(
    to: Address,
    a: Address,
    b: Address,
    bytes: usize,
    op: impl Fn(N::Bits, N::Bits) -> N::Bits,
) -> Address {
    let (out, a, b) = (to as *mut N::Bits, a as *const N::Bits, b as *const N::Bits);
    let count = bytes / size_of::<N::Bits>();
    // SAFETY: all three hold `count` aligned elements.
    unsafe {
        for at in (0..count / VECTOR_ELEMENTS).map(|vector| vector * VECTOR_ELEMENTS) {
            let mut x: [N::Bits; VECTOR_ELEMENTS] = a.add(at).cast::<[_; VECTOR_ELEMENTS]>().read();
            let y: [N::Bits; VECTOR_ELEMENTS] = b.add(at).cast::<[_; VECTOR_ELEMENTS]>().read();
            for lane in 0..VECTOR_ELEMENTS {
                x[lane] = op(x[lane], y[lane]);
            }
            out.add(at).cast::<[_; VECTOR_ELEMENTS]>().write(x);
            // Or the compiler makes its vectors across these arrays, with gathers and scatters.
            std::hint::black_box(());
        }
        for at in count - count % VECTOR_ELEMENTS..count {
            out.add(at).write(op(a.add(at).read(), b.add(at).read()));
        }
    }
    to
}
