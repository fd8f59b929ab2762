// Addresses and pages that are made apart. Pages are a file, so they live while anyone maps them.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <string>

#include "driver.h"

using namespace stand_in;

namespace {

constexpr size_t PAGE_BYTES = 2 << 20;
constexpr auto DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

void* reserve(CUdeviceptr at, size_t bytes) {
  return mmap((void*)at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

// The GPU that has these pages, which their file's name tells any process. It is -1 for another file.
int gpu_with(int file) {
  std::error_code ignored;
  int gpu = -1;
  sscanf(std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), ignored).c_str(), "/memfd:pages%d", &gpu);
  return gpu;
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
  const int file = memfd_create(("pages" + std::to_string(gpu_of(properties->location.id))).c_str(), MFD_CLOEXEC);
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
  REQUIRE(type == DESCRIPTOR && gpu_with(pages) >= 0, INVALID_VALUE);
  return give((int*)out, fcntl(pages, F_DUPFD_CLOEXEC, 0));
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* handle, CUmemAllocationHandleType type) {
  const int file = intptr_t(handle);
  REQUIRE(type == DESCRIPTOR && gpu_with(file) >= 0, INVALID_VALUE);
  return give(out, fcntl(file, F_DUPFD_CLOEXEC, 0));
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset, CUmemGenericAllocationHandle pages, unsigned long long) {
  REQUIRE(gpu_with(pages) >= 0 && offset == 0 && off_t(bytes) <= lseek(pages, 0, SEEK_END), INVALID_VALUE);
  REQUIRE(bytes % PAGE_BYTES == 0 && !is_allocated(base, 1), INVALID_VALUE);
  const Lock lock(mutex);
  mmap((void*)base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages, 0);
  add_mapping(base, bytes, gpu_with(pages));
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
