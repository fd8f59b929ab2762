// A stand-in for the CUDA driver, with several GPUs whose memory is the host's. It returns the error
// that the driver's manual gives for a wrong call, and aborts where the manual says "undefined" or a
// GPU would fault. Kernels are the real source behind the host shim, and each stream is a thread.
//
// It poses as the machine of machine.h. CUDA_VISIBLE_DEVICES lists indices.

#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <mutex>
#include <set>

// A GPU's primary context, which is its only one.
struct CUctx_st {
  // The GPU's number in the machine, which every process agrees on.
  int gpu;
  std::set<int> enabled_peers;
  CUstream default_stream;
};

struct CUmod_st {
  CUcontext context;
  void* library;
};

struct CUfunc_st {
  CUcontext context;
  std::function<void(const void* arguments, unsigned blocks, unsigned threads)> run;
  size_t argument_bytes, shared_bytes;
};

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define REQUIRE_CONTEXT() REQUIRE(stand_in::current(), INVALID_CONTEXT)
// For the calls that the manual counts as unsafe while a graph is being captured.
#define REQUIRE_NO_CAPTURE() REQUIRE(!stand_in::capture_forbids(), STREAM_CAPTURE_UNSUPPORTED)

namespace stand_in {

// Guards all of the driver's state. Nothing waits while it holds this.
extern std::mutex& mutex;
using Lock = std::unique_lock<std::mutex>;

[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

template <class T, class Value> CUresult give(T* out, Value value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

CUcontext current();
int gpu_of(CUdevice);
// It is negative for a GPU that this process does not see.
CUdevice device_of(int gpu);
bool can_access(int gpu, int peer);

// The context of the stream whose work this thread runs.
extern thread_local CUcontext running;
bool capture_forbids();
// Waits for all the work that the context's streams have now.
void synchronize(CUcontext);
bool is_allocated(CUdeviceptr, size_t bytes);
// Fills the start of fresh memory, which on a GPU is not zero. The rest is left, to keep tests quick.
void dirty(void* memory, size_t bytes);
void fill(CUdeviceptr start, unsigned char value, size_t bytes);

// A range that the virtual memory calls have mapped. Peer access does not cover it: only the GPUs
// that it was opened to may touch it. The caller holds the lock. Pages of another host are on
// `FABRIC_GPU`, which every GPU reaches through the switches.
constexpr int FABRIC_GPU = -1;
void add_mapping(CUdeviceptr, size_t bytes, int gpu);
CUresult open_mapping(CUdeviceptr, size_t bytes, int gpu);
CUresult remove_mapping(CUdeviceptr, size_t bytes);

}  // namespace stand_in

// Aborts unless the running context may touch these bytes. Kernels call it for each access.
extern "C" void stand_in_check_access(unsigned long long address, unsigned long long bytes);
