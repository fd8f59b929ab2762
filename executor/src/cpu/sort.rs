//! Packs, groups and copies the rows of a dispatch on the CPU, as `kernels/device/sort.h` does.

use super::{Task, Turn, copy, fault, list, list_mut};
use crate::Address;
use crate::experts::words;
use msccl_kernels::records::*;
use smallvec::{SmallVec, smallvec};

pub(crate) struct Sort<'a>(pub &'a SortLaunch);

/// A word for each key. There are as many as ranks, or as a rank has experts.
type ByKey = SmallVec<[u64; 64]>;
/// The slot of each of a row's choices.
type Slots = SmallVec<[Option<u32>; 16]>;

impl Task for Sort<'_> {
    fn watch(&self) -> Watch {
        self.0.launch.watch
    }

    unsafe fn awaited(&self, _: &mut dyn FnMut(usize)) {}

    unsafe fn advance(&mut self) -> Turn {
        let call = self.0;
        // SAFETY: as the caller promises.
        unsafe {
            let rows = match call.row_counts {
                0 => call.tokens.into(),
                counts => list::<u64>(counts, call.launch.ranks as usize)
                    .iter()
                    .fold(0, |sum: u64, &it| sum.saturating_add(it)),
            };
            let rows = rows.min(call.rows.into());
            match call.mode {
                SORT_COPY => self.copy_rows(rows),
                _ => return self.sort(rows).map_or_else(Turn::Failed, |()| Turn::Ended),
            }
        }
        Turn::Ended
    }
}

/// Writes entry `index` of a list, unless the call lacks that list.
///
/// # Safety
/// `list` is zero, or has such an entry.
unsafe fn store<T>(list: Address, index: u64, value: T) {
    if list != 0 {
        // SAFETY: as the caller promises.
        unsafe { (list as *mut T).add(index as usize).write(value) }
    }
}

/// The methods that are unsafe need the memory that the launch names to be live, and their rows to be in it.
impl Sort<'_> {
    /// The row of the source arrays that is at this position of the order.
    unsafe fn source_row(&self, row: u64) -> u64 {
        match self.0.order {
            0 => row,
            // SAFETY: as the caller promises.
            order => unsafe { list::<u32>(order + 4 * row, 1)[0].into() },
        }
    }

    fn source(&self, source_row: u64) -> Fields {
        let (from, strides) = (words(self.0.from), words(self.0.from_strides));
        bytemuck::cast([0, 1, 2, 3].map(|k| from[k] + source_row * strides[k]))
    }

    fn target(&self, place: u64) -> Fields {
        let (to, strides) = (words(self.0.to), words(self.0.to_strides));
        bytemuck::cast([0, 1, 2, 3].map(|k| to[k] + place * strides[k]))
    }

    unsafe fn slots(&self, row: u64) -> Result<Slots, Report> {
        let (call, top_k) = (self.0, self.0.top_k as usize);
        // SAFETY: as the caller promises.
        unsafe {
            let ids = self.source(self.source_row(row)).ids;
            let slot_of = |choice: usize| {
                let id = match call.id_bytes {
                    8 => list::<i64>(ids, top_k)[choice],
                    _ => list::<i32>(ids, top_k)[choice].into(),
                };
                let bad = |cause| Report { detail: row, more_detail: id as u64, ..fault(cause, 0) };
                let slot = match call.slots.table {
                    _ if id == -1 => return Ok(None),
                    _ if id as u64 >= call.slots.experts.into() => return Err(bad(CAUSE_EXPERT)),
                    0 => id as u32,
                    table => list::<u32>(table + 4 * id as u64, 1)[0],
                };
                if slot < call.slots.count { Ok(Some(slot)) } else { Err(bad(CAUSE_SLOT)) }
            };
            (0..top_k).map(slot_of).collect()
        }
    }

    /// A row's keys, each once.
    fn keys<'a>(&self, slots: &'a Slots) -> impl Iterator<Item = u32> + use<'a> {
        let key_slots = self.0.key_slots;
        let keys = move || slots.iter().flatten().map(move |slot| slot / key_slots);
        keys()
            .enumerate()
            .filter(move |&(at, key)| keys().take(at).all(|it| it != key))
            .map(|it| it.1)
    }

    unsafe fn sort(&self, rows: u64) -> Result<(), Report> {
        let call = self.0;
        let (mut counts, mut firsts): (ByKey, ByKey) =
            (smallvec![0; call.keys as usize], smallvec![]);
        // SAFETY: as the caller promises. No row is placed before all are known to fit.
        unsafe {
            store(call.handle, HANDLE_LABEL.into(), call.label);
            store(call.handle, HANDLE_STAMP.into(), list::<u64>(call.launch.epochs, 1)[0] >> 8);
            store(call.sorted_rows, 0, rows);
            for row in 0..rows {
                self.keys(&self.slots(row)?).for_each(|key| counts[key as usize] += 1);
            }
            let mut end = 0;
            for (key, &count) in (0..).zip(&counts) {
                store(call.counts, self.index_of(key).into(), count);
                store(call.offsets, self.index_of(key).into(), end);
                firsts.push(end);
                end += match call.mode {
                    SORT_PACK => call.rows.into(),
                    _ => count.next_multiple_of(call.alignment.into()),
                };
            }
            store(call.offsets, call.keys.into(), end);
            if call.mode == SORT_GROUP {
                if end > call.room.into() {
                    return Err(Report {
                        detail: end,
                        more_detail: call.room.into(),
                        ..fault(CAUSE_GROUPED_ROWS, 0)
                    });
                }
                for (first, count) in firsts.iter().zip(&counts) {
                    (*count..count.next_multiple_of(call.alignment.into()))
                        .for_each(|it| self.pad(first + it));
                }
                self.mark_unused(end..call.room.into());
            }
            counts.fill(0);
            for row in 0..rows {
                let slots = self.slots(row)?;
                let noted = |choice: usize| row * u64::from(call.top_k) + choice as u64;
                for choice in (0..slots.len()).filter(|&it| slots[it].is_none()) {
                    store(call.choices, noted(choice), ChoiceRow { rank: NO_RANK, row: 0 });
                }
                for key in self.keys(&slots) {
                    let within = counts[key as usize];
                    counts[key as usize] += 1;
                    let place = firsts[key as usize] + within;
                    let first_slot = if call.mode == SORT_PACK { key * call.key_slots } else { 0 };
                    let local = |slot: &Option<u32>| {
                        slot.filter(|it| it / call.key_slots == key).map(|it| it - first_slot)
                    };
                    let own: Slots = slots.iter().map(local).collect();
                    self.move_row(row, place, &own);
                    let row = if call.mode == SORT_PACK { within } else { place } as u32;
                    for choice in (0..own.len()).filter(|&it| own[it].is_some()) {
                        store(
                            call.choices,
                            noted(choice),
                            ChoiceRow { rank: self.index_of(key), row },
                        );
                    }
                }
            }
        }
        Ok(())
    }

    fn index_of(&self, key: u32) -> u32 {
        self.0.first_index + key * self.0.index_stride
    }

    /// `own` has the local ids of the choices that this place is for.
    unsafe fn move_row(&self, row: u64, place: u64, own: &Slots) {
        let (call, widths) = (self.0, self.0.widths);
        // SAFETY: as the caller promises.
        unsafe {
            let source = self.source_row(row);
            let (from, to) = (self.source(source), self.target(place));
            copy(from.tokens, to.tokens, widths.tokens);
            copy(from.scales, to.scales, widths.scales);
            self.store_ids(place, own.iter().map(|it| it.map_or(-1, |id| id as i32)));
            if widths.weights != 0 {
                let weights = list::<f32>(from.weights, own.len()).iter().zip(own);
                if call.mode == SORT_PACK {
                    let weights = weights.map(|(&weight, id)| id.map_or(0.0, |_| weight));
                    (0..).zip(weights).for_each(|(choice, it)| store(to.weights, choice, it));
                } else {
                    store(
                        to.weights,
                        0,
                        weights.filter(|it| it.1.is_some()).fold(0.0, |sum, it| sum + it.0),
                    );
                }
            }
            store(call.sources, place, row as u32);
            if call.to_senders != 0 {
                let sender = match call.from_senders {
                    0 => call.launch.rank,
                    senders => list::<u32>(senders + source * call.from_strides.ids, 1)[0],
                };
                store(call.to_senders + place * call.to_strides.ids, 0, sender);
            }
        }
    }

    unsafe fn store_ids(&self, place: u64, ids: impl Iterator<Item = i32>) {
        let to = if self.0.widths.ids == 0 { 0 } else { self.target(place).ids };
        for (choice, id) in (0..self.0.top_k.into()).zip(ids) {
            // SAFETY: as the caller promises.
            unsafe {
                match self.0.id_bytes {
                    8 => store(to, choice, i64::from(id)),
                    _ => store(to, choice, id),
                }
            }
        }
    }

    unsafe fn mark_unused(&self, places: std::ops::Range<u64>) {
        if self.0.widths.ids != 0 {
            // SAFETY: as the caller promises.
            places.for_each(|place| unsafe { self.store_ids(place, std::iter::repeat(-1)) });
        }
    }

    unsafe fn pad(&self, place: u64) {
        // SAFETY: as the caller promises.
        unsafe {
            for (to, width) in words(self.target(place)).into_iter().zip(words(self.0.widths)) {
                list_mut::<u8>(to, width as usize).fill(0);
            }
            self.mark_unused(place..place + 1);
        }
    }

    unsafe fn copy_rows(&self, rows: u64) {
        let call = self.0;
        // SAFETY: as the caller promises.
        unsafe {
            copy(
                call.row_counts,
                call.counts,
                if call.counts == 0 { 0 } else { 8 * u64::from(call.launch.ranks) },
            );
            for row in 0..rows {
                let (from, to) =
                    (words(self.source(self.source_row(row))), words(self.target(row)));
                (0..4).for_each(|k| copy(from[k], to[k], words(call.widths)[k]));
            }
            self.mark_unused(rows..call.room.into());
        }
    }
}
