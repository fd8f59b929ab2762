//! A rank's *inbox*: host memory with the layout of its arena, for messages from peers that cannot write to
//! its device memory.
//!
//! Ranks of its host that have no peer access to it write there themselves, and its proxy thread writes
//! what comes from other hosts. Each slot and flag has one sender, so no two of them write to the same
//! place.

use crate::{Address, Backend, Buffer, Device, Result};
use msccl_devices::{BufferInternals, DeviceInternals, Export, Import, MemoryKind};
use msccl_wiring::ArenaLayout;

pub(crate) struct Inbox {
    device: Device,
    memory: Memory,
    /// Where this process's GPUs have it.
    pub on_device: Address,
}

enum Memory {
    /// The driver's own pinned memory, which no other process can map.
    Pinned(Buffer),
    Shared(Buffer),
    Imported(Import),
}

impl Memory {
    fn address(&self) -> Address {
        match self {
            Memory::Pinned(buffer) | Memory::Shared(buffer) => buffer.address(),
            Memory::Imported(import) => import.address,
        }
    }
}

impl Inbox {
    /// `shared` says that other processes will map it.
    pub fn new(device: &Device, layout: &ArenaLayout, shared: bool) -> Result<Inbox> {
        let bytes = layout.bytes as usize;
        if shared {
            let buffer = Device::open(Backend::Cpu, 0)?.allocate_as(bytes, MemoryKind::Shared)?;
            return Self::pin(device, Memory::Shared(buffer), bytes);
        }
        let buffer = device.allocate_as(bytes, MemoryKind::Host)?;
        layout.flags().into_iter().try_for_each(|flags| buffer.zero_fresh(flags))?;
        let on_device = buffer.address();
        Ok(Inbox { device: device.clone(), memory: Memory::Pinned(buffer), on_device })
    }

    /// That of a rank in another process.
    pub fn import(device: &Device, export: &Export) -> Result<Inbox> {
        let import = Device::open(Backend::Cpu, 0)?.import(export)?;
        Self::pin(device, Memory::Imported(import), export.bytes as usize)
    }

    fn pin(device: &Device, memory: Memory, bytes: usize) -> Result<Inbox> {
        // SAFETY: the inbox owns the mapping, and unpins it first.
        let on_device = unsafe { device.driver().pin(memory.address(), bytes) }?;
        Ok(Inbox { device: device.clone(), memory, on_device })
    }

    pub fn on_host(&self) -> Address {
        self.memory.address()
    }

    fn shared(&self) -> Option<&Buffer> {
        if let Memory::Shared(buffer) = &self.memory { Some(buffer) } else { None }
    }

    pub fn export(&self) -> Result<Option<Export>> {
        self.shared().map(Buffer::export).transpose()
    }

    pub fn end_export(&self) {
        self.shared().into_iter().for_each(Buffer::end_export);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        if !matches!(self.memory, Memory::Pinned(_)) {
            // SAFETY: it was pinned, and its holders keep it until their calls have ended.
            unsafe { self.device.driver().unpin(self.on_host()) }
        }
    }
}
