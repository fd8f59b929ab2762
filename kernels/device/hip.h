// The platform layer for AMD GPUs. It defines the same primitives as cuda.h, which says what each one guarantees.
//
// It uses the compiler's builtins only, so it needs neither HIP's headers nor its device library. Cache behaviour is as
// in the memory model of LLVM's "User Guide for AMDGPU Backend".
#if defined(__AMDGCN__)

// Each branch names its GPUs, since the macros for whole families are newer than ROCm 5.7.
// The wall clock's rate is fixed for each GPU; these are the rates that RCCL uses too.
#if defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
constexpr u32 WARP_LANES = 64, CLOCK_TICK_NS = 40;
#define STORE_LINE "global_store_dwordx4 %0, %1, off"
#elif defined(__gfx942__) || defined(__gfx950__)
constexpr u32 WARP_LANES = 64, CLOCK_TICK_NS = 10;
#define STORE_LINE "global_store_dwordx4 %0, %1, off sc0 sc1"
#elif defined(__gfx1030__)
#define RDNA 2
#define STORE_LINE "global_store_dwordx4 %0, %1, off"
#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || defined(__gfx1151__)
#define RDNA 3
#define STORE_LINE "global_store_b128 %0, %1, off"
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define RDNA 4
#else
#error "the memory model of this GPU has not been checked"
#endif
#if defined(RDNA)
constexpr u32 WARP_LANES = 32, CLOCK_TICK_NS = 10;
#endif
// The threads that a multiprocessor must hold. These two GPUs have half the vector registers of
// later ones, and with more threads the interpreter would spill.
#if defined(__gfx906__) || defined(__gfx908__)
#define RESIDENT_THREADS 512
#else
#define RESIDENT_THREADS MAX_THREADS
#endif
// Memory requests are 64 bytes wide, against NVIDIA's 128, so only four lanes' stores arrive together.
constexpr u32 LINE_LANES = 4;

#define DEVICE __attribute__((device, always_inline)) inline
// A real call would need a stack in memory.
#define DEVICE_COLD DEVICE
#define DEVICE_CALLED static __attribute__((device, noinline, unused))
#define BLOCK_SHARED(Type, name) __attribute__((shared)) Type name
#define GLOBAL(Type) __attribute__((address_space(1))) Type*
#define CONSTANT(Type) const __attribute__((address_space(4))) Type*

// The waves of a block are spread over a compute unit's four SIMDs. The body reads the arguments in the kernarg
// segment, where the runtime put them: a parameter is a copy, which would be held in registers or in scratch memory.
#define KERNEL(name, Arguments)                                                                  \
  DEVICE void name##_body(const Arguments& arguments);                                           \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, RESIDENT_THREADS),            \
                            amdgpu_waves_per_eu(RESIDENT_THREADS / WARP_LANES / 4))) void        \
  name(const Arguments) {                                                                        \
    name##_body(*(const Arguments*)(CONSTANT(Arguments))__builtin_amdgcn_kernarg_segment_ptr()); \
  }                                                                                              \
  DEVICE void name##_body(const Arguments& arguments)

// Sizes come from the HSA dispatch packet, whose layout is fixed. The builtins for them read hidden
// arguments instead from code object version 5 on.
template <class T> DEVICE T dispatch_field(u32 offset) {
  return ((CONSTANT(T))__builtin_amdgcn_dispatch_ptr())[offset / sizeof(T)];
}
DEVICE u32 floor_log2(u32 value) { return 31 - __builtin_clz(value); }
DEVICE u32 count_ones(u32 value) { return __builtin_popcount(value); }
DEVICE void or_shared(u32& word, u32 value) { __atomic_fetch_or(&word, value, __ATOMIC_RELAXED); }
DEVICE void add_shared(u32& word, u32 value) { __atomic_fetch_add(&word, value, __ATOMIC_RELAXED); }
// Hides the value from the optimiser, for the reasons that cuda.h gives.
template <class T> DEVICE T pinned(T value) {
  asm volatile("" : "+v"(value));
  return value;
}
// Only a hint for NVIDIA's assembler.
DEVICE void issue_loads() {}
DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_threads() { return dispatch_field<u32>(4) & 0xffff; }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 grid_blocks() { return dispatch_field<u32>(12) >> floor_log2(block_threads()); }

// Waits for this wave's loads, stores and cache write-backs. It is assembly because the compiler
// drops waits that it takes for needless: those of a block's own fences, and before LLVM 22 the one
// after a write-back (llvm-project pull requests 161638 and 178316).
DEVICE void drain() {
#if RDNA == 4
  asm volatile("s_wait_loadcnt 0\n\ts_wait_storecnt 0\n\ts_wait_dscnt 0\n\ts_wait_kmcnt 0" ::: "memory");
#elif defined(RDNA)
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)\n\ts_waitcnt_vscnt null, 0" ::: "memory");
#else
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory");
#endif
}

// A release waits for its own wave only, so each wave's stores must have landed before the barrier.
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  drain();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE bool warp_any(bool vote) {
#if defined(RDNA)
  return __builtin_amdgcn_ballot_w32(vote) != 0;
#else
  return __builtin_amdgcn_ballot_w64(vote) != 0;
#endif
}
// A wave's lanes run in step, so this only has to bind the compiler.
// The fences cost no instruction. They keep the compiler from moving accesses across the barrier.
DEVICE void warp_converge() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE void converge_to_store() { __builtin_amdgcn_wave_barrier(); }
DEVICE u32 read_lane(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }
DEVICE u32 warp_sum(u32 value) {
  for (u32 bit = 1; bit < WARP_LANES; bit *= 2) value += read_lane(value, thread_index() % WARP_LANES ^ bit);
  return value;
}
// AMD's barrier instruction cannot combine votes, so they go through shared memory.
DEVICE bool barrier_any(bool vote) {
  __attribute__((shared)) u32 votes[1024 / WARP_LANES];
  votes[thread_index() / WARP_LANES] = warp_any(vote);
  barrier();
  const u32 warp = thread_index() % WARP_LANES;
  const bool any = warp_any(warp * WARP_LANES < block_threads() && votes[warp]);
  barrier();
  return any;
}

// The casts select `global_` instructions. `flat_` ones would also hold up reads of shared memory.
template <class T> DEVICE T load_plain(u64 address) { return *(const T*)(GLOBAL(T))address; }
template <class T> DEVICE void store_plain(u64 address, T value) { *(T*)(GLOBAL(T))address = value; }

// No eviction hint is given, since its effect has not been measured on an AMD GPU.
struct CachePolicy {};
DEVICE CachePolicy cache_policy(bool) { return {}; }
DEVICE Line load_under(CachePolicy, u64 address) { return load_plain<Line>(address); }
DEVICE void store_under(CachePolicy, u64 address, Line line) { store_plain(address, line); }

// The scope of these builtins is the system.
DEVICE u64 load_relaxed(u64 address) { return __atomic_load_n((GLOBAL(u64))address, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u64 address, u64 value) { __atomic_store_n((GLOBAL(u64))address, value, __ATOMIC_RELAXED); }

// There are no 16-byte atomics. A volatile load is one instruction, and misses the same caches.
typedef u64 LineVector __attribute__((ext_vector_type(2)));
DEVICE Line load_line(u64 address) {
  const LineVector line = *(GLOBAL(volatile LineVector))address;
  return {line.x, line.y};
}
#if RDNA == 4
// Each access has a scope here, by default the compute unit. A volatile store gets the system's, and
// the waits that must come before such a store (llvm-project pull request 82996).
DEVICE void store_line(u64 address, Line line) {
  *(GLOBAL(volatile LineVector))address = LineVector{line.low, line.high};
}
#else
// A volatile store would wait for the peer's answer each time. The data's registers must not be
// written for two cycles after so wide a store, which the compiler cannot see in assembly.
DEVICE void store_line(u64 address, Line line) {
  asm volatile(STORE_LINE "\n\ts_nop 1" ::"v"(address), "v"(LineVector{line.low, line.high}));
}
#endif

// Invalidates the vector caches, and what the L2 cache holds of other GPUs' memory.
DEVICE u64 load_acquire(u64 address) { return __atomic_load_n((GLOBAL(u64))address, __ATOMIC_ACQUIRE); }

// Writes the L2 cache back. The end of a kernel need not, since HIP may release to the device only.
DEVICE void release_earlier_launches() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  drain();
}
DEVICE void store_release(u64 address, u64 value) {
  release_earlier_launches();
  store_relaxed(address, value);
}
// gfx942 and gfx950 have an L2 cache on each die, so there this writes back too.
DEVICE void store_release_device(u64 address, u64 value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  drain();
  store_relaxed(address, value);
}
DEVICE void fence_system() {
  release_earlier_launches();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

// The word is in the GPU's own memory, so this needs no atomics over PCIe.
DEVICE bool claim(u64 address) { return __atomic_exchange_n((GLOBAL(u64))address, 1ull, __ATOMIC_RELAXED) == 0; }
DEVICE void add_relaxed(u64 address, u64 value) { __atomic_fetch_add((GLOBAL(u64))address, value, __ATOMIC_RELAXED); }

DEVICE u64 clock_ns() {
#if RDNA >= 3
  constexpr u32 GET_REAL_TIME = 0x83;
  return __builtin_amdgcn_s_sendmsg_rtnl(GET_REAL_TIME) * CLOCK_TICK_NS;
#else
  return __builtin_amdgcn_s_memrealtime() * CLOCK_TICK_NS;
#endif
}
// Leaves the SIMD to the waves that have work.
DEVICE void poll_again() { __builtin_amdgcn_s_sleep(1); }

// A stream's launches never overlap.
DEVICE void await_earlier_launches() {}
DEVICE void admit_next_launch() {}

// HIP kernels round to nearest even and keep subnormals, as the CPU does.
DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 float_to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#endif
