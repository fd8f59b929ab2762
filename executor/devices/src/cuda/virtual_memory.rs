//! Memory whose addresses and pages are made apart, by the driver's virtual memory calls.
//!
//! An arena is of this kind for two reasons. Its pages can be given back while captured graphs keep
//! its addresses. And the driver counts every mapping of the pages, so their owner may free them, or
//! die, while a peer still stores to them. It is also the only kind that another host can map.

use super::{Attribute, Cuda, attribute};
use crate::descriptors::{self, Offer};
use crate::{Address, Export};
use cudarc::driver::sys;
use msccl_base::{Error, Result, lock};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FABRIC: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
/// Precedes a fabric handle in an export, since an IPC handle has the same length.
const FABRIC_TAG: &[u8] = b"fabric";

/// How other processes get the pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    /// By a file descriptor, which only reaches those of this host.
    Descriptor,
    /// By a fabric handle, which is plain bytes and serves on all hosts of the NVLink domain.
    Fabric,
}

impl Sharing {
    pub fn of(export: &Export) -> Sharing {
        fabric_handle(export).map_or(Sharing::Descriptor, |_| Sharing::Fabric)
    }
}

fn fabric_handle(export: &Export) -> Option<sys::CUmemFabricHandle> {
    let data = export.handle.strip_prefix(FABRIC_TAG)?.try_into().ok()?;
    Some(sys::CUmemFabricHandle { data })
}

fn import_pages(export: &Export) -> Result<sys::CUmemGenericAllocationHandle> {
    let mut pages = 0;
    if let Some(mut handle) = fabric_handle(export) {
        cu!(cuMemImportFromShareableHandle(&mut pages, (&raw mut handle).cast(), FABRIC))?;
    } else {
        let descriptor = descriptors::take(&export.handle)?;
        let number = descriptor.as_raw_fd() as usize;
        cu!(cuMemImportFromShareableHandle(&mut pages, number as *mut _, DESCRIPTOR))?;
    }
    Ok(pages)
}

#[derive(Default)]
pub(super) struct Reservations {
    by_address: BTreeMap<Address, Reservation>,
    /// This process's other GPUs that may reach our memory. Peer access alone does not cover it.
    pub readers: BTreeSet<sys::CUdevice>,
}

struct Reservation {
    bytes: usize,
    sharing: Sharing,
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
    pub(super) fn check_fabric_handles(&self) -> Result<()> {
        let supported = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
        if !self.has_virtual_memory {
            Err(Error::device(
                "fabric handles need virtual memory, which is off (NCCL_CUMEM_ENABLE)",
            ))
        } else if attribute(self.device, supported)? == 0 {
            Err(Error::device("the driver has no fabric handles for this GPU"))
        } else {
            Ok(())
        }
    }

    fn properties(&self, sharing: Sharing) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: if sharing == Sharing::Fabric { FABRIC } else { DESCRIPTOR },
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
    pub(super) fn reserve_and_map(
        &self,
        bytes: usize,
        sharing: Sharing,
        export: Option<&Export>,
    ) -> Result<Address> {
        let (mut page, mut address) = (0, 0);
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        cu!(cuMemGetAllocationGranularity(&mut page, &self.properties(sharing), recommended))?;
        let bytes = bytes.next_multiple_of(page);
        cu!(cuMemAddressReserve(&mut address, bytes, page, 0, 0))?;
        lock(&self.reservations)
            .by_address
            .insert(address, Reservation { bytes, sharing, pages: None, offer: None });
        self.map(address, export).map(|()| address).inspect_err(|_| self.unreserve(address))
    }

    pub(super) fn map(&self, address: Address, export: Option<&Export>) -> Result<()> {
        // This may wait for the exporter, so it must not happen under the lock.
        let imported = export.map(import_pages).transpose()?;
        let Reservations { by_address, readers } = &mut *lock(&self.reservations);
        let Some(reservation) = by_address.get_mut(&address).filter(|it| it.pages.is_none()) else {
            return imported.map_or(Ok(()), |pages| cu!(cuMemRelease(pages)));
        };
        let (mut pages, bytes) = (imported.unwrap_or(0), reservation.bytes);
        if imported.is_none() {
            cu!(cuMemCreate(&mut pages, bytes, &self.properties(reservation.sharing), 0))?;
        }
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
        let Some(Reservation { bytes, sharing, pages: Some(pages), offer }) =
            reservations.by_address.get_mut(&address)
        else {
            return Ok(None);
        };
        let export = |handle| Some(Export { handle, base: address, bytes: *bytes as u64 });
        if *sharing == Sharing::Fabric {
            let mut handle = sys::CUmemFabricHandle { data: [0; 64] };
            cu!(cuMemExportToShareableHandle((&raw mut handle).cast(), *pages, FABRIC, 0))?;
            return Ok(export([FABRIC_TAG, &handle.data].concat()));
        }
        let mut descriptor = -1;
        cu!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), *pages, DESCRIPTOR, 0))?;
        // SAFETY: the driver has made the descriptor for us.
        let offer = offer.insert(Offer::new(unsafe { OwnedFd::from_raw_fd(descriptor) })?);
        Ok(export(offer.name.to_vec()))
    }

    pub(super) fn withdraw_offer(&self, address: Address) {
        lock(&self.reservations).by_address.entry(address).and_modify(|it| it.offer = None);
    }
}
