//! A rank's private device memory: its epochs, its tables and its pages.

use crate::{Address, Buffer, Device, Result};
use msccl_kernels::records::{Counters, MAX_BLOCKS};
use std::ops::Range;

/// More than the pages of all built-ins at common rank counts, so that calls seldom allocate.
const POOL_BYTES: usize = 2 << 20;
/// Each thing that is stored starts a cache line.
const LINE_BYTES: usize = 128;

pub(super) struct Control {
    device: Device,
    pools: Vec<Buffer>,
    /// The stretches of the pools that hold nothing, each with the index of its pool, in order.
    unused: Vec<(usize, Range<usize>)>,
    /// Those that hold what belongs to an algorithm, each with that one's number.
    owned: Vec<(u64, usize, Range<usize>)>,
    /// See the fields of these names in `Launch` and `Watch`.
    pub epochs: Address,
    pub wiped: Address,
    pub counters: Address,
    pub arenas: Address,
    pub inboxes: Address,
    /// See the field of this name in `Exchange`.
    pub refusals: Address,
    /// A word that holds 1, for adding to a count.
    pub one: Address,
}

impl Control {
    pub fn new(device: &Device, arenas: &[Address], first_round: u64) -> Result<Self> {
        let mut control = Control {
            device: device.clone(),
            pools: Vec::new(),
            unused: Vec::new(),
            owned: Vec::new(),
            epochs: 0,
            wiped: 0,
            counters: 0,
            arenas: 0,
            inboxes: 0,
            refusals: 0,
            one: 0,
        };
        // Round zero would match an LL128 flag that was never written.
        control.epochs = control.store(&[(first_round + 1) << 8; MAX_BLOCKS as usize])?;
        control.wiped = control.store(&[0u64; 2])?;
        control.counters = control.store(&[Counters::default()])?;
        control.arenas = control.store(arenas)?;
        control.refusals = control.store(&vec![[0u64; 2]; arenas.len()])?;
        control.one = control.store(&[1u64])?;
        Ok(control)
    }

    pub fn bytes(&self) -> u64 {
        self.pools.iter().map(|it| it.len() as u64).sum()
    }

    /// Copies `values` to the device, where they stay until the communicator goes.
    pub fn store<T: bytemuck::Pod>(&mut self, values: &[T]) -> Result<Address> {
        self.store_for(None, values)
    }

    /// As [`Control::store`], or until what belongs to the algorithm numbered `owner` is freed.
    pub fn store_for<T: bytemuck::Pod>(
        &mut self,
        owner: Option<u64>,
        values: &[T],
    ) -> Result<Address> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let length = bytes.len().next_multiple_of(LINE_BYTES);
        let place = match self.unused.iter().position(|it| it.1.len() >= length) {
            Some(place) => place,
            None => {
                self.pools.push(self.device.allocate(length.max(POOL_BYTES))?);
                self.unused.push((self.pools.len() - 1, 0..length.max(POOL_BYTES)));
                self.unused.len() - 1
            }
        };
        let (pool, stretch) = &mut self.unused[place];
        let offset = stretch.start;
        self.pools[*pool].write(offset, bytes)?;
        stretch.start += length;
        self.owned.extend(owner.map(|it| (it, *pool, offset..offset + length)));
        Ok(self.pools[*pool].address() + offset as u64)
    }

    /// Frees all that is stored for the owners that are `gone`, and gives the addresses that it had.
    pub fn free(&mut self, gone: impl Fn(u64) -> bool) -> Vec<Address> {
        let mut addresses = Vec::new();
        for (_, pool, stretch) in self.owned.extract_if(.., |it| gone(it.0)) {
            addresses.push(self.pools[pool].address() + stretch.start as u64);
            self.unused.push((pool, stretch));
        }
        self.unused.retain(|it| !it.1.is_empty());
        self.unused.sort_by_key(|it| (it.0, it.1.start));
        self.unused.dedup_by(|next, last| {
            let adjoins = (last.0, last.1.end) == (next.0, next.1.start);
            if adjoins {
                last.1.end = next.1.end;
            }
            adjoins
        });
        addresses
    }
}
