// A stand-in for the runtime of HIP 7. Its memory, streams, graphs and kernels are those of the stand-in
// CUDA driver, whose rules HIP's manual shares. This file has what differs: a current device for each
// thread, the last error, links, and HIP's own flags.
//
// It poses as the machine of ../cuda_driver/machine.h, with xGMI for NVLink, and CUDA_VISIBLE_DEVICES hides
// GPUs, as it does from HIP. STAND_IN_ARCH names the GPUs. With STAND_IN_NO_IPC, exports fail.

#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <atomic>
#include <bit>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "../cuda_driver/driver.h"
#include "../cuda_driver/machine.h"
#include "observer.h"

using namespace stand_in;

namespace {

// These have changed since the headers of HIP 5.2, or are missing there.
constexpr unsigned UNCACHED = 3, LAZY_ENABLE_PEER_ACCESS = 1, LINK_PCIE = 2, LINK_XGMI = 4;

std::atomic<const Observer*> observer;
thread_local int current_device;
thread_local hipError_t last_error;

const char* arch() { return getenv("STAND_IN_ARCH") ?: "gfx942:sramecc+:xnack-"; }

// HIP's codes have the numbers of CUDA's. From HIP 7 on, a call that succeeds leaves the last error alone.
hipError_t noted(CUresult result) {
  const auto code = hipError_t(result);
  if (code != hipSuccess && code != hipErrorNotReady) last_error = code;
  return code;
}

// Makes a call of the driver in the context of the thread's device.
template <class Call> hipError_t on_device(Call call) {
  CUcontext context;
  CUresult result = cuInit(0);
  if (!result) result = cuDevicePrimaryCtxRetain(&context, current_device);
  if (result) return noted(result);
  cuCtxPushCurrent(context);
  result = call();
  cuCtxPopCurrent(nullptr);
  return noted(result);
}

template <class T> CUresult answer(T* out, T value) { return *out = value, CUDA_SUCCESS; }

// Takes the outcome of a call that has made such memory.
CUresult note_uncached(CUresult result, void** memory, size_t bytes) {
  if (const Observer* it = observer; it && !result) it->allocated_uncached(current_device, *memory, bytes);
  return result;
}

// The observer must forget an allocation after its last use, and before another thread can be given its addresses.
CUresult release(CUresult (*free)(void*), void* memory) {
  CUdeviceptr base;
  size_t bytes;
  if (const Observer* it = observer;
      it && !capture_forbids() && !cuMemGetAddressRange(&base, &bytes, CUdeviceptr(memory))) {
    synchronize(current());
    it->freed(current_device, (void*)base, bytes);
  }
  return free(memory);
}

// Hands the function's launches to the observer, whenever there is one.
CUresult observe_launches(CUfunction function, CUmodule module, const std::string& name) {
  void* const routine = dlsym(module->library, (name + "_under").c_str());
  function->run = [=, unobserved = function->run, device = current_device](const void* arguments, unsigned blocks,
                                                                           unsigned threads) {
    const Observer* it = observer;
    it ? it->run(device, name.c_str(), routine, arguments, function->argument_bytes, blocks, threads)
       : unobserved(arguments, blocks, threads);
  };
  return CUDA_SUCCESS;
}

// A node that waits for an event. The driver adds it only when a stream's capture goes on from it.
struct WaitNode {
  CUevent event;
  CUgraphNode after;
};

}  // namespace

#define DRIVER(call) return on_device([&] { return call; })
#define DRIVER_DO(...) return on_device([&]()->CUresult __VA_ARGS__)

void stand_in_observe(const Observer* it) { observer = it; }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipPeekAtLastError() { return last_error; }
const char* hipGetErrorName(hipError_t code) {
  static thread_local char name[32];
  snprintf(name, sizeof name, "error %d", code);
  return code == hipErrorInvalidValue ? "hipErrorInvalidValue" : name;
}
hipError_t hipRuntimeGetVersion(int* out) { return *out = 70051831, hipSuccess; }

hipError_t hipGetDeviceCount(int* out) { DRIVER(cuDeviceGetCount(out)); }
hipError_t hipGetDevice(int* out) { DRIVER(answer(out, current_device)); }
hipError_t hipSetDevice(int device) { DRIVER(cuDeviceGet(&current_device, device)); }
hipError_t hipDeviceGetName(char* out, int room, hipDevice_t device) { DRIVER(cuDeviceGetName(out, room, device)); }
hipError_t hipDeviceGetPCIBusId(char* out, int room, int device) { DRIVER(cuDeviceGetPCIBusId(out, room, device)); }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int device) {
  *out = {};
  strcpy(out->gcnArchName, arch());
  DRIVER(cuDeviceGet(&device, device));
}
// The back end counts on three quarters of the units, which gives as many as the CUDA stand-in has.
hipError_t hipDeviceGetAttribute(int* out, hipDeviceAttribute_t attribute, int device) {
  if (attribute != hipDeviceAttributeMultiprocessorCount) fail("it does not know HIP's attribute %d", attribute);
  DRIVER(cuDeviceGetAttribute(out, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device) ?: answer(out, *out * 4 / 3));
}

hipError_t hipDeviceCanAccessPeer(int* out, int device, int peer) { DRIVER(cuDeviceCanAccessPeer(out, device, peer)); }
hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* link, uint32_t* hops) {
  DRIVER_DO({
    REQUIRE(device != peer, INVALID_VALUE);
    const bool is_xgmi = read_nvlinks()[gpu_of(device)][gpu_of(peer)] > 0;
    *hops = is_xgmi ? 1 : 2;
    return answer(link, is_xgmi ? LINK_XGMI : LINK_PCIE);
  });
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  DRIVER(cuDevicePrimaryCtxRetain(&context, peer) ?: cuCtxEnablePeerAccess(context, flags));
}

hipError_t hipMalloc(void** out, size_t bytes) { DRIVER(cuMemAlloc((CUdeviceptr*)out, bytes)); }
hipError_t hipExtMallocWithFlags(void** out, size_t bytes, unsigned flags) {
  if (flags != UNCACHED) fail("memory with the flags %u is cached, so a kernel may never see a peer's flag", flags);
  DRIVER(note_uncached(cuMemAlloc((CUdeviceptr*)out, bytes), out, bytes));
}
hipError_t hipHostMalloc(void** out, size_t bytes, unsigned flags) {
  if (!(flags & hipHostMallocCoherent)) fail("a running kernel may never see the host's writes to incoherent memory");
  DRIVER(note_uncached(cuMemHostAlloc(out, bytes, flags & hipHostMallocPortable ? CU_MEMHOSTALLOC_PORTABLE : 0), out,
                       bytes));
}
hipError_t hipFree(void* memory) {
  DRIVER(release([](void* it) { return cuMemFree(CUdeviceptr(it)); }, memory));
}
hipError_t hipHostFree(void* memory) { DRIVER(release(cuMemFreeHost, memory)); }
hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags) { DRIVER(cuMemHostRegister(host, bytes, flags)); }
hipError_t hipHostUnregister(void* host) { DRIVER(cuMemHostUnregister(host)); }
hipError_t hipHostGetDevicePointer(void** out, void* host, unsigned flags) {
  DRIVER(cuMemHostGetDevicePointer((CUdeviceptr*)out, host, flags));
}
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t address) {
  DRIVER(cuMemGetAddressRange((CUdeviceptr*)base, bytes, CUdeviceptr(address)));
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  const bool to_gpu = kind == hipMemcpyHostToDevice;
  if (const Observer* it = observer) it->copies(current_device, to_gpu ? to : from, bytes, to_gpu);
  if (to_gpu) DRIVER(cuMemcpyHtoDAsync(CUdeviceptr(to), from, bytes, CUstream(stream)));
  if (kind == hipMemcpyDeviceToHost) DRIVER(cuMemcpyDtoHAsync(to, CUdeviceptr(from), bytes, CUstream(stream)));
  fail("it copies only between the host and a GPU");
}
hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  DRIVER(cuMemsetD8Async(CUdeviceptr(to), value, bytes, CUstream(stream)));
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* base) {
  DRIVER(getenv("STAND_IN_NO_IPC") ? CUDA_ERROR_INVALID_VALUE
                                   : cuIpcGetMemHandle((CUipcMemHandle*)out, CUdeviceptr(base)));
}
hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t handle, unsigned flags) {
  DRIVER_DO({
    REQUIRE(flags == LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    return cuIpcOpenMemHandle((CUdeviceptr*)out, std::bit_cast<CUipcMemHandle>(handle),
                              CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  });
}
hipError_t hipIpcCloseMemHandle(void* memory) { DRIVER(cuIpcCloseMemHandle(CUdeviceptr(memory))); }

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) { DRIVER((*lowest = 1, answer(highest, -1))); }
hipError_t hipStreamCreateWithPriority(hipStream_t* out, unsigned flags, int) {
  DRIVER(cuStreamCreate((CUstream*)out, flags));
}
hipError_t hipStreamSynchronize(hipStream_t stream) { DRIVER(cuStreamSynchronize(CUstream(stream))); }
// HIP has no flag that makes this wait for an event from outside a capture.
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  DRIVER(flags ? CUDA_ERROR_INVALID_VALUE : cuStreamWaitEvent(CUstream(stream), CUevent(event), 0));
}
hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags) { DRIVER(cuEventCreate((CUevent*)out, flags)); }
hipError_t hipEventDestroy(hipEvent_t event) { DRIVER(cuEventDestroy(CUevent(event))); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  DRIVER(cuEventRecord(CUevent(event), CUstream(stream)));
}
hipError_t hipEventQuery(hipEvent_t event) { DRIVER(cuEventQuery(CUevent(event))); }
hipError_t hipEventSynchronize(hipEvent_t event) { DRIVER(cuEventSynchronize(CUevent(event))); }
hipError_t hipEventElapsedTime(float* out, hipEvent_t start, hipEvent_t end) {
  DRIVER(cuEventElapsedTime(out, CUevent(start), CUevent(end)));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  DRIVER(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode));
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  DRIVER(cuStreamBeginCapture(CUstream(stream), CUstreamCaptureMode(mode)));
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out) {
  DRIVER(cuStreamEndCapture(CUstream(stream), (CUgraph*)out));
}
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id,
                                      hipGraph_t* graph, const hipGraphNode_t** ends, size_t* count) {
  DRIVER(cuStreamGetCaptureInfo(CUstream(stream), (CUstreamCaptureStatus*)status, (cuuint64_t*)id, (CUgraph*)graph,
                                (const CUgraphNode**)ends, nullptr, count));
}
hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id) {
  return hipStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr);
}
hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* out, hipGraph_t, const hipGraphNode_t* after, size_t count,
                                    hipEvent_t event) {
  DRIVER(answer(out, hipGraphNode_t(new WaitNode{CUevent(event), count ? CUgraphNode(*after) : nullptr})));
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes, size_t count, unsigned flags) {
  if (count != 1 || flags != hipStreamSetCaptureDependencies) fail("a capture goes on only from one node that waits");
  const std::unique_ptr<WaitNode> node((WaitNode*)*nodes);
  DRIVER_DO({
    CUstreamCaptureStatus status;
    const CUgraphNode* ends = nullptr;
    cuStreamGetCaptureInfo(CUstream(stream), &status, nullptr, nullptr, &ends, nullptr, nullptr);
    if (ends && *ends != node->after) fail("a capture would lose its order with the work before a wait");
    return cuStreamWaitEvent(CUstream(stream), node->event, CU_EVENT_WAIT_EXTERNAL);
  });
}
hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* out, hipGraph_t graph, const hipGraphNode_t* after, size_t count,
                                      hipEvent_t event) {
  DRIVER(
      cuGraphAddEventRecordNode((CUgraphNode*)out, CUgraph(graph), (const CUgraphNode*)after, count, CUevent(event)));
}
hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to,
                                   size_t count) {
  DRIVER(cuGraphAddDependencies(CUgraph(graph), (const CUgraphNode*)from, (const CUgraphNode*)to, nullptr, count));
}
hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to,
                                      size_t count) {
  DRIVER(cuGraphRemoveDependencies(CUgraph(graph), (const CUgraphNode*)from, (const CUgraphNode*)to, nullptr, count));
}
hipError_t hipGraphInstantiate(hipGraphExec_t* out, hipGraph_t graph, hipGraphNode_t*, char*, size_t) {
  DRIVER(cuGraphInstantiateWithFlags((CUgraphExec*)out, CUgraph(graph), 0));
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  DRIVER(cuGraphLaunch(CUgraphExec(graph), CUstream(stream)));
}
hipError_t hipGraphDestroy(hipGraph_t graph) { DRIVER(cuGraphDestroy(CUgraph(graph))); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) { DRIVER(cuGraphExecDestroy(CUgraphExec(graph))); }
// These two came with HIP 5.3.
extern "C" hipError_t hipUserObjectCreate(CUuserObject* out, void* value, hipHostFn_t destroy, unsigned references,
                                          unsigned flags) {
  DRIVER(cuUserObjectCreate(out, value, destroy, references, flags));
}
extern "C" hipError_t hipGraphRetainUserObject(hipGraph_t graph, CUuserObject object, unsigned references,
                                               unsigned flags) {
  DRIVER(cuGraphRetainUserObject(CUgraph(graph), object, references, flags));
}

hipError_t hipModuleLoadData(hipModule_t* out, const void* image) { DRIVER(cuModuleLoadData((CUmodule*)out, image)); }
hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name) {
  // AMD's GPUs have no split between cache and shared memory on which launches would have to agree.
  DRIVER(cuModuleGetFunction((CUfunction*)out, CUmodule(module), name) ?: answer(&CUfunction(*out)->shared_bytes, size_t(0))
         ?: observe_launches(CUfunction(*out), CUmodule(module), name));
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* out, hipFunction_t function, int threads,
                                                              size_t bytes) {
  DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor(out, CUfunction(function), threads, bytes));
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned, unsigned, unsigned threads,
                                 unsigned, unsigned, unsigned shared_bytes, hipStream_t stream, void** parameters,
                                 void** extra) {
  if (threads % (strncmp(arch(), "gfx9", 4) == 0 ? 64 : 32)) fail("a block of %u threads ends within a wave", threads);
  const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, shared_bytes, CUstream(stream)};
  DRIVER(cuLaunchKernelEx(&config, CUfunction(function), parameters, extra));
}
