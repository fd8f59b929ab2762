//! Memory whose addresses and pages are made apart, by the driver's virtual memory calls.
//!
//! An arena is of this kind for two reasons. Its pages can be given back while captured graphs keep
//! its addresses. And the driver counts every mapping of the pages, so their owner may free them, or
//! die, while a peer still stores to them.

use super::{Attribute, Cuda, attribute};
use crate::descriptors::{self, Offer};
use crate::{Address, Export};
use cudarc::driver::sys;
use msccl_base::{Result, lock};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

#[derive(Default)]
pub(super) struct Reservations {
    by_address: BTreeMap<Address, Reservation>,
    /// This process's other GPUs that may reach our memory. Peer access alone does not cover it.
    pub readers: BTreeSet<sys::CUdevice>,
}

struct Reservation {
    bytes: usize,
    /// `None` while nothing is mapped there.
    pages: Option<sys::CUmemGenericAllocationHandle>,
    offer: Option<Offer>,
}

fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// NCCL_CUMEM_ENABLE=0 turns it off, as in NCCL.
pub(super) fn is_usable(device: sys::CUdevice) -> bool {
    let needed = [
        Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
        Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    ];
    needed.into_iter().all(|name| attribute(device, name).is_ok_and(|it| it != 0))
        && msccl_base::variables::get("NCCL_CUMEM_ENABLE").is_none_or(|it| it.trim() != "0")
}

impl Cuda {
    fn properties(&self) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: location(self.device),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        }
    }

    pub(super) fn is_reserved(&self, address: Address) -> bool {
        lock(&self.reservations).by_address.contains_key(&address)
    }

    /// Reserves addresses, and maps a peer's pages there, or else new ones.
    pub(super) fn reserve_and_map(&self, bytes: usize, export: Option<&Export>) -> Result<Address> {
        let (mut page, mut address) = (0, 0);
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        cu!(cuMemGetAllocationGranularity(&mut page, &self.properties(), recommended))?;
        let bytes = bytes.next_multiple_of(page);
        cu!(cuMemAddressReserve(&mut address, bytes, page, 0, 0))?;
        lock(&self.reservations)
            .by_address
            .insert(address, Reservation { bytes, pages: None, offer: None });
        self.map(address, export).map(|()| address).inspect_err(|_| self.unreserve(address))
    }

    pub(super) fn map(&self, address: Address, export: Option<&Export>) -> Result<()> {
        let imported = export.map(|it| descriptors::take(&it.handle)).transpose()?;
        let Reservations { by_address, readers } = &mut *lock(&self.reservations);
        let Some(reservation) = by_address.get_mut(&address).filter(|it| it.pages.is_none()) else {
            return Ok(());
        };
        let (mut pages, bytes) = (0, reservation.bytes);
        match &imported {
            Some(descriptor) => cu!(cuMemImportFromShareableHandle(
                &mut pages,
                descriptor.as_raw_fd() as usize as *mut _,
                DESCRIPTOR
            )),
            None => cu!(cuMemCreate(&mut pages, bytes, &self.properties(), 0)),
        }?;
        cu!(cuMemMap(address, bytes, 0, pages, 0)).inspect_err(|_| _ = cu!(cuMemRelease(pages)))?;
        reservation.pages = Some(pages);
        // Each rank maps a peer's pages for itself.
        let devices = readers.iter().filter(|_| imported.is_none()).chain([&self.device]);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> =
            devices.map(|&it| sys::CUmemAccessDesc { location: location(it), flags }).collect();
        cu!(cuMemSetAccess(address, bytes, access.as_ptr(), access.len()))
    }

    /// Unlike freeing, this waits for no kernel.
    pub(super) fn unmap(&self, address: Address) -> Result<()> {
        let mut reservations = lock(&self.reservations);
        let Some(reservation) = reservations.by_address.get_mut(&address) else { return Ok(()) };
        reservation.offer = None;
        let Some(pages) = reservation.pages.take() else { return Ok(()) };
        cu!(cuMemUnmap(address, reservation.bytes)).and(cu!(cuMemRelease(pages)))
    }

    pub(super) fn unreserve(&self, address: Address) {
        let _ = self.unmap(address);
        if let Some(reservation) = lock(&self.reservations).by_address.remove(&address) {
            let _ = cu!(cuMemAddressFree(address, reservation.bytes));
        }
    }

    /// `None` for other memory.
    pub(super) fn export_reserved(&self, address: Address) -> Result<Option<Export>> {
        let mut reservations = lock(&self.reservations);
        let Some(Reservation { bytes, pages: Some(pages), offer }) =
            reservations.by_address.get_mut(&address)
        else {
            return Ok(None);
        };
        let mut descriptor = -1;
        cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), *pages, DESCRIPTOR, 0))?;
        // SAFETY: the driver has made the descriptor for us.
        let offer = offer.insert(Offer::new(unsafe { OwnedFd::from_raw_fd(descriptor) })?);
        Ok(Some(Export { handle: offer.name.to_vec(), base: address, bytes: *bytes as u64 }))
    }

    pub(super) fn withdraw_offer(&self, address: Address) {
        lock(&self.reservations).by_address.entry(address).and_modify(|it| it.offer = None);
    }
}
