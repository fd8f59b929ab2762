//! The device memory that only a rank's own kernels use: its counts of calls and tiles, its tables of
//! peers, and its encoded programs.

use super::recorder::TALLY_BYTES;
use super::world::{PeerList, World};
use crate::{Address, Buffer, Device, Result};
use msccl_compiler::Rank;
use msccl_kernels::records::{Counters, MAX_BLOCKS, Peer};
use msccl_wiring::tree_peers;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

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
    /// Calls with equal peers share a list, which is how the device tells that their peers are equal. It also
    /// keeps the address of the latest call's list, so none is ever freed.
    peer_lists: FxHashMap<Arc<[Rank]>, Address>,
    /// A word that holds 1, for adding to a count.
    pub one: Address,
}

impl Control {
    pub fn new(world: &World) -> Result<Self> {
        let mut control = Control {
            device: world.device.clone(),
            pools: Vec::new(),
            unused: Vec::new(),
            owned: Vec::new(),
            epochs: 0,
            wiped: 0,
            counters: 0,
            peer_lists: FxHashMap::default(),
            one: 0,
        };
        // Round zero would match an LL128 flag that was never written.
        control.epochs =
            control.store(&[(world.options.first_round + 1) << 8; MAX_BLOCKS as usize])?;
        control.wiped = control.store(&[0u64; 2])?;
        let tree: Vec<_> = tree_peers(world.rank, world.ranks).map(Rank::new).collect();
        let counters =
            Counters { peers: control.peer_list(world, &tree, 0)?.1, ..Counters::default() };
        // A launch finds its tally by its distance from the counters, so those share an allocation.
        let tallies = if world.options.record.is_some() { TALLY_BYTES } else { 0 };
        let after = vec![0; 8 * world.ranks + tallies];
        control.counters = control.store(&[bytemuck::bytes_of(&counters), &after].concat())?;
        control.one = control.store(&[1u64])?;
        Ok(control)
    }

    /// The entries of a list that is new have this `lag`.
    pub fn peer_list(&mut self, world: &World, peers: &[Rank], lag: u32) -> Result<PeerList> {
        if let Some((known, &address)) = self.peer_lists.get_key_value(peers) {
            return Ok((Arc::clone(known), address));
        }
        let entry = |peer: &Rank| Peer {
            arena: world.arenas[peer.index()],
            arrivals: world.arrivals_from(peer.index()),
            rank: peer.0.into(),
            count: peers.len() as u32,
            lag: lag.into(),
        };
        let (peers, address) =
            (Arc::from(peers), self.store(&peers.iter().map(entry).collect::<Vec<_>>())?);
        self.peer_lists.insert(Arc::clone(&peers), address);
        Ok((peers, address))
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
