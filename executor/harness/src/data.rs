//! Inputs that differ by rank, position and call, and whose result is the same in any order of
//! reduction, so that it can be checked to the bit without knowing the schedule.

use super::{Findings, Trial};
use msccl_compiler::{Collective, Rank, Slot};
use msccl_devices::DeviceInternals;
use msccl_executor::{DataType, ReduceOp, Scalar};
use msccl_kernels::arithmetic::{Number, nearest, reduce};
use msccl_kernels::with_number;
use msccl_kernels::{Fp8Flavour, Reduction};

/// The trial's op as `rank` gives it.
pub(super) fn op_on(trial: &Trial, rank: usize, fp8: Fp8Flavour) -> ReduceOp {
    match trial.op {
        ReduceOp::PreMulSum(_) => {
            ReduceOp::PreMulSum(Scalar::Bits(nearest(trial.dtype, fp8, (rank % 3 + 1) as f64)))
        }
        op => op,
    }
}

/// Of the output: where it starts, its length, and where its terms start on which ranks.
type Run = (usize, usize, Vec<(usize, usize)>);

pub struct Data<'a> {
    trial: &'a Trial,
    salt: u64,
    fp8: Fp8Flavour,
}

fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    word = (word ^ word >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word ^ word >> 32
}

impl<'a> Data<'a> {
    pub fn new(trial: &'a Trial, salt: u64) -> Self {
        Data { trial, salt: mix(salt + 1), fp8: Fp8Flavour::Ocp }
    }

    /// With fp8 as `device` has it.
    pub fn on(self, device: &msccl_executor::Device) -> Self {
        Data { fp8: device.fp8(), ..self }
    }

    pub fn input(&self, rank: usize) -> Vec<u8> {
        with_number!(self.trial.dtype.in_flavour(self.fp8), N => {
            let elements: Vec<_> = (0..self.trial.lengths(rank).0).map(|index| self.element::<N>(rank, index)).collect();
            bytemuck::cast_slice(&elements).to_vec()
        })
    }

    /// A custom collective without a postcondition has nothing checked.
    pub fn check(&self, rank: usize, output: &[u8]) -> Findings {
        with_number!(self.trial.dtype.in_flavour(self.fp8), N => self.check_as::<N>(rank, output))
    }

    fn element<N: Number>(&self, rank: usize, index: usize) -> N::Bits {
        let Trial { dtype, op, ref shape, .. } = *self.trial;
        let noise = mix(self.salt ^ (index as u64) << 12 ^ rank as u64);
        if !dtype.is_float() || !self.trial.kind().reduces() {
            return N::truncate(noise | u64::from(op == ReduceOp::Prod));
        }
        let whole = (noise % 255) as f64 - 127.0;
        let wide = matches!(dtype, DataType::F32 | DataType::F64);
        let turn = (mix(self.salt ^ index as u64) as u32 as usize + rank) % shape.ranks;
        match op {
            ReduceOp::Max | ReduceOp::Min => N::nearest(whole),
            ReduceOp::Sum | ReduceOp::PreMulSum(_) if wide => N::nearest(whole),
            // Each partial average is rounded, so only one term gives one result in any order.
            ReduceOp::Avg if !wide => N::nearest(if turn == 0 { whole / 16.0 } else { -0.0 }),
            // With rounding, only two terms give one result in any order: two ranks take turns.
            _ if turn < 2 => N::nearest(whole / 16.0),
            _ => N::nearest(if op == ReduceOp::Prod { 1.0 } else { 0.0 }),
        }
    }

    fn runs(&self, rank: usize) -> Vec<Run> {
        let (shape, count) = (&self.trial.shape, self.trial.count);
        let chunks = shape.segment_chunks as usize;
        let start = |slot: &Slot| (slot.rank.index(), slot.offset as usize * count / chunks);
        let rank = Rank::new(rank);
        let Collective::Custom(custom) = &shape.collective else {
            let segments = (0..shape.output_chunks(rank)).step_by(chunks).enumerate();
            let terms = |chunk| shape.contributions(rank, chunk).map(|it| start(&it)).collect();
            return segments
                .map(|(segment, chunk)| (segment * count, count, terms(chunk)))
                .collect();
        };
        let expected = custom.postcondition.iter().flatten().filter(|(slot, _)| slot.rank == rank);
        let run = |(slot, terms): &(Slot, Vec<Slot>)| {
            (
                start(slot).1,
                start(&slot.plus(1)).1 - start(slot).1,
                terms.iter().map(start).collect(),
            )
        };
        expected.map(run).collect()
    }

    fn check_as<N: Number>(&self, rank: usize, output: &[u8]) -> Findings {
        let Trial { dtype, ref shape, .. } = *self.trial;
        let op = if self.trial.kind().reduces() { self.trial.op } else { ReduceOp::Sum };
        let how = match op {
            ReduceOp::Prod => Reduction::Prod,
            ReduceOp::Max => Reduction::Max,
            ReduceOp::Min => Reduction::Min,
            _ => Reduction::Sum,
        };
        let factor = |rank| match (op, op_on(self.trial, rank, self.fp8)) {
            (ReduceOp::Avg, _) if dtype.is_float() && !N::NARROW => {
                Some(N::nearest(1.0 / shape.ranks as f64))
            }
            (ReduceOp::PreMulSum(_), ReduceOp::PreMulSum(Scalar::Bits(bits))) => {
                Some(N::truncate(bits))
            }
            _ => None,
        };
        let factors: Vec<_> = (0..shape.ranks).map(factor).collect();
        let mut findings = Findings::default();
        for (start, length, terms) in self.runs(rank) {
            for offset in 0..length {
                let values = terms.iter().map(|&(rank, start)| {
                    let value = self.element::<N>(rank, start + offset);
                    factors[rank].map_or(value, |factor| N::multiply(value, factor))
                });
                let Some(sum) = values.reduce(|a, b| reduce::<N>(how, a, b)) else { continue };
                let expected = match op {
                    ReduceOp::Avg if N::NARROW => N::nearest(N::value(sum) / shape.ranks as f64),
                    ReduceOp::Avg => N::divide(sum, shape.ranks as u32),
                    _ => sum,
                };
                let index = start + offset;
                let found: N::Bits =
                    bytemuck::pod_read_unaligned(&output[index * dtype.size()..][..dtype.size()]);
                findings.checked += 1;
                if found.into() != expected.into() {
                    findings.wrong += 1;
                    let (found, expected) = (N::value(found), N::value(expected));
                    findings.first.get_or_insert_with(|| {
                        format!("rank {rank} element {index} is {found}, not {expected}")
                    });
                }
            }
        }
        findings
    }
}
