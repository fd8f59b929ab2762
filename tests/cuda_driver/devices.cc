// The machine, its contexts, and peer access.

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "driver.h"
#include "machine.h"

using namespace stand_in;

namespace {

struct Machine {
  Nvlinks nvlink;
  // By ordinal.
  std::vector<CUcontext> visible;
};

Machine* machine;
thread_local std::vector<CUcontext> contexts;

Machine* read_machine() {
  auto* read = new Machine{read_nvlinks()};
  const int gpus = read->nvlink.size();
  if (gpus == 0) fail("STAND_IN_MACHINE does not name a file with the output of `msccl topology`");
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream indices(list);
    for (int gpu; indices >> gpu && gpu >= 0 && gpu < gpus; indices.ignore())
      read->visible.push_back(new CUctx_st{gpu});
  } else {
    for (int gpu = 0; gpu < gpus; gpu++) read->visible.push_back(new CUctx_st{gpu});
  }
  return read;
}

bool is_context(CUcontext context) {
  for (CUcontext it : machine->visible)
    if (it == context) return true;
  return false;
}

}  // namespace

#define REQUIRE_STARTED() REQUIRE(machine, NOT_INITIALIZED)
#define REQUIRE_DEVICE(device) \
  REQUIRE_STARTED();           \
  REQUIRE(size_t(device) < machine->visible.size(), INVALID_DEVICE)

std::mutex& stand_in::mutex = *new std::mutex;

void stand_in::fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  // The process ends here, so a second thread's report only waits for that.
  flockfile(stderr);
  fputs("stand-in CUDA driver: ", stderr);
  vfprintf(stderr, format, values);
  fputc('\n', stderr);
  abort();
}

CUcontext stand_in::current() { return contexts.empty() ? nullptr : contexts.back(); }

int stand_in::gpu_of(CUdevice device) { return machine->visible.at(device)->gpu; }

bool stand_in::can_access(int gpu, int peer) { return has_peer_access(machine->nvlink, gpu, peer); }

CUdevice stand_in::device_of(int gpu) {
  for (size_t device = 0; device < machine->visible.size(); device++)
    if (gpu_of(device) == gpu) return device;
  return CU_DEVICE_INVALID;
}

CUresult cuDriverGetVersion(int* out) { return give(out, 13000); }
CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  static Machine* const read = machine = read_machine();
  return read->visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* out) {
  REQUIRE_STARTED();
  return give(out, machine->visible.size());
}
CUresult cuDeviceGet(CUdevice* out, int ordinal) {
  REQUIRE_DEVICE(ordinal);
  return give(out, ordinal);
}
CUresult cuDeviceGetName(char* out, int room, CUdevice device) {
  REQUIRE_DEVICE(device);
  snprintf(out, room, "Stand-in");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* out, int room, CUdevice device) {
  REQUIRE_DEVICE(device);
  snprintf(out, room, "0000:%02X:00.0", FIRST_BUS + gpu_of(device));
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetByPCIBusId(CUdevice* out, const char* bus_id) {
  REQUIRE_STARTED();
  int bus;
  REQUIRE(sscanf(bus_id, "%*x:%x", &bus) == 1, INVALID_VALUE);
  REQUIRE(device_of(bus - FIRST_BUS) >= 0, INVALID_DEVICE);
  return give(out, device_of(bus - FIRST_BUS));
}
// It poses as an H100.
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice device) {
  REQUIRE_DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(out, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(out, 0);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return give(out, 1);
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: return give(out, 1);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return give(out, getenv("STAND_IN_NEEDS_FLUSH") ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE
                                                      : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return give(out, getenv("STAND_IN_COHERENT_CPU_LINK") != nullptr);
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return give(out, 0);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return give(out, FIRST_BUS + gpu_of(device));
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(out, 132);
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return give(out, 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return give(out, 228 << 10);
    default: fail("it does not know the device attribute %d", attribute);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  REQUIRE_DEVICE(device);
  return give(out, machine->visible[device]);
}
CUresult cuCtxGetCurrent(CUcontext* out) {
  REQUIRE_STARTED();
  return give(out, current());
}
CUresult cuCtxGetDevice(CUdevice* out) {
  REQUIRE_CONTEXT();
  for (*out = 0; machine->visible[*out] != current();) ++*out;
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE_STARTED();
  REQUIRE(is_context(context), INVALID_CONTEXT);
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* out) {
  REQUIRE_CONTEXT();
  if (out) *out = current();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* out, CUdevice device, CUdevice peer) {
  REQUIRE_DEVICE(device);
  REQUIRE_DEVICE(peer);
  return give(out, can_access(gpu_of(device), gpu_of(peer)));
}
CUresult cuDeviceGetP2PAttribute(int* out, CUdevice_P2PAttribute attribute, CUdevice device, CUdevice peer) {
  REQUIRE_DEVICE(device);
  REQUIRE_DEVICE(peer);
  REQUIRE(device != peer, INVALID_DEVICE);
  if (attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
    fail("it does not know the link attribute %d", attribute);
  return give(out, machine->nvlink[gpu_of(device)][gpu_of(peer)] || getenv("STAND_IN_PCIE_ATOMICS"));
}
// The access goes one way only.
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  REQUIRE(current() && is_context(peer) && peer != current(), INVALID_CONTEXT);
  REQUIRE(flags == 0, INVALID_VALUE);
  REQUIRE(can_access(current()->gpu, peer->gpu), PEER_ACCESS_UNSUPPORTED);
  const Lock lock(mutex);
  REQUIRE(current()->enabled_peers.insert(peer->gpu).second, PEER_ACCESS_ALREADY_ENABLED);
  return CUDA_SUCCESS;
}
