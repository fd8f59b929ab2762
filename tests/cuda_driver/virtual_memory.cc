// Addresses and pages that are made apart. Pages are a file, so they live while anyone maps them.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string>

#include "driver.h"
#include "machine.h"

using namespace stand_in;

namespace {

constexpr size_t PAGE_BYTES = 2 << 20;
constexpr auto DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, FABRIC = CU_MEM_HANDLE_TYPE_FABRIC;
constexpr int NO_CHANNEL = -1;

// What a CUmemFabricHandle holds. The inode tells the file from a later one with the same number.
struct FabricExport {
  pid_t process;
  int file, host, channel;
  NvlinkDomain domain;
  ino_t inode;
};
static_assert(sizeof(FabricExport) <= sizeof(CUmemFabricHandle));

int imex_channel() { return number_in("STAND_IN_IMEX_CHANNEL", NO_CHANNEL); }

ino_t inode_of(int file) {
  struct stat status;
  return fstat(file, &status) == 0 ? status.st_ino : 0;
}

void* reserve(CUdeviceptr at, size_t bytes) {
  return mmap((void*)at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

// Where pages are, and the kinds of handle that they were made for. The GPU is -1 for another file.
struct Origin {
  int gpu = -1, host, handle_types;
};

// The name of the pages' file tells any process.
Origin origin_of(int file) {
  std::error_code ignored;
  Origin it = {};
  const auto name = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), ignored);
  sscanf(name.c_str(), "/memfd:pages%d.%d.%d", &it.gpu, &it.host, &it.handle_types);
  return it;
}

int gpu_with(int file) { return origin_of(file).gpu; }

// The handle is good only while its exporter has not released the pages.
CUresult import_from_fabric(CUmemGenericAllocationHandle* out, const void* handle) {
  FabricExport it;
  memcpy(&it, handle, sizeof it);
  REQUIRE(it.channel == imex_channel(), NOT_PERMITTED);
  REQUIRE(it.host == this_host() || (it.domain.cluster != 0 && it.domain == nvlink_domain()), NOT_SUPPORTED);
  const int file =
      open(("/proc/" + std::to_string(it.process) + "/fd/" + std::to_string(it.file)).c_str(), O_RDWR | O_CLOEXEC);
  if (inode_of(file) == it.inode) return give(out, file);
  close(file);
  return CUDA_ERROR_INVALID_HANDLE;
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return give(out, PAGE_BYTES);
}
CUresult cuMemAddressReserve(CUdeviceptr* out, size_t bytes, size_t, CUdeviceptr, unsigned long long flags) {
  REQUIRE(bytes > 0 && bytes % PAGE_BYTES == 0 && flags == 0, INVALID_VALUE);
  return give(out, reserve(0, bytes));
}
CUresult cuMemAddressFree(CUdeviceptr base, size_t bytes) {
  REQUIRE(!is_allocated(base, 1) && munmap((void*)base, bytes) == 0, INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  REQUIRE(bytes > 0 && bytes % PAGE_BYTES == 0 && flags == 0, INVALID_VALUE);
  REQUIRE(!(properties->requestedHandleTypes & FABRIC) || imex_channel() != NO_CHANNEL, NOT_PERMITTED);
  char name[64];
  snprintf(name, sizeof name, "pages%d.%d.%d", gpu_of(properties->location.id), this_host(),
           properties->requestedHandleTypes);
  const int file = memfd_create(name, MFD_CLOEXEC);
  REQUIRE(ftruncate(file, bytes) == 0, OUT_OF_MEMORY);
  void* memory = mmap(nullptr, bytes, PROT_WRITE, MAP_SHARED, file, 0);
  dirty(memory, bytes);
  munmap(memory, bytes);
  return give(out, file);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle pages) {
  REQUIRE(gpu_with(pages) >= 0 && close(pages) == 0, INVALID_VALUE);
  return CUDA_SUCCESS;
}
CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle pages, CUmemAllocationHandleType type,
                                      unsigned long long) {
  REQUIRE((type == DESCRIPTOR || type == FABRIC) && (origin_of(pages).handle_types & type), INVALID_VALUE);
  if (type == DESCRIPTOR) return give((int*)out, fcntl(pages, F_DUPFD_CLOEXEC, 0));
  const FabricExport it = {getpid(), int(pages), this_host(), imex_channel(), nvlink_domain(), inode_of(pages)};
  memcpy(memset(out, 0, sizeof(CUmemFabricHandle)), &it, sizeof it);
  return CUDA_SUCCESS;
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* handle,
                                        CUmemAllocationHandleType type) {
  if (type == FABRIC) return import_from_fabric(out, handle);
  const int file = intptr_t(handle);
  REQUIRE(type == DESCRIPTOR && gpu_with(file) >= 0 && origin_of(file).host == this_host(), INVALID_VALUE);
  return give(out, fcntl(file, F_DUPFD_CLOEXEC, 0));
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset, CUmemGenericAllocationHandle pages,
                  unsigned long long) {
  REQUIRE(gpu_with(pages) >= 0 && offset == 0 && off_t(bytes) <= lseek(pages, 0, SEEK_END), INVALID_VALUE);
  REQUIRE(bytes % PAGE_BYTES == 0 && !is_allocated(base, 1), INVALID_VALUE);
  const Lock lock(mutex);
  mmap((void*)base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages, 0);
  add_mapping(base, bytes, origin_of(pages).host == this_host() ? gpu_with(pages) : FABRIC_GPU);
  return CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr base, size_t bytes, const CUmemAccessDesc* access, size_t count) {
  const Lock lock(mutex);
  for (const auto* it = access; it < access + count; it++) {
    if (it->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) fail("it has only access that reads and writes");
    if (const CUresult error = open_mapping(base, bytes, gpu_of(it->location.id))) return error;
  }
  return CUDA_SUCCESS;
}
// It waits for no kernel, and one that still uses the range then faults.
CUresult cuMemUnmap(CUdeviceptr base, size_t bytes) {
  const Lock lock(mutex);
  if (const CUresult error = remove_mapping(base, bytes)) return error;
  reserve(base, bytes);
  return CUDA_SUCCESS;
}
