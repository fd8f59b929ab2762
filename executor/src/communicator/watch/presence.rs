//! Whether a rank is still there, as the other ranks of its host can see at any time.

use crate::{Backend, Buffer, Device, Result};
use msccl_base::host::{self, Process};
use msccl_devices::{BufferInternals, DeviceInternals, Export, HostMemory, Import, MemoryKind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};

/// How a rank has stopped taking part. A process that ends sets none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Departure {
    Ended = 1,
    /// A rank of another host has closed its connection, which does not say why.
    Left,
    Destroyed,
    Aborted,
    Failed,
}

/// It starts as zeros, and only its rank writes it.
#[repr(C)]
struct Page {
    process: AtomicU32,
    process_started: AtomicU64,
    container: AtomicU64,
    process_token: AtomicU64,
    departure: AtomicU8,
    /// The rank no longer maps its peers' arenas.
    unmapped: AtomicBool,
    /// Why it failed, up to the first zero.
    reason: [AtomicU8; 2048],
}

pub(in crate::communicator) enum Presence {
    /// Of a rank of this process, or one that stands for a rank of another host in its NVLink domain.
    Own(Buffer),
    Imported(Import),
}

impl Presence {
    /// `shared` says that other processes will map it.
    pub fn new(shared: bool) -> Result<Presence> {
        let kind = if shared { MemoryKind::Shared } else { MemoryKind::Private };
        let presence =
            Presence::Own(Device::open(Backend::Cpu, 0)?.allocate_as(size_of::<Page>(), kind)?);
        let process = Process::this()?;
        presence.page().process.store(process.number, SeqCst);
        presence.page().process_started.store(process.started, SeqCst);
        presence.page().container.store(host::container(), SeqCst);
        presence.page().process_token.store(host::process_token()?, SeqCst);
        Ok(presence)
    }

    pub fn import(export: &Export) -> Result<Presence> {
        Device::open(Backend::Cpu, 0)?.import(export).map(Presence::Imported)
    }

    pub fn buffer(&self) -> Option<&Buffer> {
        if let Presence::Own(buffer) = self { Some(buffer) } else { None }
    }

    pub fn export(&self) -> Result<Option<Export>> {
        self.buffer().map(Buffer::export).transpose()
    }

    fn page(&self) -> &Page {
        let address = match self {
            Presence::Own(buffer) => buffer.address(),
            Presence::Imported(import) => import.address,
        };
        // SAFETY: this keeps the page mapped, and a page is all atomics, for which zeros are valid.
        unsafe { &*(address as *const Page) }
    }

    /// The first departure stands.
    pub(super) fn depart(&self, how: Departure, reason: &str) {
        let page = self.page();
        if page.departure.load(SeqCst) == 0 {
            page.reason
                .iter()
                .zip(reason.bytes())
                .for_each(|(place, byte)| place.store(byte, SeqCst));
            let _ = page.departure.compare_exchange(0, how as u8, SeqCst, SeqCst);
        }
    }

    /// What the rank itself has said.
    pub(super) fn announced(&self) -> Option<Departure> {
        let said = self.page().departure.load(SeqCst);
        [Departure::Left, Departure::Destroyed, Departure::Aborted, Departure::Failed]
            .into_iter()
            .find(|&it| it as u8 == said)
    }

    pub(super) fn departure(&self) -> Option<Departure> {
        self.announced().or_else(|| self.has_ended().then_some(Departure::Ended))
    }

    /// Why the rank has failed, if it has said so.
    pub fn failure(&self) -> Option<String> {
        (self.announced() == Some(Departure::Failed)).then(|| self.reason())
    }

    pub(super) fn reason(&self) -> String {
        let bytes: Vec<_> =
            self.page().reason.iter().map(|it| it.load(SeqCst)).take_while(|&it| it != 0).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub(super) fn process(&self) -> Process {
        Process {
            number: self.page().process.load(SeqCst),
            started: self.page().process_started.load(SeqCst),
        }
    }

    pub fn has_ended(&self) -> bool {
        let page = self.page();
        match self {
            Presence::Own(_) => false,
            _ if page.container.load(SeqCst) == host::container() => self.process().has_ended(),
            _ => !HostMemory::is_served_by(page.process_token.load(SeqCst)),
        }
    }

    pub fn say_unmapped(&self) {
        self.page().unmapped.store(true, SeqCst);
    }

    pub fn maps_its_peers(&self) -> bool {
        !self.page().unmapped.load(SeqCst) && !self.has_ended()
    }
}
