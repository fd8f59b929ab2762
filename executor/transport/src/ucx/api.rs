//! The few functions and records of UCX's `ucp.h` that we use. Each record says in a mask which of
//! its fields are set, so these declarations also serve later versions.

use crate::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

pub const VERSION: (c_uint, c_uint) = (1, 13);

/// A pointer to one of UCX's own objects.
pub type Handle = usize;

#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(pub i8);

impl Status {
    pub const OK: Status = Status(0);
    pub const IN_PROGRESS: Status = Status(1);
    pub const BUSY: Status = Status(-15);
    pub const CANCELLED: Status = Status(-16);

    /// Whether an operation has failed because its connection has, and not for a cause on this host.
    pub fn is_loss_of_connection(self) -> bool {
        const UNREACHABLE: i8 = -6;
        const CANCELLED: i8 = Status::CANCELLED.0;
        const NOT_CONNECTED: i8 = -24;
        const RESET: i8 = -25;
        // The range is that of the failures of links and endpoints.
        matches!(self.0, UNREACHABLE | CANCELLED | NOT_CONNECTED | RESET | -89..=-40)
    }

    /// An operation gives a request if it goes on, and otherwise its status in the same word.
    pub fn of_operation(outcome: Handle) -> Status {
        match outcome as isize {
            status @ -100..=0 => Status(status as i8),
            _ => Status::IN_PROGRESS,
        }
    }
}

#[repr(C)]
#[derive(Default)]
pub struct ContextParams {
    pub mask: u64,
    pub features: u64,
    pub unused: [u64; 8],
}

impl ContextParams {
    pub const FEATURES: u64 = 1;
    pub const FEATURE_PUTS: u64 = 1 << 1;
    pub const FEATURE_WAKEUP: u64 = 1 << 4;
    pub const FEATURE_MESSAGES: u64 = 1 << 6;
}

#[repr(C)]
#[derive(Default)]
pub struct ContextAttributes {
    pub mask: u64,
    pub unused: [u64; 2],
    /// A bit for each type of memory that its transports know.
    pub memory_types: u64,
    pub unused_too: [u64; 5],
}

impl ContextAttributes {
    pub const MEMORY_TYPES: u64 = 1 << 2;
}

#[repr(C)]
#[derive(Default)]
pub struct MapParams {
    pub mask: u64,
    pub address: u64,
    pub bytes: u64,
    pub unused: u64,
    pub memory_type: c_uint,
    pub unused_too: u64,
}

impl MapParams {
    pub const RANGE_AND_MEMORY_TYPE: u64 = 0b1_0011;
}

#[repr(C)]
#[derive(Default)]
pub struct WorkerParams {
    pub mask: u64,
    pub thread_mode: c_uint,
    pub unused: [u64; 19],
    pub flags: u64,
    pub unused_too: [u64; 3],
}

impl WorkerParams {
    pub const THREAD_MODE: u64 = 1;
    pub const FLAGS: u64 = 1 << 5;
    pub const ONE_THREAD_AT_A_TIME: c_uint = 1;
    pub const IGNORE_REQUEST_LEAK: u64 = 1;
}

#[repr(C)]
#[derive(Default)]
pub struct WorkerAttributes {
    pub mask: u64,
    pub thread_mode: c_uint,
    pub address_flags: u32,
    pub address: usize,
    pub address_bytes: usize,
    pub unused: [u64; 6],
}

impl WorkerAttributes {
    pub const ADDRESS: u64 = 1 << 1;
    pub const ADDRESS_FLAGS: u64 = 1 << 2;
    pub const NETWORK_ONLY: u32 = 1;
}

#[repr(C)]
pub struct EndpointParams {
    pub mask: u64,
    pub address: *const u8,
    pub error_mode: c_uint,
    pub on_error: unsafe extern "C" fn(*mut c_void, Handle, Status),
    pub argument: *mut c_void,
    pub unused: [u64; 8],
}

impl EndpointParams {
    pub const ADDRESS_AND_ERROR_HANDLING: u64 = 0b111;
    pub const REPORT_PEER_FAILURE: c_uint = 1;
}

#[repr(C)]
#[derive(Default)]
pub struct RequestParams {
    pub mask: u32,
    pub flags: u32,
    pub unused: [u64; 5],
    /// Zero is the host's memory.
    pub memory_type: c_uint,
    pub unused_too: u64,
    pub registration: Handle,
}

impl RequestParams {
    pub const FLAGS: u32 = 1 << 4;
    pub const MEMORY_TYPE: u32 = 1 << 6;
    pub const REGISTRATION: u32 = 1 << 8;
    pub const CLOSE_AT_ONCE: u32 = 1;
    pub const SEND_EAGERLY: u32 = 1 << 1;
}

/// Takes the argument, the header, the body and the arrival's attributes.
pub type OnMessage =
    unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut u8, usize, *const u64) -> Status;

#[repr(C)]
pub struct HandlerParams {
    pub mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub on_message: OnMessage,
    pub argument: *mut c_void,
}

impl HandlerParams {
    pub const ALL: u64 = 0b1111;
    pub const WHOLE_MESSAGES: u32 = 1;
    /// Among an arrival's attributes: the body is still with the sender.
    pub const RENDEZVOUS: u64 = 1 << 17;
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn load() -> std::result::Result<Api, libloading::Error> {
            // SAFETY: these are the signatures of `ucp.h`, and the library is never unloaded.
            unsafe {
                let library = Box::leak(Box::new(libloading::Library::new("libucp.so.0")?));
                Ok(Api { $($name: *library.get(stringify!($name))?,)* })
            }
        }
    };
}

functions! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucs_status_string(Status) -> *const c_char;
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const ContextParams, Handle, *mut Handle) -> Status;
    ucp_cleanup(Handle);
    ucp_context_query(Handle, *mut ContextAttributes) -> Status;
    ucp_mem_map(Handle, *const MapParams, *mut Handle) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> Status;
    ucp_rkey_buffer_release(*mut u8);
    ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> Status;
    ucp_rkey_destroy(Handle);
    ucp_put_nbx(Handle, *const u8, usize, u64, Handle, *const RequestParams) -> Handle;
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_query(Handle, *mut WorkerAttributes) -> Status;
    ucp_worker_release_address(Handle, usize);
    ucp_worker_set_am_recv_handler(Handle, *const HandlerParams) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_flush_nbx(Handle, *const RequestParams) -> Handle;
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_arm(Handle) -> Status;
    ucp_ep_create(Handle, *const EndpointParams, *mut Handle) -> Status;
    ucp_ep_print_info(Handle, *mut libc::FILE);
    ucp_ep_flush_nbx(Handle, *const RequestParams) -> Handle;
    ucp_ep_close_nbx(Handle, *const RequestParams) -> Handle;
    ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, *const RequestParams) -> Handle;
    ucp_am_recv_data_nbx(Handle, Handle, *mut u8, usize, *const RequestParams) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_free(Handle);
}

impl Api {
    pub fn get() -> Result<&'static Api> {
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| {
            let missing = |cause: String| {
                let (major, minor) = VERSION;
                let message = format!(
                    "ranks on several hosts need UCX {major}.{minor} or newer; install it (libucx0 \
                     on Debian and Ubuntu, ucx and ucx-ib on Red Hat) or add its folder to LD_LIBRARY_PATH: {cause}"
                );
                Error::new(ErrorKind::System, message)
            };
            let api = super::signals::kept(load).map_err(|cause| {
                missing(std::error::Error::source(&cause).unwrap_or(&cause).to_string())
            })?;
            let (major, minor) = api.version();
            if (major, minor) < VERSION {
                return Err(missing(format!("libucp.so.0 is of version {major}.{minor}")));
            }
            Ok(api)
        });
        LOADED.as_ref().map_err(Error::clone)
    }

    pub fn version(&self) -> (c_uint, c_uint) {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to live numbers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut 0) };
        (major, minor)
    }

    /// Frees a request that has ended.
    ///
    /// # Safety
    /// The request is live, and is not used again unless it is still in progress.
    pub unsafe fn finish(&self, request: Handle) -> Status {
        // SAFETY: as the caller promises.
        unsafe {
            let status = (self.ucp_request_check_status)(request);
            if status != Status::IN_PROGRESS {
                (self.ucp_request_free)(request);
            }
            status
        }
    }

    pub fn describe(&self, status: Status) -> String {
        // SAFETY: every status has a static C string.
        unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy().into_owned()
    }

    pub fn check(&self, status: Status, action: impl std::fmt::Display) -> Result<()> {
        if status == Status::OK {
            return Ok(());
        }
        let message = format!("UCX cannot {action}: {}", self.describe(status));
        Err(Error::new(ErrorKind::System, message))
    }
}
