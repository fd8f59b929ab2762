//! The CPU's memory. What other processes map is a nameless file, which only its user can open and
//! which is gone when the last process that maps it ends, however it ends. Others open it through
//! `/proc`, or from another container ask its owner for a descriptor.

use super::{Address, Backend, DeviceInfo, Driver, Export, Gpu, MemoryKind, Path, PeerAccess};
use crate::descriptors::{self, Offer};
use crate::{Error, Result};
use msccl_base::fork::PerProcess;
use msccl_base::{host, lock};
use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Mutex;

pub struct HostMemory {
    info: DeviceInfo,
}

/// The files that other processes may still map, with their sizes, by where they are mapped here.
static FILES: PerProcess<Mutex<BTreeMap<Address, (File, u64)>>> = PerProcess::new();

impl Default for HostMemory {
    fn default() -> Self {
        let (name, identity) = ("CPU".to_owned(), String::new());
        let info = DeviceInfo { backend: Backend::Cpu, ordinal: 0, name, identity };
        HostMemory { info }
    }
}

/// The name under which the process with this token serves its files.
fn service(token: u64) -> [u8; 16] {
    bytemuck::cast([token, 0])
}

impl HostMemory {
    /// From now on, processes of other containers can import what this one exports.
    pub fn serve_other_containers() -> Result<()> {
        static SERVICE: PerProcess<Mutex<Option<Offer>>> = PerProcess::new();
        let find = |inode| {
            let files = lock(FILES.get());
            let is_it = |file: &&File| file.metadata().is_ok_and(|it| it.ino() == inode);
            Some(files.values().map(|it| &it.0).find(is_it)?.try_clone().ok()?.into())
        };
        let mut offer = lock(SERVICE.get());
        if offer.is_none() {
            *offer = Some(Offer::serving(service(host::process_token()?), find)?);
        }
        Ok(())
    }

    /// For a process that has begun to serve other containers, this is false once it has ended.
    pub fn is_served_by(token: u64) -> bool {
        descriptors::is_served(&service(token))
    }
}

fn map(bytes: usize, file: Option<&File>) -> io::Result<Address> {
    let (flags, descriptor) = match file {
        Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
    };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    match unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, descriptor, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address as Address),
    }
}

fn nameless_file(bytes: usize) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"msccl".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: nothing else owns the new descriptor.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.set_len(bytes as u64)?;
    Ok(file)
}

impl Driver for HostMemory {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn gpu(&self) -> Option<&dyn Gpu> {
        None
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<Address> {
        if kind == MemoryKind::Fabric {
            return Err(Error::device("the CPU has no fabric handles"));
        }
        let shared = matches!(kind, MemoryKind::Shared | MemoryKind::Polled);
        let allocate = || {
            let file = shared.then(|| nameless_file(bytes)).transpose()?;
            let address = map(bytes, file.as_ref())?;
            lock(FILES.get()).extend(file.map(|file| (address, (file, bytes as u64))));
            Ok(address)
        };
        allocate().map_err(Error::system(format!("allocate {bytes} bytes")))
    }

    unsafe fn free(&self, address: Address, bytes: usize, _: MemoryKind) {
        lock(FILES.get()).remove(&address);
        // SAFETY: the caller gives a whole mapping that is no longer used.
        unsafe { self.unimport(address, bytes as u64) }
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        // SAFETY: the caller gives a valid range.
        unsafe { std::ptr::copy(data.as_ptr(), address as *mut u8, data.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller gives a valid range.
        unsafe { std::ptr::copy(address as *const u8, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    /// New mappings are zero already, and untouched pages cost nothing.
    unsafe fn zero_fresh(&self, _: Address, _: usize) -> Result<()> {
        Ok(())
    }

    fn export(&self, address: Address) -> Result<Export> {
        let files = lock(FILES.get());
        let holder =
            files.range(..=address).next_back().filter(|(base, it)| address - *base < it.1);
        let Some((&base, (file, bytes))) = holder else {
            return Err(Error::usage("other processes can map only memory that msccl allocated"));
        };
        let inode = file.metadata().map_err(Error::system("inspect shared memory"))?.ino();
        let (container, token) = (host::container(), host::process_token()?);
        let words = [std::process::id().into(), file.as_raw_fd() as u64, inode, container, token];
        Ok(Export { handle: bytemuck::bytes_of(&words).to_vec(), base, bytes: *bytes })
    }

    fn import(&self, export: &Export) -> Result<Address> {
        let [process, descriptor, inode, container, token]: [u64; 5] =
            bytemuck::try_pod_read_unaligned(&export.handle).map_err(Error::remote)?;
        let import = || {
            let file = if container == host::container() {
                let path = format!("/proc/{process}/fd/{descriptor}");
                File::options().read(true).write(true).open(path)?
            } else {
                descriptors::ask(&service(token), inode)?.into()
            };
            // The owner may have freed it, and used the number for another file.
            if file.metadata()?.ino() != inode {
                return Err(io::ErrorKind::NotFound.into());
            }
            map(export.bytes as usize, Some(&file))
        };
        import().map_err(Error::system(format!("map the shared memory of process {process}")))
    }

    unsafe fn unimport(&self, address: Address, bytes: u64) {
        // SAFETY: the caller gives a whole mapping that is no longer used.
        unsafe { libc::munmap(address as *mut _, bytes as usize) };
    }

    fn end_export(&self, address: Address) {
        lock(FILES.get()).remove(&address);
    }

    fn releases_pages(&self) -> bool {
        true
    }

    /// The mapping stays, and reads as zeros. A file's pages and private ones each need their own advice.
    unsafe fn release(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        let advise = |advice| unsafe { libc::madvise(address as *mut _, bytes, advice) } == 0;
        match advise(libc::MADV_REMOVE) || advise(libc::MADV_DONTNEED) {
            true => Ok(()),
            false => Err(Error::system("release memory")(io::Error::last_os_error())),
        }
    }

    fn check_path(&self, _: &DeviceInfo) -> Result<PeerAccess> {
        Ok(PeerAccess::Yes(Path::IDEAL))
    }

    fn enable_peer(&self, _: &DeviceInfo) -> Result<()> {
        Ok(())
    }
}
