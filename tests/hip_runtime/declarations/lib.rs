//! Compiles only if the back end's declarations of HIP agree with those of `hip-runtime-sys`, which
//! bindgen made from HIP's headers.

// The crate's names come through the glob, so in `functions.rs` the types below are the crate's.
use hip_runtime_sys::{self as theirs, *};
use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::mem::offset_of;

#[allow(dead_code)]
#[path = "../../../executor/devices/src/hip/sys.rs"]
mod ours;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        $(const _: unsafe extern "C" fn($($argument),*) -> $result = theirs::$name;)*
    };
}

include!("../../../executor/devices/src/hip/functions.rs");

macro_rules! same_layout {
    ($($name:ident)*) => {$(
        const _: () = assert!(size_of::<ours::$name>() == size_of::<theirs::$name>());
        const _: () = assert!(align_of::<ours::$name>() == align_of::<theirs::$name>());
    )*};
}

same_layout! {
    hipDeviceAttribute_t hipDeviceProp_t hipError_t hipEvent_t hipFunction_t hipGraphExec_t
    hipGraphNode_t hipGraph_t hipHostFn_t hipIpcMemHandle_t hipMemcpyKind hipModule_t
    hipStreamCaptureMode hipStreamCaptureStatus hipStream_t hipUserObject_t
}
const _: () = assert!(ours::ARCH_NAME_OFFSET == offset_of!(hipDeviceProp_t, gcnArchName));

macro_rules! same_value {
    ($($scope:ident { $($name:ident)* })*) => {
        $($(const _: () = assert!(ours::$name == $scope::$name as u32);)*)*
    };
}

same_value! {
    hipError_t { hipSuccess hipErrorNoDevice hipErrorNotReady hipErrorPeerAccessAlreadyEnabled }
    hipDeviceAttribute_t { hipDeviceAttributeMultiprocessorCount }
    hipMemcpyKind { hipMemcpyHostToDevice hipMemcpyDeviceToHost }
    hipStreamCaptureMode { hipStreamCaptureModeThreadLocal hipStreamCaptureModeRelaxed }
    hipStreamCaptureStatus { hipStreamCaptureStatusNone }
    hipStreamUpdateCaptureDependenciesFlags { hipStreamSetCaptureDependencies }
    hipUserObjectFlags { hipUserObjectNoDestructorSync }
    hipUserObjectRetainFlags { hipGraphUserObjectMove }
    theirs {
        hipDeviceMallocFinegrained hipEventDefault hipEventDisableTiming hipHostMallocPortable
        hipHostMallocMapped hipHostMallocCoherent hipHostRegisterPortable hipHostRegisterMapped
        hipStreamNonBlocking
    }
}
