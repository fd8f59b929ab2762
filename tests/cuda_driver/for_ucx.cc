// The calls that only UCX's CUDA module makes, so that the real UCX can register and write this driver's memory.
// That memory is the host's, which Soft-RoCE can reach as a NIC reaches a GPU's through nvidia-peermem.

#include <cstring>
#include <map>
#include <string>

#include "driver.h"

using namespace stand_in;

namespace {

std::map<CUcontext, unsigned> context_flags;

}  // namespace

// UCX emulates a put with this. On a GPU the copy could wait for the kernel that waits for its bytes.
CUresult cuMemcpyAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream) { fail("UCX copies a GPU's memory in software"); }

CUresult cuGetErrorString(CUresult, const char** out) { return give(out, "an error of the stand-in"); }
CUresult cuDeviceTotalMem(size_t* out, CUdevice) { return give(out, 80ull << 30); }
CUresult cuDeviceGetUuid(CUuuid* out, CUdevice device) {
  *out = {{char(1 + gpu_of(device))}};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  return *flags = 0, give(is_active, 1);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long* out) {
  REQUIRE(context || current(), INVALID_CONTEXT);
  return give(out, 1 + (context ? context : current())->gpu);
}
CUresult cuCtxGetFlags(unsigned* out) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  return give(out, context_flags[current()]);
}
CUresult cuCtxSetFlags(unsigned flags) {
  REQUIRE_CONTEXT();
  const Lock lock(mutex);
  return give(&context_flags[current()], flags);
}
CUresult cuGetProcAddress(const char* name, void** out, int, cuuint64_t, CUdriverProcAddressQueryResult* found) {
  *out = std::string(name) == "cuCtxSetFlags" ? (void*)cuCtxSetFlags : nullptr;
  if (found) *found = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute name, CUdeviceptr address) {
  REQUIRE(is_allocated(address, 1), INVALID_VALUE);
  return cuPointerGetAttributes(1, &name, &out, address);
}
// UCX asks this of all memory, to learn whether it is of the virtual memory calls. msccl gives it none that is.
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle*, void*) { return CUDA_ERROR_INVALID_VALUE; }

// The module links to these, but calls them only for kinds of memory that msccl does not give it.
#define UNUSED(name, ...) \
  CUresult name(__VA_ARGS__) { fail("it has no " #name); }
UNUSED(cuMemAllocManaged, CUdeviceptr*, size_t, unsigned)
UNUSED(cuMemGetAllocationPropertiesFromHandle, CUmemAllocationProp*, CUmemGenericAllocationHandle)
UNUSED(cuMemPoolDestroy, CUmemoryPool)
UNUSED(cuMemPoolExportPointer, CUmemPoolPtrExportData*, CUdeviceptr)
UNUSED(cuMemPoolExportToShareableHandle, void*, CUmemoryPool, CUmemAllocationHandleType, unsigned long long)
UNUSED(cuMemPoolImportFromShareableHandle, CUmemoryPool*, void*, CUmemAllocationHandleType, unsigned long long)
UNUSED(cuMemPoolImportPointer, CUdeviceptr*, CUmemoryPool, CUmemPoolPtrExportData*)
UNUSED(cuMemPoolSetAccess, CUmemoryPool, const CUmemAccessDesc*, size_t)
UNUSED(cuMemRangeGetAttribute, void*, size_t, CUmem_range_attribute, CUdeviceptr, size_t)
UNUSED(cuMemcpyHtoD, CUdeviceptr, const void*, size_t)
UNUSED(cuPointerSetAttribute, const void*, CUpointer_attribute, CUdeviceptr)
