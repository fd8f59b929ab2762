//! A rank's private device memory: its clocks, its tables and its pages.

use crate::{Address, Buffer, Device, Result};
use msccl_kernels::records::{MAX_BLOCKS, Tally};

/// More than the pages of all built-ins at common rank counts, so that calls seldom allocate.
const POOL_BYTES: usize = 2 << 20;

pub(super) struct Control {
    device: Device,
    pools: Vec<Buffer>,
    used: usize,
    /// See the fields of these names in `Launch` and `Watch`.
    pub clocks: Address,
    pub wiped: Address,
    pub tally: Address,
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
            used: 0,
            clocks: 0,
            wiped: 0,
            tally: 0,
            arenas: 0,
            inboxes: 0,
            refusals: 0,
            one: 0,
        };
        // Round zero would match an LL128 flag that was never written.
        control.clocks = control.store(&[(first_round + 1) << 8; MAX_BLOCKS as usize])?;
        control.wiped = control.store(&[0u64; 2])?;
        control.tally = control.store(&[Tally::default()])?;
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
        let bytes: &[u8] = bytemuck::cast_slice(values);
        if self.pools.last().is_none_or(|pool| self.used + bytes.len() > pool.len()) {
            self.pools.push(self.device.allocate(bytes.len().max(POOL_BYTES))?);
            self.used = 0;
        }
        let (pool, offset) = (&self.pools[self.pools.len() - 1], self.used);
        pool.write(offset, bytes)?;
        self.used = (offset + bytes.len()).next_multiple_of(128);
        Ok(pool.address() + offset as u64)
    }
}
