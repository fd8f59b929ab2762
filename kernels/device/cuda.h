// The device vocabulary, for NVIDIA GPUs from sm_70 on. hip.h and the host shim give the same names.
#if defined(__CUDA_ARCH__)

#define DEVICE __device__ __forceinline__
#define DEVICE_COLD __device__ __noinline__
#define DEVICE_CALLED __device__ __noinline__
#define KERNEL(name, Arguments) \
  extern "C" __global__ __launch_bounds__(MAX_THREADS, 1) void name(const __grid_constant__ Arguments arguments)
#define BLOCK_SHARED(Type, name) __shared__ Type name

constexpr u32 WARP_LANES = 32;
// Lanes whose 16-byte stores, issued together, arrive together.
constexpr u32 LINE_LANES = 8;

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 grid_blocks() { return gridDim.x; }
DEVICE u32 floor_log2(u32 value) { return 31 - __clz(value); }
DEVICE u32 count_ones(u32 value) { return __popc(value); }
// To a word of the block's own memory, atomically.
DEVICE void or_shared(u32& word, u32 value) { atomicOr(&word, value); }
DEVICE void add_shared(u32& word, u32 value) { atomicAdd(&word, value); }

// The same value, which the compiler must work out here: not before a loop, and not inside a branch.
DEVICE u32 pinned(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
DEVICE u64 pinned(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// The assembler moves nothing across this. It would put an addition between loads to save a register,
// at the cost of a second trip to memory.
DEVICE void issue_loads() { asm volatile("pmevent.mask 0;" ::: "memory"); }

// Both order all of the block's memory accesses at block scope.
DEVICE void barrier() { __syncthreads(); }
DEVICE bool barrier_any(bool vote) { return __syncthreads_or(vote); }
DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }
DEVICE void warp_converge() { __syncwarp(); }
// The same, before stores whose lines must arrive together.
DEVICE void converge_to_store() { __syncwarp(); }
// As in a vote, all of the warp's lanes take part in these.
DEVICE u32 read_lane(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#else
  for (u32 bit = 1; bit < WARP_LANES; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
#endif
}

// In assembly, since the compiler cannot tell that an integer points to global memory, and
// __cvta_global_to_generic makes NVRTC 13.0 loop for ever.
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

// How the cache treats a line that is moved with it. A streamed line is the first to be dropped.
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

// System scope, no ordering. Each half of a line is atomic.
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

// System scope. With a barrier after it, the whole block sees what the storer had released.
DEVICE u64 load_acquire(u64 address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
// With a barrier before them, these release the whole block's writes.
DEVICE void store_release(u64 address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void store_release_device(u64 address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
DEVICE void fence_system() { __threadfence_system(); }
// Nothing to do: an ended kernel's writes are in the L2 cache, through which peers read.
DEVICE void release_earlier_launches() {}

// True for the first caller only.
DEVICE bool claim(u64 address) { return atomicExch((u64*)address, 1ull) == 0; }
// To a word that only this GPU writes. Nothing waits for it.
DEVICE void add_relaxed(u64 address, u64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
DEVICE void poll_again() {}

// A launch may start before the stream's earlier work has ended, and must then touch nothing but
// its plan until this returns.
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
