//! `ncclCommQueryProperties`. Programs ask it whether there is a device API, and fall back if not.

use crate::comm::Handle;
use crate::config::{Head, check_head};
use crate::status::{Status, entry, required};
use std::ffi::c_int;

/// The start of `ncclCommProperties_t`, after its head. Later releases append more features, and
/// zero says of each that it is absent.
#[repr(C)]
struct Properties {
    rank: c_int,
    ranks: c_int,
    device: c_int,
    nvml_device: c_int,
    /// `deviceApiSupport` and `multimemSupport` with their padding, and `ginType`.
    features: [c_int; 2],
    /// Teams of ranks whose kernels can load and store each other's memory.
    teams: c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommQueryProperties(comm: Handle, properties: *mut Head) -> Status {
    entry("ncclCommQueryProperties", || {
        let comm = comm.find()?;
        let comm = comm.get()?;
        // SAFETY: the record is null, or starts with a head.
        let head = required(unsafe { properties.as_ref() }, "props")?;
        let room = check_head(head, "props", "NCCL_COMM_PROPERTIES_INITIALIZER")?;
        let room = room - size_of::<Head>();
        let answer = Properties {
            rank: comm.rank() as c_int,
            ranks: comm.ranks() as c_int,
            device: comm.device().ordinal() as c_int,
            nvml_device: -1,
            features: [0; 2],
            teams: comm.ranks() as c_int,
        };
        // SAFETY: the record is as long as its head says.
        unsafe {
            let fields = properties.add(1).cast::<u8>();
            fields.write_bytes(0, room);
            fields.copy_from((&raw const answer).cast(), room.min(size_of::<Properties>()));
        }
        Ok(())
    })
}
