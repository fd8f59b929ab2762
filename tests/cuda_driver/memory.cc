// Allocations, their export to other processes, and who may touch them.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <string>

#include "driver.h"

using namespace stand_in;

namespace {

enum class Kind { Device, Pool, Host, Imported, Mapping, Pinned };

// The page before an allocation's bytes, which every process that maps it shares.
struct alignas(4096) Header {
  std::atomic<bool> freed;
  // The process of each context that has it open.
  std::atomic<pid_t> importers[256];
};

// What a CUipcMemHandle holds. The inode tells the file from a later one with the same number.
struct Export {
  pid_t process;
  int file, gpu;
  ino_t inode;
  size_t bytes;
};

struct Allocation {
  Kind kind;
  // The context that allocated or imported it.
  CUcontext context;
  Export where;
  int opened = 1;
  // The GPUs that a mapping is open to.
  std::set<int> readers;
};

auto& allocations = *new std::map<CUdeviceptr, Allocation>;
// The address that GPUs have for each range of registered host memory.
auto& pinned = *new std::map<void*, CUdeviceptr>;
// Counts the allocations that have gone, so that a thread can tell when what it remembers is stale.
std::atomic<unsigned> releases;

Header& header(CUdeviceptr base) { return ((Header*)base)[-1]; }

CUdeviceptr map(int file, size_t bytes) {
  void* start = mmap(nullptr, sizeof(Header) + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) fail("it cannot map %zu bytes", bytes);
  return CUdeviceptr(start) + sizeof(Header);
}

void forget(CUdeviceptr base) {
  releases++;
  munmap(&header(base), sizeof(Header) + allocations.at(base).where.bytes);
  allocations.erase(base);
}

ino_t inode_of(int file) {
  struct stat status;
  return fstat(file, &status) == 0 ? status.st_ino : 0;
}

const std::pair<const CUdeviceptr, Allocation>* holding(CUdeviceptr address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& found = *--after;
  return address + bytes <= found.first + found.second.where.bytes ? &found : nullptr;
}

Allocation* mapping(CUdeviceptr base, size_t bytes) {
  const auto found = allocations.find(base);
  const bool whole = found != allocations.end() && found->second.where.bytes == bytes;
  return whole && found->second.kind == Kind::Mapping ? &found->second : nullptr;
}

CUresult allocate(CUdeviceptr* out, size_t bytes, Kind kind) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  REQUIRE(bytes > 0, INVALID_VALUE);
  const int file = memfd_create("gpu", MFD_CLOEXEC);
  REQUIRE(ftruncate(file, sizeof(Header) + bytes) == 0, OUT_OF_MEMORY);
  *out = map(file, bytes);
  dirty((void*)*out, bytes);
  const Lock lock(mutex);
  allocations[*out] = {kind, current(), {getpid(), file, current()->gpu, inode_of(file), bytes}};
  return CUDA_SUCCESS;
}

// A process that has died maps nothing, even if its parent has yet to wait for it.
bool has_memory(pid_t process) { return access(("/proc/" + std::to_string(process) + "/exe").c_str(), F_OK) == 0; }

// Like the real driver, it first waits for the GPU's work.
CUresult release(CUdeviceptr base, bool host) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  synchronize(current());
  const Lock lock(mutex);
  const auto found = allocations.find(base);
  REQUIRE(found != allocations.end() && found->second.kind < Kind::Imported, INVALID_VALUE);
  REQUIRE((found->second.kind == Kind::Host) == host, INVALID_VALUE);
  header(base).freed = true;
  for (const pid_t importer : header(base).importers)
    if (importer && has_memory(importer)) fail("an export was freed while process %d has it open", importer);
  close(found->second.where.file);
  forget(base);
  return CUDA_SUCCESS;
}

const char* obstacle(const Allocation& it) {
  if (it.kind == Kind::Mapping) return it.readers.count(running->gpu) ? nullptr : "cuMemSetAccess has not opened it";
  if (it.kind == Kind::Host || it.kind == Kind::Pinned || it.context == running) return nullptr;
  if (it.kind == Kind::Imported) return "another context imported it";
  if (it.kind == Kind::Pool) return "it is of another GPU's pool, which peer access does not cover";
  return running->enabled_peers.count(it.where.gpu) ? nullptr : "peer access to its GPU is not enabled";
}

}  // namespace

bool stand_in::is_allocated(CUdeviceptr address, size_t bytes) {
  const Lock lock(mutex);
  return holding(address, bytes);
}

// Every communicator zeroes its arenas, and most of their pages are never used. Dropping whole pages
// from their file zeroes them without a page fault for each.
void stand_in::fill(CUdeviceptr start, unsigned char value, size_t bytes) {
  const CUdeviceptr page = getpagesize(), end = start + bytes;
  const CUdeviceptr first = (start + page - 1) / page * page, last = end / page * page;
  if (value == 0 && first < last && madvise((void*)first, last - first, MADV_REMOVE) == 0) {
    memset((void*)start, 0, first - start);
    memset((void*)last, 0, end - last);
  } else {
    memset((void*)start, value, bytes);
  }
}

void stand_in::dirty(void* memory, size_t bytes) { memset(memory, 0xee, std::min<size_t>(bytes, 64 << 10)); }

void stand_in::add_mapping(CUdeviceptr base, size_t bytes, int gpu) {
  allocations[base] = {Kind::Mapping, nullptr, {.gpu = gpu, .bytes = bytes}};
}

CUresult stand_in::open_mapping(CUdeviceptr base, size_t bytes, int gpu) {
  Allocation* it = mapping(base, bytes);
  REQUIRE(it, INVALID_VALUE);
  REQUIRE(gpu == it->where.gpu || it->where.gpu == FABRIC_GPU || can_access(gpu, it->where.gpu), INVALID_DEVICE);
  it->readers.insert(gpu);
  return CUDA_SUCCESS;
}

CUresult stand_in::remove_mapping(CUdeviceptr base, size_t bytes) {
  REQUIRE(mapping(base, bytes), INVALID_VALUE);
  releases++;
  allocations.erase(base);
  return CUDA_SUCCESS;
}

void stand_in_check_access(unsigned long long address, unsigned long long bytes) {
  // A thread runs one stream's work, and so for one context. It remembers the ranges that passed.
  static thread_local struct {
    CUdeviceptr start, end;
  } passed[32];
  static thread_local unsigned count, seen_releases;
  if (const unsigned now = releases; now != seen_releases) count = 0, seen_releases = now;
  for (unsigned k = 0; k < std::min(count, 32u); k++)
    if (passed[k].start <= address && address + bytes <= passed[k].end) return;
  const Lock lock(mutex);
  const auto* found = holding(address, bytes);
  if (const char* why = found ? obstacle(found->second) : "no allocation holds it")
    fail("illegal address %#llx on GPU %d: %s", address, running->gpu, why);
  passed[count++ % 32] = {found->first, found->first + found->second.where.bytes};
}

CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) { return allocate(out, bytes, Kind::Device); }
CUresult cuMemAllocAsync(CUdeviceptr* out, size_t bytes, CUstream) { return allocate(out, bytes, Kind::Pool); }
CUresult cuMemHostAlloc(void** out, size_t bytes, unsigned flags) {
  if (!(flags & CU_MEMHOSTALLOC_PORTABLE)) fail("it has only host memory that every context maps");
  return allocate((CUdeviceptr*)out, bytes, Kind::Host);
}
CUresult cuMemFree(CUdeviceptr base) { return release(base, false); }
CUresult cuMemFreeHost(void* base) { return release(CUdeviceptr(base), true); }

// The manual lets GPUs have registered memory at another address than the host's, so here they do. Only a
// private mapping keeps its address, since it cannot be mapped twice.
CUresult cuMemHostRegister(void* host, size_t bytes, unsigned flags) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  if (flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
    fail("it registers memory only for every context");
  const Lock lock(mutex);
  REQUIRE(!pinned.count(host), HOST_MEMORY_ALREADY_REGISTERED);
  void* alias = mremap(host, 0, bytes, MREMAP_MAYMOVE);
  if (alias == MAP_FAILED) alias = host;
  allocations[pinned[host] = CUdeviceptr(alias)] = {Kind::Pinned, current(), {.bytes = bytes}};
  return CUDA_SUCCESS;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* host, unsigned flags) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  REQUIRE(flags == 0 && pinned.count(host), INVALID_VALUE);
  return give(out, pinned[host]);
}
CUresult cuMemHostUnregister(void* host) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  synchronize(current());
  const Lock lock(mutex);
  REQUIRE(pinned.count(host), HOST_MEMORY_NOT_REGISTERED);
  const CUdeviceptr alias = pinned.extract(host).mapped();
  releases++;
  const size_t bytes = allocations.extract(alias).mapped().where.bytes;
  if (alias != CUdeviceptr(host)) munmap((void*)alias, bytes);
  return CUDA_SUCCESS;
}

// An address that is not the driver's gets zeros, and no error.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** places, CUdeviceptr address) {
  const Lock lock(mutex);
  const auto* found = holding(address, 1);
  const Allocation it = found ? found->second : Allocation{Kind::Host};
  for (unsigned k = 0; k < count; k++) {
    switch (names[k]) {
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: give((int*)places[k], it.kind == Kind::Device); break;
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        give((void**)places[k], it.kind == Kind::Pool ? it.context : nullptr);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give((int*)places[k], device_of(it.where.gpu)); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: give((unsigned long long*)places[k], it.where.inode); break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        give((unsigned*)places[k], !found                                             ? 0
                                   : it.kind == Kind::Host || it.kind == Kind::Pinned ? CU_MEMORYTYPE_HOST
                                                                                      : CU_MEMORYTYPE_DEVICE);
        break;
      case CU_POINTER_ATTRIBUTE_CONTEXT: give((CUcontext*)places[k], it.context); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: give((unsigned*)places[k], 0); break;
      case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: give((unsigned long long*)places[k], 0); break;
      case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: give((int*)places[k], it.kind == Kind::Device); break;
      default: fail("it does not know the pointer attribute %d", names[k]);
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  const auto* found = holding(address, 1);
  REQUIRE(found, NOT_FOUND);
  if (base) *base = found->first;
  return bytes ? give(bytes, found->second.where.bytes) : CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr base) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  const auto found = allocations.find(base);
  REQUIRE(found != allocations.end() && found->second.kind == Kind::Device, INVALID_VALUE);
  *out = {};
  memcpy(out, &found->second.where, sizeof(Export));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* out, CUipcMemHandle handle, unsigned flags) {
  REQUIRE_CONTEXT();
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
  Export it;
  memcpy(&it, &handle, sizeof it);
  REQUIRE(it.process != getpid(), INVALID_CONTEXT);
  // A real driver has given this error while two threads of a process were opening one handle.
  REQUIRE(!getenv("STAND_IN_FAILS_TO_OPEN_HANDLES"), ALREADY_MAPPED);
  REQUIRE(it.gpu == current()->gpu || can_access(current()->gpu, it.gpu), PEER_ACCESS_UNSUPPORTED);
  const Lock lock(mutex);
  for (auto& [base, open] : allocations)
    if (open.context == current() && open.where.process == it.process && open.where.inode == it.inode)
      return open.opened++, give(out, base);
  const std::string path = "/proc/" + std::to_string(it.process) + "/fd/" + std::to_string(it.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  const bool exists = inode_of(file) == it.inode;
  if (exists) *out = map(file, it.bytes);
  close(file);
  REQUIRE(exists, INVALID_HANDLE);
  allocations[*out] = {Kind::Imported, current(), it};
  for (auto& importer : header(*out).importers)
    if (pid_t none = 0; importer.compare_exchange_strong(none, getpid())) break;
  if (header(*out).freed) fail("an export was freed while process %d opened it", getpid());
  return CUDA_SUCCESS;
}

// Like freeing, it first waits for the GPU's work.
CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  REQUIRE_CONTEXT();
  REQUIRE_NO_CAPTURE();
  synchronize(current());
  const Lock lock(mutex);
  const auto found = allocations.find(base);
  REQUIRE(found != allocations.end() && found->second.kind == Kind::Imported, INVALID_VALUE);
  REQUIRE(found->second.context == current(), INVALID_CONTEXT);
  if (--found->second.opened > 0) return CUDA_SUCCESS;
  for (auto& importer : header(base).importers)
    if (pid_t own = getpid(); importer.compare_exchange_strong(own, 0)) break;
  forget(base);
  return CUDA_SUCCESS;
}
