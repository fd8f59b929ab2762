// Makes each forbidden call on purpose, to show that the stand-in refuses it. The machine has two
// NVLink pairs, 0 with 1 and 2 with 3, and no other peer access.

#include <cuda.h>
#include <nvrtc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#define EXPECT(call, result) \
  if ((call) != (result)) fprintf(stderr, "line %d: %s is not %s\n", __LINE__, #call, #result), exit(1)
#define OK(call) EXPECT(int(call), 0)

static CUcontext contexts[4];
static std::string image;

static void use(int gpu) { OK(cuCtxPushCurrent(contexts[gpu])); }

static CUdeviceptr allocate(int gpu) {
  CUdeviceptr memory;
  use(gpu);
  OK(cuMemAlloc(&memory, 64));
  return memory;
}

static CUfunction load() {
  CUmodule module;
  CUfunction function;
  OK(cuModuleLoadData(&module, image.data()));
  OK(cuModuleGetFunction(&function, module, "touch"));
  return function;
}

static CUresult launch(CUfunction function, CUdeviceptr address) {
  const CUlaunchConfig config = {1, 1, 1, 32, 1, 1};
  void* parameters[] = {&address};
  return cuLaunchKernelEx(&config, function, parameters, nullptr);
}

// A kernel on this GPU stores to the address.
static void touch(int gpu, CUdeviceptr address) {
  use(gpu);
  OK(launch(load(), address));
  OK(cuStreamSynchronize(nullptr));
}

static void enable(int gpu, int peer) {
  use(gpu);
  OK(cuCtxEnablePeerAccess(contexts[peer], 0));
}

// Runs `body` in a new process. That must abort with this complaint, or end well if there is none.
template <class Body> static void scene(const char* complaint, Body body) {
  FILE* log = tmpfile();
  if (fork() == 0) {
    dup2(fileno(log), 2);
    body();
    _exit(0);
  }
  int status;
  wait(&status);
  char printed[1024] = "";
  OK(pread(fileno(log), printed, sizeof printed - 1, 0) < 0);
  if (complaint ? WIFSIGNALED(status) && strstr(printed, complaint) : status == 0) return;
  fprintf(stderr, "expected %s, but got status %d and: %s\n", complaint ? complaint : "success", status, printed);
  exit(1);
}

// Frees an export that another process has opened from `gpu`, and perhaps closed again.
static void free_an_export(int gpu, CUresult opening, bool closes) {
  const CUdeviceptr memory = allocate(0);
  CUipcMemHandle handle;
  CUdeviceptr imported;
  OK(cuIpcGetMemHandle(&handle, memory));
  EXPECT(cuIpcOpenMemHandle(&imported, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), CUDA_ERROR_INVALID_CONTEXT);
  int opened[2], ended[2];
  char byte = 0;
  OK(pipe(opened) || pipe(ended));
  if (fork() == 0) {
    close(ended[1]);
    use(gpu);
    EXPECT(cuIpcOpenMemHandle(&imported, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), opening);
    if (closes) OK(cuIpcCloseMemHandle(imported));
    _exit(write(opened[1], &byte, 1) + read(ended[0], &byte, 1));
  }
  close(opened[1]);
  EXPECT(read(opened[0], &byte, 1), 1);
  OK(cuMemFree(memory));
}

// The process poses as one host after another, since the stand-in reads these variables at each call.
static void share_by_fabric_handles() {
  const auto pose = [](const char* host, const char* domain, const char* channel) {
    setenv("STAND_IN_HOST", host, 1), setenv("STAND_IN_NVLINK_DOMAIN", domain, 1),
        setenv("STAND_IN_IMEX_CHANNEL", channel, 1);
  };
  const auto fabric = CU_MEM_HANDLE_TYPE_FABRIC, descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  const auto create = [](CUmemGenericAllocationHandle* pages, CUmemAllocationHandleType type) {
    const CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, type, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    return cuMemCreate(pages, 2 << 20, &properties, 0);
  };
  CUmemGenericAllocationHandle pages, local, imported;
  CUmemFabricHandle handle;
  int file;
  EXPECT(create(&pages, fabric), CUDA_ERROR_NOT_PERMITTED);
  pose("0", "1.1", "0");
  OK(create(&pages, fabric) || create(&local, descriptor));
  EXPECT(cuMemExportToShareableHandle(&handle, local, fabric, 0), CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemExportToShareableHandle(&file, pages, descriptor, 0), CUDA_ERROR_INVALID_VALUE);
  OK(cuMemExportToShareableHandle(&handle, pages, fabric, 0) ||
     cuMemExportToShareableHandle(&file, local, descriptor, 0));
  pose("1", "1.1", "7");
  EXPECT(cuMemImportFromShareableHandle(&imported, &handle, fabric), CUDA_ERROR_NOT_PERMITTED);
  pose("1", "1.2", "0");
  EXPECT(cuMemImportFromShareableHandle(&imported, &handle, fabric), CUDA_ERROR_NOT_SUPPORTED);
  pose("1", "1.1", "0");
  EXPECT(cuMemImportFromShareableHandle(&imported, (void*)intptr_t(file), descriptor), CUDA_ERROR_INVALID_VALUE);
  OK(cuMemImportFromShareableHandle(&imported, &handle, fabric) || cuMemRelease(imported) || cuMemRelease(pages));
  EXPECT(cuMemImportFromShareableHandle(&imported, &handle, fabric), CUDA_ERROR_INVALID_HANDLE);
}

static void compile() {
  const char* source = "#line 1 \"records\"\nKERNEL(touch, u64) { store_relaxed(arguments, 1); }";
  nvrtcProgram program;
  size_t bytes;
  OK(nvrtcCreateProgram(&program, source, "touch", 0, nullptr, nullptr));
  OK(nvrtcCompileProgram(program, 0, nullptr));
  OK(nvrtcGetCUBINSize(program, &bytes));
  image.resize(bytes);
  OK(nvrtcGetCUBIN(program, image.data()));
}

int main() {
  int count;
  CUdeviceptr memory;
  EXPECT(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
  OK(cuInit(0));
  for (int gpu = 0; gpu < 4; gpu++) OK(cuDevicePrimaryCtxRetain(&contexts[gpu], gpu));
  EXPECT(cuMemAlloc(&memory, 64), CUDA_ERROR_INVALID_CONTEXT);
  compile();

  scene(nullptr, [] { enable(0, 1), touch(0, allocate(1)); });
  scene("peer access to its GPU is not enabled", [] { enable(1, 0), touch(0, allocate(1)); });
  scene("no allocation holds it", [] { touch(0, allocate(0) + 64); });
  scene("no allocation holds it", [&] {
    touch(0, memory = allocate(0));
    OK(cuMemFree(memory));
    touch(0, memory);
  });
  scene("another GPU's pool", [&] {
    CUipcMemHandle handle;
    enable(0, 1), use(1);
    OK(cuMemAllocAsync(&memory, 64, nullptr));
    EXPECT(cuIpcGetMemHandle(&handle, memory), CUDA_ERROR_INVALID_VALUE);
    touch(1, memory), touch(0, memory);
  });
  scene("cuMemSetAccess has not opened it", [&] {
    const size_t bytes = 2 << 20;
    const CUmemLocation own = {CU_MEM_LOCATION_TYPE_DEVICE, 1}, far = {CU_MEM_LOCATION_TYPE_DEVICE, 2};
    const CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, own};
    const CUmemAccessDesc access[] = {{own, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                                      {far, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    CUmemGenericAllocationHandle pages;
    OK(cuMemAddressReserve(&memory, bytes, 0, 0, 0) || cuMemCreate(&pages, bytes, &properties, 0));
    OK(cuMemMap(memory, bytes, 0, pages, 0) || cuMemSetAccess(memory, bytes, access, 1));
    EXPECT(cuMemSetAccess(memory, bytes, access + 1, 1), CUDA_ERROR_INVALID_DEVICE);
    enable(0, 1), touch(0, memory);
  });
  scene(nullptr, share_by_fabric_handles);
  scene("an export was freed", [] { free_an_export(1, CUDA_SUCCESS, false); });
  scene(nullptr, [] { free_an_export(1, CUDA_SUCCESS, true); });
  scene(nullptr, [] { free_an_export(2, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, false); });
  scene(nullptr, [&] {
    CUevent event;
    CUstream stream;
    use(0);
    EXPECT(cuCtxEnablePeerAccess(contexts[2], 0), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    const CUfunction function = load();
    OK(cuEventCreate(&event, 0));
    memory = allocate(1);
    EXPECT(launch(function, memory), CUDA_ERROR_INVALID_HANDLE);
    EXPECT(cuEventRecord(event, nullptr), CUDA_ERROR_INVALID_HANDLE);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT(cuMemAlloc(&memory, 64), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  });
}
