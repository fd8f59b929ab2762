//! The time of a schedule on a large machine, from its programs for three small ones.
//!
//! A time is no smooth function of the ranks: tiles shrink as messages share the staging memory, and
//! the cache stops holding a call. The counts behind it are smooth. So the [`Outline`] is carried on
//! first, and gives the large machine's tiles and rates. Each small program is then timed at that
//! pace, and the parts of those times are carried on too. That is exact for parts of the forms
//! a + b log n + c n and a + b n + c n log n.

use crate::Estimate;
use crate::estimate::Parts;
use crate::pace::Pace;
use crate::workload::{Chunks, Outline};
use msccl_wiring::Footprint;
use serde::{Deserialize, Serialize};

/// If a rank's traffic grows by more than this at a doubling, it grows faster than the ranks do.
const LINEAR_GROWTH: f32 = 2.15;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extrapolation {
    small: [Estimate; 3],
    growth: Growth,
    outline: Outline,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Growth {
    /// The large machine's size over that of the last small one.
    scale: f64,
    superlinear: bool,
}

impl Extrapolation {
    /// Each of the `small` machines is twice the one before, and the large one `scale` times the last.
    pub fn new(small: [Estimate; 3], scale: f64) -> Self {
        let outlines = small.each_ref().map(|it| it.outline);
        let [.., before, last] = outlines.map(|it| it.traffic.plain + it.traffic.messages);
        let growth = Growth { scale, superlinear: last > before * LINEAR_GROWTH };
        let grown = |count: fn(&Outline) -> f64| growth.carry_on(outlines.each_ref().map(count));
        let reserved = |count: fn(&Footprint) -> u32| {
            growth.carry_on(outlines.map(|it| count(&it.footprint).into())).ceil() as u32
        };
        let outline = Outline {
            footprint: Footprint {
                slots: reserved(|it| it.slots),
                steps: reserved(|it| it.steps),
                width: reserved(|it| it.width),
                operands: reserved(|it| it.operands),
                buffer_chunks: reserved(|it| it.buffer_chunks),
                block_entries: reserved(|it| it.block_entries),
                ..outlines[2].footprint
            },
            machine: outlines[2].machine.with_more_hosts(scale),
            loop_chunks: grown(|it| it.loop_chunks),
            steps: grown(|it| it.steps),
            hops: grown(|it| it.hops),
            fences: grown(|it| it.fences),
            buffers: grown(|it| it.buffers),
            ends: grown(|it| it.ends),
            traffic: Chunks {
                plain: grown(|it| it.traffic.plain.into()) as f32,
                messages: grown(|it| it.traffic.messages.into()) as f32,
            },
            ..outlines[2]
        };
        Extrapolation { small, growth, outline }
    }

    /// As [`Estimate::fits`].
    pub fn fits(&self) -> bool {
        self.outline.fits(&self.small[2].parameters)
    }

    /// As [`Estimate::time_us`].
    pub fn time_us(&self, bytes: u64) -> f64 {
        let parameters = &self.small[2].parameters;
        let pace = Pace::new(&self.outline, parameters, bytes, None);
        // A call has the same multiprocessors on every machine, whichever blocks its work is cut in.
        let parts = self.small.each_ref().map(|small| {
            let blocks = small.outline.footprint.blocks;
            let footprint = Footprint { blocks, ..self.outline.footprint };
            let outline = Outline { footprint, ..self.outline };
            small.parts(&Pace::new(&outline, parameters, bytes, Some(pace.tiles as u64)))
        });
        let grown = |part: fn(&Parts) -> f64| self.growth.carry_on(parts.each_ref().map(part));
        let parts = Parts {
            first_tile_us: grown(|it| it.first_tile_us),
            block_us: grown(|it| it.block_us),
            rank_us: grown(|it| it.rank_us),
            credit_us: grown(|it| it.credit_us),
            shared_us: [0, 1, 2]
                .map(|part| self.growth.carry_on(parts.each_ref().map(|it| it.shared_us[part]))),
        };
        parts.time_us(&pace)
    }
}

impl Growth {
    /// Continues the values at a quarter of the last small machine, at half of it, and at all of it.
    fn carry_on(self, [quarter, half, whole]: [f64; 3]) -> f64 {
        let (first, second) = ((half - quarter).max(0.0), (whole - half).max(0.0));
        let doublings = log2(self.scale);
        if self.superlinear && second > 2.0 * first {
            let (linear, beyond) = (4.0 * first, 2.0 * second - 4.0 * first);
            return whole + linear * (self.scale - 1.0) + beyond * self.scale * doublings;
        }
        let linear = (4.0 * (second - first)).clamp(0.0, 2.0 * second);
        whole + (second - linear / 2.0) * doublings + linear * (self.scale - 1.0)
    }
}

/// Straight between the powers of two. The system's logarithm may round differently on two hosts.
fn log2(value: f64) -> f64 {
    let whole = (value.max(1.0) as u64).ilog2();
    f64::from(whole) + value / (1u64 << whole) as f64 - 1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stated_forms_are_continued_exactly() {
        let linear: fn(f64) -> f64 = |n| 3.0 + 5.0 * n.log2() + 0.25 * n;
        let beyond: fn(f64) -> f64 = |n| 3.0 + 2.0 * n + n * n.log2();
        for (form, superlinear) in [(linear, false), (linear, true), (beyond, true)] {
            let found = Growth { scale: 32.0, superlinear }.carry_on([4.0, 8.0, 16.0].map(form));
            assert_eq!(found, form(512.0));
        }
    }
}
