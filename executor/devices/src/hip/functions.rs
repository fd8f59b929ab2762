// The runtime's functions that the back end calls. `library.rs` makes a table of them, and
// `tests/hip_runtime/declarations` compares their types with those of `hip-runtime-sys`.

functions! {
    hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
    hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
    hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int) -> hipError_t;
    hipDeviceGetName(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
    hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> hipError_t;
    hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
    hipEventDestroy(hipEvent_t) -> hipError_t;
    hipEventElapsedTime(*mut f32, hipEvent_t, hipEvent_t) -> hipError_t;
    hipEventQuery(hipEvent_t) -> hipError_t;
    hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
    hipEventSynchronize(hipEvent_t) -> hipError_t;
    hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> hipError_t;
    hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipFree(*mut c_void) -> hipError_t;
    hipGetDevice(*mut c_int) -> hipError_t;
    hipGetDeviceCount(*mut c_int) -> hipError_t;
    hipGetDeviceProperties(*mut hipDeviceProp_t, c_int) -> hipError_t;
    hipGetErrorName(hipError_t) -> *const c_char;
    hipGetLastError() -> hipError_t;
    hipGraphAddDependencies(
        hipGraph_t, *const hipGraphNode_t, *const hipGraphNode_t, usize
    ) -> hipError_t;
    hipGraphAddEventRecordNode(
        *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
    ) -> hipError_t;
    hipGraphAddEventWaitNode(
        *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
    ) -> hipError_t;
    hipGraphDestroy(hipGraph_t) -> hipError_t;
    hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
    hipGraphInstantiate(
        *mut hipGraphExec_t, hipGraph_t, *mut hipGraphNode_t, *mut c_char, usize
    ) -> hipError_t;
    hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
    hipGraphRemoveDependencies(
        hipGraph_t, *const hipGraphNode_t, *const hipGraphNode_t, usize
    ) -> hipError_t;
    hipGraphRetainUserObject(hipGraph_t, hipUserObject_t, c_uint, c_uint) -> hipError_t;
    hipHostFree(*mut c_void) -> hipError_t;
    hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint) -> hipError_t;
    hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    hipHostRegister(*mut c_void, usize, c_uint) -> hipError_t;
    hipHostUnregister(*mut c_void) -> hipError_t;
    hipIpcCloseMemHandle(*mut c_void) -> hipError_t;
    hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
    hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
    hipMalloc(*mut *mut c_void, usize) -> hipError_t;
    hipMemGetAddressRange(*mut *mut c_void, *mut usize, *mut c_void) -> hipError_t;
    hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
    hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    ) -> hipError_t;
    hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        *mut c_int, hipFunction_t, c_int, usize
    ) -> hipError_t;
    hipPeekAtLastError() -> hipError_t;
    hipRuntimeGetVersion(*mut c_int) -> hipError_t;
    hipSetDevice(c_int) -> hipError_t;
    hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
    hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int) -> hipError_t;
    hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
    hipStreamGetCaptureInfo(
        hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong
    ) -> hipError_t;
    hipStreamGetCaptureInfo_v2(
        hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong, *mut hipGraph_t,
        *mut *const hipGraphNode_t, *mut usize
    ) -> hipError_t;
    hipStreamSynchronize(hipStream_t) -> hipError_t;
    hipStreamUpdateCaptureDependencies(
        hipStream_t, *mut hipGraphNode_t, usize, c_uint
    ) -> hipError_t;
    hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
    hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
    hipUserObjectCreate(
        *mut hipUserObject_t, *mut c_void, hipHostFn_t, c_uint, c_uint
    ) -> hipError_t;
    hipUserObjectRelease(hipUserObject_t, c_uint) -> hipError_t;
}
