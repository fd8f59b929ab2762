//! The parts of dispatch and combine that need no peer, on the CPU. They give the same bits as
//! `kernels/device/dispatch.h` and `combine.h`.

use super::{Task, Turn, copy, fault, list, list_mut};
use crate::experts::words;
use crate::{Address, DataType};
use msccl_kernels::arithmetic::{Bf16, F16, F32, Number};
use msccl_kernels::records::*;
use smallvec::{SmallVec, smallvec};

pub(crate) enum Local<'a> {
    Dispatch(&'a DispatchLaunch),
    Combine(&'a CombineLaunch),
}

impl Task for Local<'_> {
    fn watch(&self) -> Watch {
        match self {
            Local::Dispatch(call) => call.launch.watch,
            Local::Combine(call) => call.launch.watch,
        }
    }

    unsafe fn awaited(&self, _: &mut dyn FnMut(usize)) {}

    unsafe fn advance(&mut self) -> Turn {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Local::Dispatch(call) if call.mode == DISPATCH_COPY => unpack(call),
                Local::Dispatch(call) => pack(call),
                Local::Combine(call) if call.element == DataType::Bf16 as u32 => sum::<Bf16>(call),
                Local::Combine(call) if call.element == DataType::F16 as u32 => sum::<F16>(call),
                Local::Combine(call) => sum::<F32>(call),
            }
        }
    }
}

fn routes_in(handle: Address, ranks: u32) -> Address {
    handle + 8 * u64::from(handle_choices(ranks))
}

/// # Safety
/// `ids` has an id at `index`.
unsafe fn store_id(call: &DispatchLaunch, ids: Address, index: usize, id: i32) {
    // SAFETY: as the caller promises.
    unsafe {
        match call.id_bytes {
            8 => (ids as *mut i64).add(index).write(id.into()),
            _ => (ids as *mut i32).add(index).write(id),
        }
    }
}

/// # Safety
/// The memory that the call names is live.
unsafe fn pack(call: &DispatchLaunch) -> Turn {
    let DispatchLaunch { launch, from, to, widths, strides, .. } = call;
    let (top_k, choices) = (call.top_k as usize, call.tokens as usize * call.top_k as usize);
    // SAFETY: as the caller promises. A rank's stretch has a row for every token.
    unsafe {
        let id_of = |index: usize| match call.id_bytes {
            8 => list::<i64>(from.ids, choices)[index],
            _ => list::<i32>(from.ids, choices)[index].into(),
        };
        let weights = list::<f32>(from.weights, if widths.weights == 0 { 0 } else { choices });
        let routes = list_mut::<ChoiceRow>(routes_in(call.handle, launch.ranks), choices);
        let (head, sent) = list_mut::<u64>(call.handle, handle_sent(launch.ranks) as usize)
            .split_at_mut(handle_sent(0) as usize);
        head[HANDLE_LABEL as usize] = call.label;
        head[HANDLE_STAMP as usize] = list::<u64>(launch.epochs, 1)[0] >> 8;
        sent.fill(0);
        for (token, routes) in routes.chunks_mut(top_k).enumerate() {
            let first = token * top_k;
            for (choice, route) in routes.iter_mut().enumerate() {
                let rank = match id_of(first + choice) {
                    -1 => NO_RANK,
                    id if (0..call.experts.into()).contains(&id) => id as u32 / call.rank_experts,
                    id => {
                        let (detail, more_detail) = (token as u64, id as u64);
                        return Turn::Failed(Report {
                            detail,
                            more_detail,
                            ..fault(CAUSE_EXPERT, 0)
                        });
                    }
                };
                *route =
                    ChoiceRow { rank, row: sent.get(rank as usize).map_or(0, |&it| it as u32) };
            }
            for &ChoiceRow { rank, row } in first_of_each_rank(routes) {
                sent[rank as usize] += 1;
                let row = u64::from(rank) * u64::from(call.max_tokens) + u64::from(row);
                let [rows, scales, ids, own_weights] =
                    [0, 1, 2, 3].map(|k| words(*to)[k] + row * words(*strides)[k]);
                copy(from.tokens + token as u64 * widths.tokens, rows, widths.tokens);
                copy(from.scales + token as u64 * widths.scales, scales, widths.scales);
                for (choice, route) in routes.iter().enumerate() {
                    let (index, is_here) = (first + choice, route.rank == rank);
                    let id =
                        if is_here { id_of(index) as u32 % call.rank_experts } else { u32::MAX };
                    store_id(call, ids, choice, id as i32);
                    if let Some(&weight) = weights.get(index) {
                        list_mut(own_weights, top_k)[choice] = if is_here { weight } else { 0.0 };
                    }
                }
            }
        }
    }
    Turn::Ended
}

/// The choices of one token that name a rank for the first time.
fn first_of_each_rank(routes: &[ChoiceRow]) -> impl Iterator<Item = &ChoiceRow> {
    let is_first = |&(choice, route): &(usize, &ChoiceRow)| {
        route.rank != NO_RANK && routes[..choice].iter().all(|it| it.rank != route.rank)
    };
    routes.iter().enumerate().filter(is_first).map(|it| it.1)
}

/// # Safety
/// As for [`pack`], and the handle's counts are within the capacity.
unsafe fn unpack(call: &DispatchLaunch) -> Turn {
    let (ranks, top_k) = (call.launch.ranks, call.top_k as usize);
    let [from, to, widths, strides] = [call.from, call.to, call.widths, call.strides].map(words);
    // SAFETY: as the caller promises.
    unsafe {
        let received = call.handle + 8 * u64::from(handle_received(ranks, 0));
        copy(received, call.counts, 8 * u64::from(ranks));
        let rows: u64 = list::<u64>(received, ranks as usize).iter().sum();
        for row in 0..rows {
            (0..4)
                .for_each(|k| copy(from[k] + row * strides[k], to[k] + row * widths[k], widths[k]));
        }
        let unused = rows as usize * top_k..call.capacity as usize * top_k;
        unused.for_each(|index| store_id(call, call.to.ids, index, -1));
    }
    Turn::Ended
}

/// # Safety
/// As for [`pack`].
unsafe fn sum<N: Number>(call: &CombineLaunch) -> Turn {
    /// The elements of a row that are summed at once.
    const SEGMENT: usize = 1024;
    let (launch, top_k) = (&call.launch, call.top_k as usize);
    let (choices, width) =
        (call.tokens as usize * top_k, call.row_bytes as usize / size_of::<N::Bits>());
    let wrong_handle =
        Turn::Failed(Report { more_detail: call.tokens.into(), ..fault(CAUSE_HANDLE, 0) });
    // SAFETY: as the caller promises.
    let (label, routes, starts, weights, results, output) = unsafe {
        (
            list::<u64>(call.handle, 1)[HANDLE_LABEL as usize],
            list::<ChoiceRow>(routes_in(call.handle, launch.ranks), choices),
            list::<u64>(call.starts, launch.ranks as usize),
            list::<f32>(call.weights, if call.weights == 0 { 0 } else { choices }),
            list::<N::Bits>(launch.input, call.rows as usize * width),
            list_mut::<N::Bits>(launch.output, call.tokens as usize * width),
        )
    };
    if label != call.label {
        return wrong_handle;
    }
    let mut terms: SmallVec<[(usize, f32); 16]> = smallvec![];
    for (token, (routes, output)) in routes.chunks(top_k).zip(output.chunks_mut(width)).enumerate()
    {
        terms.clear();
        for route in first_of_each_rank(routes) {
            let row = starts.get(route.rank as usize).map(|start| start + u64::from(route.row));
            let Some(row) = row.filter(|&it| it < call.rows.into()) else { return wrong_handle };
            let on_rank = (0..top_k).filter(|&k| routes[k].rank == route.rank);
            let weight = match weights {
                [] => 1.0,
                _ => on_rank.fold(0.0, |sum, k| sum + weights[token * top_k + k]),
            };
            terms.push((row as usize * width, weight));
        }
        for (output, at) in output.chunks_mut(SEGMENT).zip((0..).step_by(SEGMENT)) {
            let sums = &mut [0f32; SEGMENT][..output.len()];
            for &(start, weight) in &terms {
                for (sum, &bits) in sums.iter_mut().zip(&results[start + at..]) {
                    *sum += weight * N::value(bits) as f32;
                }
            }
            output.iter_mut().zip(sums).for_each(|(bits, sum)| *bits = N::nearest((*sum).into()));
        }
    }
    Turn::Ended
}
