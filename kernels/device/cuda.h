// The platform layer for NVIDIA GPUs from sm_70 on: thread indices, barriers, warp votes, and memory accesses.
//
// The rest of the device source reaches the hardware through these primitives. hip.h defines the same names for AMD
// GPUs and host/shim.h for tests on a CPU, so one source serves all three. The scope and the ordering that each
// primitive guarantees are stated here, and the other two must give at least as much.
#if defined(__CUDA_ARCH__)

#define DEVICE __device__ __forceinline__
#define DEVICE_COLD __device__ __noinline__
#define DEVICE_CALLED __device__ __noinline__
#define KERNEL(name, Arguments) \
  extern "C" __global__ __launch_bounds__(MAX_THREADS, 1) void name(const __grid_constant__ Arguments arguments)
#define BLOCK_SHARED(Type, name) __shared__ Type name

constexpr u32 WARP_LANES = 32;
// When this many adjacent lanes each store 16 bytes in one instruction, a reader sees all 128 bytes or none. LL128
// relies on that.
constexpr u32 LINE_LANES = 8;

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 grid_blocks() { return gridDim.x; }
DEVICE u32 floor_log2(u32 value) { return 31 - __clz(value); }
DEVICE u32 count_ones(u32 value) { return __popc(value); }
// Atomic updates of a word in shared memory.
DEVICE void or_shared(u32& word, u32 value) { atomicOr(&word, value); }
DEVICE void add_shared(u32& word, u32 value) { atomicAdd(&word, value); }

// Returns its argument, but hides it from the optimiser. What is computed from the result can then neither be hoisted
// out of a loop, where it would occupy registers, nor be sunk into a branch.
DEVICE u32 pinned(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
DEVICE u64 pinned(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// A scheduling barrier for ptxas, which makes it issue all earlier loads before any later instruction. Otherwise it may
// use the first load's result before it issues the next, which saves a register but costs a second trip to memory.
DEVICE void issue_loads() { asm volatile("pmevent.mask 0;" ::: "memory"); }

// Both barriers order all of the block's memory accesses at block scope. The `_any` forms return whether any thread of
// the block, or any lane of the warp, voted true.
DEVICE void barrier() { __syncthreads(); }
DEVICE bool barrier_any(bool vote) { return __syncthreads_or(vote); }
DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }
DEVICE void warp_converge() { __syncwarp(); }
// Converges the warp before LL128 stores, which arrive together only if they are issued together.
DEVICE void converge_to_store() { __syncwarp(); }
// All lanes of the warp must call `read_lane` and `warp_sum` together.
DEVICE u32 read_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (u32 bit = 1; bit < WARP_LANES; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
#endif
}

// Ordinary loads and stores of global memory, with no ordering. They are in assembly because the compiler cannot tell
// that an integer points to global memory, and __cvta_global_to_generic makes NVRTC 13.0 loop for ever.
template <class T> DEVICE T load_plain(u64 address) {
  T value;
  u32 narrow;
  if constexpr (sizeof(T) == 16)
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(value.low), "=l"(value.high) : "l"(address));
  else if constexpr (sizeof(T) == 8) asm volatile("ld.global.u64 %0, [%1];" : "=l"(value) : "l"(address));
  else {
    asm volatile("ld.global.u%2 %0, [%1];" : "=r"(narrow) : "l"(address), "n"(8 * sizeof(T)));
    value = narrow;
  }
  return value;
}
template <class T> DEVICE void store_plain(u64 address, T value) {
  if constexpr (sizeof(T) == 16)
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.low), "l"(value.high));
  else if constexpr (sizeof(T) == 8) asm volatile("st.global.u64 [%0], %1;" ::"l"(address), "l"(value));
  else asm volatile("st.global.u%2 [%0], %1;" ::"l"(address), "r"(u32(value)), "n"(8 * sizeof(T)));
}

// An L2 eviction hint for `load_under` and `store_under`. Data that is touched only once *streams*: it is evicted
// first, so that it does not push out data that will be used again.
struct CachePolicy {
  u64 word;
};
#if __CUDA_ARCH__ >= 800
DEVICE CachePolicy cache_policy(bool streams) {
  u64 streamed, kept;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(streamed));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(kept));
  return {streams ? streamed : kept};
}
DEVICE Line load_under(CachePolicy policy, u64 address) {
  Line line;
  asm volatile("ld.global.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;"
               : "=l"(line.low), "=l"(line.high)
               : "l"(address), "l"(policy.word));
  return line;
}
DEVICE void store_under(CachePolicy policy, u64 address, Line line) {
  asm volatile("st.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;" ::"l"(address), "l"(line.low), "l"(line.high),
               "l"(policy.word));
}
#else
DEVICE CachePolicy cache_policy(bool) { return {}; }
DEVICE Line load_under(CachePolicy, u64 address) { return load_plain<Line>(address); }
DEVICE void store_under(CachePolicy, u64 address, Line line) { store_plain(address, line); }
#endif

// Relaxed accesses at system scope. Each 8-byte half of a line is atomic, but the line as a whole is not.
DEVICE Line load_line(u64 address) {
  Line line;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(line.low), "=l"(line.high) : "l"(address));
  return line;
}
DEVICE void store_line(u64 address, Line line) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(line.low), "l"(line.high));
}
DEVICE u64 load_relaxed(u64 address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
DEVICE void store_relaxed(u64 address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// An acquire at system scope. With a barrier after it, the whole block sees what the storing thread had released.
DEVICE u64 load_acquire(u64 address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
// Releases at system scope and at device scope. With a barrier before them, they release the whole block's writes.
DEVICE void store_release(u64 address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void store_release_device(u64 address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void fence_system() { __threadfence_system(); }
// Makes the writes of the stream's earlier kernels visible to other GPUs. On NVIDIA that takes nothing: a finished
// kernel's writes are in the L2 cache, through which peers read.
DEVICE void release_earlier_launches() {}

// Sets the word atomically, and returns true to the first caller only.
DEVICE bool claim(u64 address) { return atomicExch((u64*)address, 1ull) == 0; }
// An atomic addition at device scope, for a word that only this GPU writes. The thread does not wait for it.
DEVICE void add_relaxed(u64 address, u64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
// Every spin loop calls this after a failed poll, so that a platform can yield there.
DEVICE void poll_again() {}

// Programmatic dependent launch, from sm_90 on. A kernel may start before the stream's earlier kernels have ended.
// Until `await_earlier_launches` returns, it may read only its arguments and the tables that never change.
// `admit_next_launch` lets the stream's next kernel start early in the same way.
DEVICE void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#endif
