//! The types and constants of `hip_runtime_api.h` that the back end uses.
//!
//! The crate `hip-runtime-sys` has them too, but it builds only where HIP is installed, and always
//! links it. `tests/hip_runtime/declarations` compares this file and `functions.rs` with that crate.
//! C's enums are integers here, since a newer runtime may return a value that no list has.

#![allow(non_camel_case_types, non_upper_case_globals)]

use std::ffi::{c_char, c_uint, c_void};

pub type hipError_t = c_uint;
pub type hipDeviceAttribute_t = c_uint;
pub type hipMemcpyKind = c_uint;
pub type hipStreamCaptureMode = c_uint;
pub type hipStreamCaptureStatus = c_uint;

pub type hipEvent_t = *mut c_void;
pub type hipFunction_t = *mut c_void;
pub type hipGraph_t = *mut c_void;
pub type hipGraphExec_t = *mut c_void;
pub type hipGraphNode_t = *mut c_void;
pub type hipModule_t = *mut c_void;
pub type hipStream_t = *mut c_void;
pub type hipUserObject_t = *mut c_void;
pub type hipHostFn_t = Option<unsafe extern "C" fn(*mut c_void)>;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct hipIpcMemHandle_t {
    pub reserved: [c_char; 64],
}

/// The layout before ROCm 6, which later releases keep under the symbol `hipGetDeviceProperties`.
#[repr(C, align(8))]
pub struct hipDeviceProp_t(pub [u8; 792]);
/// Where `gcnArchName` starts in that.
pub const ARCH_NAME_OFFSET: usize = 396;

pub const hipSuccess: hipError_t = 0;
pub const hipErrorNoDevice: hipError_t = 100;
pub const hipErrorNotReady: hipError_t = 600;
pub const hipErrorPeerAccessAlreadyEnabled: hipError_t = 704;

pub const hipDeviceAttributeMultiprocessorCount: hipDeviceAttribute_t = 63;
pub const hipMemcpyHostToDevice: hipMemcpyKind = 1;
pub const hipMemcpyDeviceToHost: hipMemcpyKind = 2;
pub const hipStreamCaptureModeThreadLocal: hipStreamCaptureMode = 1;
pub const hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
pub const hipStreamCaptureStatusNone: hipStreamCaptureStatus = 0;

pub const hipDeviceMallocFinegrained: c_uint = 1;
pub const hipEventDefault: c_uint = 0;
pub const hipEventDisableTiming: c_uint = 2;
pub const hipGraphUserObjectMove: c_uint = 1;
pub const hipHostMallocPortable: c_uint = 1;
pub const hipHostMallocMapped: c_uint = 2;
pub const hipHostMallocCoherent: c_uint = 0x4000_0000;
pub const hipHostRegisterPortable: c_uint = 1;
pub const hipHostRegisterMapped: c_uint = 2;
pub const hipStreamNonBlocking: c_uint = 1;
pub const hipStreamSetCaptureDependencies: c_uint = 1;
pub const hipUserObjectNoDestructorSync: c_uint = 1;

// These two are newer than the crate, or not HIP's own.
pub const hipDeviceMallocUncached: c_uint = 3;
pub const HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
