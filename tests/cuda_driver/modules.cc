// Modules and their functions.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>

#include "driver.h"

using namespace stand_in;

// An image is what the stand-in for NVRTC makes: a length, and then a shared library of that length.
CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  static auto& libraries = *new std::map<std::string, void*>;
  REQUIRE_CONTEXT();
  size_t bytes;
  memcpy(&bytes, image, sizeof bytes);
  const char* start = (const char*)image + sizeof bytes;
  REQUIRE(memcmp(start, "\177ELF", 4) == 0, INVALID_IMAGE);
  const Lock lock(mutex);
  void*& library = libraries[std::string(start, bytes)];
  if (!library) {
    // The file stays open, since the loader would take another with its number for the same.
    const int file = memfd_create("module", MFD_CLOEXEC);
    REQUIRE(write(file, start, bytes) == ssize_t(bytes), OUT_OF_MEMORY);
    library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) fail("%s", dlerror());
    *(void**)dlsym(library, "shim_check_access") = (void*)stand_in_check_access;
  }
  return give(out, new CUmod_st{current(), library});
}
CUresult cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  REQUIRE_CONTEXT();
  const auto run = (void (*)(const void*, unsigned, unsigned))dlsym(module->library, name);
  const auto bytes = (const size_t*)dlsym(module->library, (std::string(name) + "_argument_bytes").c_str());
  REQUIRE(run && bytes, NOT_FOUND);
  // Kernels differ in their shared memory.
  return give(out, new CUfunc_st{module->context, run, *bytes, 512 * strlen(name)});
}
CUresult cuFuncGetAttribute(int* out, CUfunction_attribute attribute, CUfunction function) {
  if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) fail("it does not know the function attribute %d", attribute);
  return give(out, int(function->shared_bytes));
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int percent) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && percent <= 100, INVALID_VALUE);
  return CUDA_SUCCESS;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, CUfunction function, int threads, size_t) {
  REQUIRE(function->context == current(), INVALID_CONTEXT);
  return give(out, 1024 / threads);
}
