// A stand-in for the HIP runtime, with two GPUs whose memory is the host's. It aborts on a call
// that HIP's documentation forbids. Any module stands for the kernel that is linked in beside this.
//
// FAKE_ARCH names the GPUs. FAKE_LINK is their HSA link type, or empty for no peer access.

#include <dlfcn.h>
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

struct ihipStream_t { int device; };
struct ihipEvent_t { int device; };
struct ihipModule_t { int device; };
struct ihipModuleSymbol_t {
  int device;
  void (*routine)(const void*, unsigned, unsigned);
};

namespace {

struct Allocation {
  int process, file;
  size_t bytes;
};

thread_local int current;
std::mutex mutex;
std::map<char*, Allocation> allocations;
std::map<void*, void*> registered;
bool peer_enabled[2];

template <class T> hipError_t give(T* out, T value) {
  *out = value;
  return hipSuccess;
}

void* map(int file, size_t bytes) { return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0); }

hipError_t allocate(void** out, size_t bytes) {
  const Allocation it = {getpid(), memfd_create("gpu", 0), bytes};
  assert(ftruncate(it.file, bytes) == 0);
  const std::lock_guard lock(mutex);
  allocations[(char*)(*out = map(it.file, bytes))] = it;
  return hipSuccess;
}

hipError_t release(void* memory) {
  const std::lock_guard lock(mutex);
  const Allocation it = allocations.at((char*)memory);
  allocations.erase((char*)memory);
  munmap(memory, it.bytes);
  close(it.file);
  return hipSuccess;
}

hipError_t on(hipStream_t stream) {
  assert(!stream || stream->device == current);
  return hipSuccess;
}

}  // namespace

hipError_t hipRuntimeGetVersion(int* out) { return give(out, 60342134); }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipGetDeviceCount(int* out) { return give(out, 2); }
hipError_t hipGetDevice(int* out) { return give(out, current); }
hipError_t hipSetDevice(int device) { return give(&current, device); }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int) {
  *out = {};
  strcpy(out->gcnArchName, getenv("FAKE_ARCH"));
  return hipSuccess;
}
hipError_t hipDeviceGetName(char* out, int room, hipDevice_t) {
  snprintf(out, room, "Stand-in");
  return hipSuccess;
}
hipError_t hipDeviceGetPCIBusId(char* out, int room, int device) {
  snprintf(out, room, "0000:0%d:00.0", device);
  return hipSuccess;
}
hipError_t hipDeviceGetByPCIBusId(int* out, const char* id) { return give(out, id[6] - '0'); }
hipError_t hipDeviceGetAttribute(int* out, hipDeviceAttribute_t attribute, int) {
  assert(attribute == hipDeviceAttributeMultiprocessorCount);
  return give(out, 8);
}

hipError_t hipDeviceCanAccessPeer(int* out, int, int) { return give(out, int(*getenv("FAKE_LINK") != 0)); }
hipError_t hipExtGetLinkTypeAndHopCount(int, int, uint32_t* link, uint32_t* hops) {
  *hops = 1;
  return give(link, uint32_t(atoi(getenv("FAKE_LINK"))));
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  assert(peer != current && flags == 0);
  const std::lock_guard lock(mutex);
  return peer_enabled[current] ? hipErrorPeerAccessAlreadyEnabled : give(&peer_enabled[current], true);
}

hipError_t hipMalloc(void** out, size_t bytes) { return allocate(out, bytes); }
hipError_t hipExtMallocWithFlags(void** out, size_t bytes, unsigned flags) {
  fprintf(stderr, "GPU %d allocates with flags %u\n", current, flags);
  return allocate(out, bytes);
}
hipError_t hipHostMalloc(void** out, size_t bytes, unsigned flags) {
  assert(flags & hipHostMallocCoherent);
  return allocate(out, bytes);
}
// A GPU has registered memory at another address than the host does.
hipError_t hipHostRegister(void* host, size_t bytes, unsigned flags) {
  assert(flags == (hipHostRegisterPortable | hipHostRegisterMapped));
  const std::lock_guard lock(mutex);
  return give(&registered[host], mremap(host, 0, bytes, MREMAP_MAYMOVE));
}
hipError_t hipHostGetDevicePointer(void** out, void* host, unsigned) {
  const std::lock_guard lock(mutex);
  return give(out, registered.at(host));
}
hipError_t hipHostUnregister(void* host) {
  const std::lock_guard lock(mutex);
  assert(registered.erase(host) == 1);
  return hipSuccess;
}
hipError_t hipFree(void* memory) { return release(memory); }
hipError_t hipHostFree(void* memory) { return release(memory); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t stream) {
  memcpy(to, from, bytes);
  return on(stream);
}
hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  memset(to, value, bytes);
  return on(stream);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* bytes, hipDeviceptr_t address) {
  const std::lock_guard lock(mutex);
  const auto found = --allocations.upper_bound((char*)address);
  *base = found->first;
  return give(bytes, found->second.bytes);
}
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* base) {
  const std::lock_guard lock(mutex);
  return give((Allocation*)out, allocations.at((char*)base));
}
hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t handle, unsigned flags) {
  if (flags != hipIpcMemLazyEnablePeerAccess) return hipErrorInvalidValue;
  Allocation it = *(Allocation*)&handle;
  assert(it.process != getpid());
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", it.process, it.file);
  it.file = open(path, O_RDWR);
  const std::lock_guard lock(mutex);
  allocations[(char*)(*out = map(it.file, it.bytes))] = it;
  return hipSuccess;
}
hipError_t hipIpcCloseMemHandle(void* memory) { return release(memory); }

hipError_t hipDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 1;
  return give(highest, -1);
}
hipError_t hipStreamCreateWithPriority(hipStream_t* out, unsigned, int) { return give(out, new ihipStream_t{current}); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return on(stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t, unsigned) { return on(stream); }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }
hipError_t hipStreamGetCaptureInfo(hipStream_t, hipStreamCaptureStatus* out, unsigned long long*) {
  return give(out, hipStreamCaptureStatusNone);
}
hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned) { return give(out, new ihipEvent_t{current}); }
hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }
hipError_t hipEventQuery(hipEvent_t) { return hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  assert(event->device == current);
  return on(stream);
}

hipError_t hipModuleLoadData(hipModule_t* out, const void* image) {
  assert(memcmp(image, "\177ELF", 4) == 0);
  return give(out, new ihipModule_t{current});
}
hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name) {
  // The general module stands for all, but lacks the short routines. The tests run those on u8 alone.
  void* const library = strstr(name, "_short_") ? dlopen(getenv("FAKE_SPECIAL_MODULE"), RTLD_NOW) : RTLD_DEFAULT;
  const auto routine = (decltype(ihipModuleSymbol_t::routine))dlsym(library, name);
  return routine ? give(out, new ihipModuleSymbol_t{module->device, routine}) : hipErrorNotFound;
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* out, hipFunction_t, int threads, size_t) {
  return give(out, 1024 / threads);
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                                 unsigned, unsigned, hipStream_t stream, void** parameters, void** extra) {
  assert(function->device == current && threads % 64 == 0 && !extra);
  function->routine(parameters[0], blocks, threads);
  return on(stream);
}
