//! The sums of a combine on the CPU. They give the same bits as `kernels/device/combine.h`.

use super::{Task, Turn, fault, list, list_mut};
use crate::DataType;
use msccl_kernels::arithmetic::{Bf16, F16, F32, Number};
use msccl_kernels::records::*;
use smallvec::SmallVec;

pub(crate) struct Sums<'a>(pub &'a CombineLaunch);

impl Task for Sums<'_> {
    fn watch(&self) -> Watch {
        self.0.launch.watch
    }

    unsafe fn awaited(&self, _: &mut dyn FnMut(usize)) {}

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: as the caller promises.
        unsafe {
            match self.0 {
                call if call.element == DataType::Bf16 as u32 => sum::<Bf16>(call),
                call if call.element == DataType::F16 as u32 => sum::<F16>(call),
                call => sum::<F32>(call),
            }
        }
    }
}

/// The choices of one token that name a rank for the first time.
fn first_of_each_rank(routes: &[ChoiceRow]) -> impl Iterator<Item = &ChoiceRow> {
    let is_first = |&(choice, route): &(usize, &ChoiceRow)| {
        route.rank != NO_RANK && routes[..choice].iter().all(|it| it.rank != route.rank)
    };
    routes.iter().enumerate().filter(is_first).map(|it| it.1)
}

/// # Safety
/// The memory that the call names is live.
unsafe fn sum<N: Number>(call: &CombineLaunch) -> Turn {
    /// The elements of a row that are summed at once.
    const SEGMENT: usize = 1024;
    let (launch, top_k) = (&call.launch, call.top_k as usize);
    let width = call.row_bytes as usize / size_of::<N::Bits>();
    let wrong_handle =
        Turn::Failed(Report { more_detail: (call.label as u32).into(), ..fault(CAUSE_HANDLE, 0) });
    let if_given = |address: u64, count: u32| if address == 0 { 0 } else { count as usize };
    // SAFETY: as the caller promises.
    let (label, counted) = unsafe {
        (
            list::<u64>(call.handle, 1)[HANDLE_LABEL as usize],
            list::<u64>(call.token_count, if_given(call.token_count, 1)),
        )
    };
    if label != call.label {
        return wrong_handle;
    }
    let tokens = counted.iter().fold(call.tokens.into(), |most, &it| it.min(most)) as usize;
    // SAFETY: as the caller promises.
    let (routes, shares, share_rows, weights, row_weights, output) = unsafe {
        (
            list::<ChoiceRow>(call.choices, tokens * top_k),
            list::<u64>(call.shares, if_given(call.shares, call.keys)),
            list::<u64>(call.share_rows, if_given(call.share_rows, call.keys)),
            list::<f32>(call.weights, if_given(call.weights, call.tokens) * top_k),
            list::<f32>(call.row_weights, if_given(call.row_weights, call.rows)),
            list_mut::<N::Bits>(launch.output, tokens * width),
        )
    };
    let mut terms = SmallVec::<[_; 16]>::new();
    for (token, (routes, output)) in routes.chunks(top_k).zip(output.chunks_mut(width)).enumerate()
    {
        terms.clear();
        for route in first_of_each_rank(routes) {
            let (rank, row) = (route.rank as usize, u64::from(route.row));
            let rows = share_rows.get(rank).copied().unwrap_or(call.rows.into());
            if route.rank >= call.keys || row >= rows {
                return wrong_handle;
            }
            let on_rank = (0..top_k).filter(|&k| routes[k].rank == route.rank);
            let weight = match weights {
                [] => row_weights.get(row as usize).copied().unwrap_or(1.0),
                _ => on_rank.fold(0.0, |sum, k| sum + weights[token * top_k + k]),
            };
            let result = shares.get(rank).unwrap_or(&launch.input) + row * call.row_bytes;
            // SAFETY: as the caller promises, and the row is one of those that the rank's results have.
            terms.push((unsafe { list::<N::Bits>(result, width) }, weight));
        }
        for (output, at) in output.chunks_mut(SEGMENT).zip((0..).step_by(SEGMENT)) {
            let sums = &mut [0f32; SEGMENT][..output.len()];
            for &(result, weight) in &terms {
                for (sum, &bits) in sums.iter_mut().zip(&result[at..]) {
                    *sum += weight * N::value(bits) as f32;
                }
            }
            output.iter_mut().zip(sums).for_each(|(bits, sum)| *bits = N::nearest((*sum).into()));
        }
    }
    Turn::Ended
}
