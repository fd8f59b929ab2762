//! The host memory through which a rank's kernel reaches other hosts.

use crate::Address;
use msccl_kernels::records::Notice;
use msccl_wiring::ArenaLayout;
use std::sync::atomic::AtomicU64;

/// Where the parts of the memory are. The inbox and the outbox are each laid out as an arena.
#[derive(Clone, Debug)]
pub(crate) struct Mailbox {
    /// Holds what ranks on other hosts would have written to this rank's arena. This is the host's
    /// address of it, which a GPU may not share.
    pub inbox: Address,
    /// Stands for the arenas of all those ranks.
    pub outbox: Address,
    pub notices: Address,
    pub(super) layout: ArenaLayout,
}

impl Mailbox {
    /// Those of the outbox and the notices.
    pub(super) fn bytes(layout: &ArenaLayout) -> usize {
        layout.bytes as usize + 2 * size_of::<Notice>()
    }

    /// # Safety
    /// `outbox` is fresh host memory of [`Mailbox::bytes`].
    pub(super) unsafe fn new(inbox: Address, outbox: Address, layout: &ArenaLayout) -> Mailbox {
        let (notices, end) = (outbox + layout.bytes, outbox + Self::bytes(layout) as u64);
        let flags = layout.flags().map(|it| outbox + it.start..outbox + it.end);
        for range in flags.into_iter().chain(Some(notices..end)) {
            // SAFETY: as the caller promises.
            unsafe { (range.start as *mut u8).write_bytes(0, (range.end - range.start) as usize) };
        }
        Mailbox { inbox, outbox, notices, layout: layout.clone() }
    }

    /// A flag, which the kernel and the host share.
    pub(super) fn word(&self, address: Address) -> &AtomicU64 {
        let inbox = self.inbox..self.inbox + self.layout.bytes;
        let rest = self.outbox..self.outbox + Self::bytes(&self.layout) as u64;
        assert!((inbox.contains(&address) || rest.contains(&address)) && address.is_multiple_of(8));
        // SAFETY: the word is in the memory, which the network keeps until its thread has ended.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }
    }
}
