//! NVIDIA's GPUs and their links, from NVML. It asks what NCCL asks, so that both see one machine.

use crate::sysfs::Sysfs;
use crate::visible::Identified;
use msccl_topology::inventory::{Gpu, GpuLink, LinkEnd, bus_id};
use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, field_id, nvmlDevice_t};
use std::ffi::c_char;
use std::path::Path;

/// Calls NVML, and gives its error code, or that of a missing function if this driver lacks it.
///
/// Every use passes handles that the same started library gave, and pointers to live values of the
/// sizes that it states; that is all that these functions ask.
macro_rules! nvml {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match &$library.$function {
            // SAFETY: see above.
            Ok(function) => status(unsafe { function($($argument),*) }),
            Err(_) => Err(sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND),
        }
    };
}

fn status(code: sys::nvmlReturn_t) -> Result<(), sys::nvmlReturn_t> {
    if code == sys::nvmlReturn_enum_NVML_SUCCESS { Ok(()) } else { Err(code) }
}

fn reason(code: sys::nvmlReturn_t) -> String {
    match code {
        sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION => "no permission".into(),
        sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED => "the driver is not loaded".into(),
        sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST => "it has fallen off the bus".into(),
        sys::nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH => {
            "the driver has another version".into()
        }
        _ => format!("error {code}"),
    }
}

/// NVML counts its users, so starting and stopping it disturbs no other in this process.
struct Started(NvmlLib);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = nvml!(self.0, nvmlShutdown());
    }
}

pub fn gpus(
    library: &Path,
    sysfs: &Sysfs,
    notes: &mut Vec<String>,
) -> Result<Vec<Identified>, String> {
    // SAFETY: loading NVML runs only its own initialisers.
    let loaded = unsafe { NvmlLib::new(library) };
    let loaded = loaded.map_err(|_| format!("NVML ({}) cannot be loaded", library.display()))?;
    nvml!(loaded, nvmlInit_v2())
        .map_err(|code| format!("NVML does not start: {}", reason(code)))?;
    let (started, mut count) = (Started(loaded), 0);
    let library = &started.0;
    nvml!(library, nvmlDeviceGetCount_v2(&mut count))
        .map_err(|code| format!("NVML cannot count them: {}", reason(code)))?;
    let mut devices = Vec::new();
    for index in 0..count {
        // The count includes the GPUs that this process may not open.
        let mut handle = std::ptr::null_mut();
        match nvml!(library, nvmlDeviceGetHandleByIndex_v2(index, &mut handle)) {
            Ok(()) => devices.push(Device::new(library, handle, index)),
            Err(code) => notes.push(format!("ignored NVML's GPU {index}: {}", reason(code))),
        }
    }
    Ok(devices.iter().map(|device| device.describe(&devices, sysfs, notes)).collect())
}

struct Device<'a> {
    library: &'a NvmlLib,
    handle: nvmlDevice_t,
    bus_id: String,
}

fn text(characters: &[c_char]) -> String {
    let bytes = characters.iter().map(|it| it.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// The bus id in the record that `ask` fills. A virtual machine gives a malformed one for a device
/// that it hides.
fn ask_bus_id(
    ask: impl FnOnce(&mut sys::nvmlPciInfo_t) -> Result<(), sys::nvmlReturn_t>,
) -> Option<String> {
    // SAFETY: the record has only integers, for which zero is valid.
    let mut info = unsafe { std::mem::zeroed() };
    ask(&mut info).ok()?;
    bus_id(&text(&info.busId))
}

impl<'a> Device<'a> {
    fn new(library: &'a NvmlLib, handle: nvmlDevice_t, index: u32) -> Self {
        let bus_id = ask_bus_id(|info| nvml!(library, nvmlDeviceGetPciInfo_v3(handle, info)));
        Device { library, handle, bus_id: bus_id.unwrap_or_else(|| format!("NVML's GPU {index}")) }
    }

    fn describe(&self, all: &[Device<'_>], sysfs: &Sysfs, notes: &mut Vec<String>) -> Identified {
        const ROOM: u32 = sys::NVML_DEVICE_NAME_V2_BUFFER_SIZE;
        let Device { library, handle, .. } = *self;
        let (mut name, mut uuid) = ([0; ROOM as usize], [0; ROOM as usize]);
        let (mut major, mut minor) = (0, 0);
        let named = nvml!(library, nvmlDeviceGetName(handle, name.as_mut_ptr(), ROOM));
        let _ = nvml!(library, nvmlDeviceGetUUID(handle, uuid.as_mut_ptr(), ROOM));
        let known =
            nvml!(library, nvmlDeviceGetCudaComputeCapability(handle, &mut major, &mut minor));
        let mut links = Vec::<GpuLink>::new();
        for link in
            (0..sys::NVML_NVLINK_MAX_LINKS).filter(|&link| self.carries_peer_traffic(link, major))
        {
            let to = self.far_end(link, all, sysfs).unwrap_or_else(|| {
                let note =
                    "assumed, as NCCL does, that NVLinks to hidden devices lead to an NVSwitch";
                if !notes.iter().any(|it| it == note) {
                    notes.push(note.into());
                }
                LinkEnd::NvSwitch
            });
            match links.iter_mut().find(|it| it.to == to) {
                Some(same) => same.count += 1.0,
                None => links.push(GpuLink { to, count: 1.0, gb_per_s: None }),
            }
        }
        let nvlink_domain = self.nvlink_domain().unwrap_or_else(|problem| {
            notes.push(format!("found no NVLink domain for {}: {problem}", self.bus_id));
            None
        });
        // A GPU that has lost its links may still be registered with the fabric.
        let nvlink_domain =
            nvlink_domain.filter(|_| links.iter().any(|it| it.to == LinkEnd::NvSwitch));
        links.extend(self.links_to_cpu());
        let unreachable =
            all.iter().filter(|peer| peer.handle != handle && self.lacks_access_to(peer));
        let gpu = Gpu {
            bus_id: self.bus_id.clone(),
            model: named.ok().map(|()| text(&name)),
            arch: known.ok().map(|()| format!("sm_{}", 10 * major + minor)),
            links,
            nvlink_domain,
            without_peer_access: unreachable.map(|peer| peer.bus_id.clone()).collect(),
            ..Gpu::default()
        };
        Identified { uuid: text(&uuid), gpu }
    }

    /// `None` for a GPU whose NVLinks stay within its host. Those on an HGX board's switches are
    /// registered with a fabric too, but have a cluster UUID of zeros.
    fn nvlink_domain(&self) -> Result<Option<String>, String> {
        // Later versions of the record only add to the second, which all drivers for CUDA 12.8 know.
        let version = 2 << 24 | size_of::<sys::nvmlGpuFabricInfo_v2_t>() as u32;
        // SAFETY: the record has only integers, for which zero is valid.
        let mut info = sys::nvmlGpuFabricInfoV_t { version, ..unsafe { std::mem::zeroed() } };
        if nvml!(self.library, nvmlDeviceGetGpuFabricInfoV(self.handle, &mut info)).is_err() {
            return Ok(None);
        }
        match u32::from(info.state) {
            sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => return Ok(None),
            sys::NVML_GPU_FABRIC_STATE_COMPLETED => status(info.status).map_err(|code| {
                format!("its registration with the fabric has failed: {}", reason(code))
            })?,
            _ => return Err("its registration with the fabric is not complete".into()),
        }
        let cluster = u128::from_be_bytes(info.clusterUuid);
        Ok((cluster != 0).then(|| format!("{cluster:032x}.{}", info.cliqueId)))
    }

    /// A field whose value is an unsigned integer. `scope` is the number of a link.
    fn field(&self, field: u32, scope: u32) -> Option<u32> {
        // SAFETY: the record has only numbers, for which zero is valid.
        let zeroed = unsafe { std::mem::zeroed() };
        let mut record = sys::nvmlFieldValue_t { fieldId: field, scopeId: scope, ..zeroed };
        nvml!(self.library, nvmlDeviceGetFieldValues(self.handle, 1, &mut record)).ok()?;
        // The call succeeds even if the field does not.
        status(record.nvmlReturn).ok()?;
        // SAFETY: all of the union was initialised, and any bits are an integer.
        Some(unsafe { record.value.uiVal })
    }

    fn carries_peer_traffic(&self, link: u32, major: i32) -> bool {
        let Device { library, handle, .. } = *self;
        let (mut capable, mut state) = (0, 0);
        let peer_access = sys::nvmlNvLinkCapability_enum_NVML_NVLINK_CAP_P2P_SUPPORTED;
        // From Hopper on, a link's state is a field.
        let field = || self.field(field_id::NVML_FI_DEV_NVLINK_GET_STATE, link);
        let state = (major >= 9).then(field).flatten().or_else(|| {
            nvml!(library, nvmlDeviceGetNvLinkState(handle, link, &mut state)).ok().map(|()| state)
        });
        state == Some(sys::nvmlEnableState_enum_NVML_FEATURE_ENABLED)
            && nvml!(
                library,
                nvmlDeviceGetNvLinkCapability(handle, link, peer_access, &mut capable)
            )
            .is_ok()
            && capable != 0
    }

    /// `None` if neither NVML nor sysfs knows what is there.
    fn far_end(&self, link: u32, all: &[Device<'_>], sysfs: &Sysfs) -> Option<LinkEnd> {
        let Device { library, handle, .. } = *self;
        let bus_id = ask_bus_id(|info| {
            nvml!(library, nvmlDeviceGetNvLinkRemotePciInfo_v2(handle, link, info))
        });
        let mut kind = 0;
        let told = nvml!(library, nvmlDeviceGetNvLinkRemoteDeviceType(handle, link, &mut kind));
        match told.map(|()| kind) {
            Ok(sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH) => {
                Some(LinkEnd::NvSwitch)
            }
            Ok(sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_IBMNPU) => {
                Some(LinkEnd::Cpu)
            }
            Ok(sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_GPU) => {
                Some(LinkEnd::Gpu(bus_id.unwrap_or_default()))
            }
            _ if all.iter().any(|it| Some(&it.bus_id) == bus_id.as_ref()) => {
                bus_id.map(LinkEnd::Gpu)
            }
            _ => Some(LinkEnd::of_class(Some(sysfs.class(bus_id.as_ref()?)?), bus_id?)),
        }
    }

    /// The chip-to-chip links of a GPU that shares its module with a Grace CPU.
    fn links_to_cpu(&self) -> impl Iterator<Item = GpuLink> {
        let links = 0..self.field(field_id::NVML_FI_DEV_C2C_LINK_COUNT, 0).unwrap_or(0);
        let up = links
            .filter(|&it| self.field(field_id::NVML_FI_DEV_C2C_LINK_GET_STATUS, it) == Some(1));
        let rates = up.filter_map(|it| self.field(field_id::NVML_FI_DEV_C2C_LINK_GET_MAX_BW, it));
        rates.filter(|&mb_per_s| mb_per_s > 0).map(|mb_per_s| GpuLink {
            to: LinkEnd::Cpu,
            count: 1.0,
            gb_per_s: Some(f64::from(mb_per_s) / 1e3),
        })
    }

    /// Kernels both store to a peer and load from it, and NVML answers for each apart.
    fn lacks_access_to(&self, peer: &Device<'_>) -> bool {
        let is_denied = |kind| {
            let mut state = 0;
            nvml!(self.library, nvmlDeviceGetP2PStatus(self.handle, peer.handle, kind, &mut state))
                .is_ok()
                && state != sys::nvmlGpuP2PStatus_enum_NVML_P2P_STATUS_OK
        };
        is_denied(sys::nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_READ)
            || is_denied(sys::nvmlGpuP2PCapsIndex_enum_NVML_P2P_CAPS_INDEX_WRITE)
    }
}
