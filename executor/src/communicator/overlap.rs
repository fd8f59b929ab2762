//! Sends and receives of one group whose buffers overlap. They run in any order, so a send that a
//! receive would overwrite is copied aside first, and carries what its buffer held before the group.

use crate::operation::{PerCall, Transfer};
use crate::{Address, Buffer, Device, Error, Result};
use std::ops::Range;

/// Room for those copies. A graph may hold the address of any of these buffers, so all stay.
#[derive(Default)]
pub(super) struct Snapshots(Vec<Buffer>);

fn range(it: &Transfer) -> Range<Address> {
    it.buffer..it.buffer.saturating_add(it.bytes)
}

impl Snapshots {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|it| it.len() as u64).sum()
    }

    /// Points each endangered send at its copy, and gives the copies to make first, as transfers from
    /// `rank` to itself.
    pub fn protect(
        &mut self,
        device: &Device,
        rank: usize,
        transfers: &mut [Transfer],
    ) -> Result<PerCall<Transfer>> {
        let mut receives: PerCall<_> =
            transfers.iter().filter(|it| !it.sends && it.bytes > 0).copied().collect();
        receives.sort_unstable_by_key(|it| it.buffer);
        // One peer's messages of one size arrive in order, so the last of those stays.
        receives.dedup_by_key(|it| (it.buffer, it.bytes, it.peer));
        if let Some([one, other]) =
            receives.windows(2).find(|pair| range(&pair[0]).end > pair[1].buffer)
        {
            return Err(Error::argument(format!(
                "the buffers of the receives from ranks {} and {} overlap at {:#x}",
                one.peer, other.peer, other.buffer
            )));
        }
        let is_endangered = |it: &Transfer| {
            let next = receives.partition_point(|receive| range(receive).end <= it.buffer);
            it.sends
                && it.bytes > 0
                && receives.get(next).is_some_and(|receive| receive.buffer < range(it).end)
        };
        let room = |it: &Transfer| it.bytes.next_multiple_of(128);
        let needed: u64 = transfers.iter().filter(|it| is_endangered(it)).map(room).sum();
        let mut copies = PerCall::new();
        if needed == 0 {
            return Ok(copies);
        }
        if self.0.last().is_none_or(|it| (it.len() as u64) < needed) {
            self.0.push(device.allocate(needed.next_power_of_two() as usize)?);
        }
        let mut free = self.0[self.0.len() - 1].address();
        for send in transfers.iter_mut().filter(|it| is_endangered(it)) {
            copies.push(Transfer { peer: rank, ..*send });
            send.buffer = free;
            copies.push(Transfer { peer: rank, sends: false, ..*send });
            free += room(send);
        }
        Ok(copies)
    }
}
