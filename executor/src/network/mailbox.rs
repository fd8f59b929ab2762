//! The host memory through which a rank's kernel reaches other hosts.

use super::GpuSlots;
use super::messages::{Place, Region};
use crate::{Address, Backend, Buffer, Device, Result};
use msccl_base::lock;
use msccl_kernels::records::NOTICES_READ;
use msccl_wiring::ArenaLayout;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::{Arc, Mutex};

/// The number of a call, and the output into which the peers' messages of that call may be received.
type Loan = (u64, Range<Address>);

/// Where the parts of the memory are. The inbox and the outbox are each laid out as an arena.
#[derive(Clone)]
pub(crate) struct Mailbox {
    /// Holds what ranks on other hosts would have written to this rank's arena. This is the host's
    /// address of it, which a GPU may not share.
    pub inbox: Address,
    /// Stands for the arenas of all those ranks.
    pub outbox: Address,
    /// With GPUDirect, these take the place of the two boxes' Simple slots.
    pub gpu_slots: Option<GpuSlots>,
    pub notices: Address,
    pub(super) layout: ArenaLayout,
    /// For each peer that has had a send or a receive: an inbox, and after it an outbox.
    pairs: Arc<Mutex<FxHashMap<usize, Buffer>>>,
    pub(super) loan: Arc<Mutex<Option<Loan>>>,
}

impl Mailbox {
    /// Those of the inbox, and of the outbox. Within one NVLink domain both are empty.
    pub(super) fn box_bytes(layout: &ArenaLayout) -> u64 {
        if layout.is_networked() { layout.bytes } else { 0 }
    }

    /// Those of the outbox and the notices.
    pub(super) fn bytes(layout: &ArenaLayout) -> usize {
        Self::box_bytes(layout) as usize + NOTICES_READ as usize + size_of::<u64>()
    }

    pub(super) fn new(inbox: Address, outbox: Address, layout: &ArenaLayout) -> Mailbox {
        let (pairs, loan) = Default::default();
        Mailbox {
            inbox,
            outbox,
            gpu_slots: None,
            notices: outbox + Self::box_bytes(layout),
            layout: layout.clone(),
            pairs,
            loan,
        }
    }

    /// The outbox that has the Simple slots, and the region of a peer to which they go.
    pub(super) fn simple_boxes(&self) -> (Address, Region) {
        self.gpu_slots.map_or((self.outbox, Region::Inbox), |it| (it.outbox(), Region::GpuInbox))
    }

    /// The memory for sends to and from `peer`. Its first message may come before this rank's first receive, so this
    /// calls no GPU's driver.
    pub(super) fn pair(&self, peer: usize) -> Result<Address> {
        let bytes = 2 * self.layout.network_pair.bytes as usize;
        Ok(match lock(&self.pairs).entry(peer) {
            Entry::Occupied(known) => known.get().address(),
            Entry::Vacant(place) => {
                place.insert(Device::open(Backend::Cpu, 0)?.allocate(bytes)?).address()
            }
        })
    }

    /// Where `bytes` from `sender` are to go. `None` if it may not write there.
    pub(super) fn landing(
        &self,
        sender: usize,
        Place { region, offset }: Place,
        bytes: u64,
    ) -> Option<Address> {
        let (start, length) = match region {
            Region::Inbox => (self.inbox, Self::box_bytes(&self.layout)),
            Region::GpuInbox => return None,
            Region::Pair => (self.pair(sender).ok()?, self.layout.network_pair.bytes),
            Region::Output { call } => {
                let (_, output) = lock(&self.loan).clone().filter(|it| it.0 == call)?;
                (output.start, output.end - output.start)
            }
        };
        (offset.checked_add(bytes)? <= length).then(|| start + offset)
    }
}
