// The device vocabulary, for AMD GPUs. cuda.h says what each name guarantees.
#if defined(__AMDGCN__)

#define DEVICE __attribute__((device, always_inline)) inline
#define DEVICE_COLD DEVICE
#define KERNEL(name, Arguments) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, MAX_THREADS))) void name(const Arguments arguments)
#define BLOCK_SHARED(Type, name) __attribute__((shared)) Type name
#define GLOBAL(Type) __attribute__((address_space(1))) Type*

#if defined(__GFX9__)
constexpr u32 WARP_LANES = 64;
#else
constexpr u32 WARP_LANES = 32;
#endif
constexpr u32 LINE_LANES = 4;

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 grid_blocks() { return __builtin_amdgcn_grid_size_x() / block_threads(); }
DEVICE u32 floor_log2(u32 value) { return 31 - __builtin_clz(value); }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE bool warp_any(bool vote) { return __builtin_amdgcn_uicmp(vote, 0, 33) != 0; }
DEVICE void warp_converge() { __builtin_amdgcn_wave_barrier(); }
DEVICE bool barrier_any(bool vote) {
  __attribute__((shared)) u32 votes[32];
  votes[thread_index() / WARP_LANES] = warp_any(vote);
  barrier();
  u32 any = 0;
  for (u32 warp = 0; warp * WARP_LANES < block_threads(); warp++) any |= votes[warp];
  barrier();
  return any;
}

template <class T> DEVICE T load_plain(u64 address) { return *(const T*)(GLOBAL(T))address; }
template <class T> DEVICE void store_plain(u64 address, T value) { *(T*)(GLOBAL(T))address = value; }

DEVICE u64 load_relaxed(u64 address) { return __atomic_load_n((GLOBAL(u64))address, __ATOMIC_RELAXED); }
DEVICE void store_relaxed(u64 address, u64 value) { __atomic_store_n((GLOBAL(u64))address, value, __ATOMIC_RELAXED); }
typedef u64 LineVector __attribute__((ext_vector_type(2)));
DEVICE Line load_line(u64 address) {
  const LineVector line = *(GLOBAL(volatile LineVector))address;
  return {line.x, line.y};
}
DEVICE void store_line(u64 address, Line line) { *(GLOBAL(volatile LineVector))address = LineVector{line.low, line.high}; }

DEVICE u64 load_acquire(u64 address) { return __atomic_load_n((GLOBAL(u64))address, __ATOMIC_ACQUIRE); }
DEVICE void store_release(u64 address, u64 value) { __atomic_store_n((GLOBAL(u64))address, value, __ATOMIC_RELEASE); }
DEVICE void store_release_device(u64 address, u64 value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  store_relaxed(address, value);
}
DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
DEVICE void release_earlier_launches() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }

DEVICE bool claim(u64 address) { return __atomic_exchange_n((GLOBAL(u64))address, 1ull, __ATOMIC_RELAXED) == 0; }

DEVICE u64 clock_ns() {
#if defined(__GFX9__) || defined(__GFX10__)
  return __builtin_amdgcn_s_memrealtime() * 10;
#else
  return __builtin_amdgcn_s_sendmsg_rtnl(0x83) * 10;
#endif
}
DEVICE void poll_again() { __builtin_amdgcn_s_sleep(1); }

DEVICE void await_earlier_launches() {}
DEVICE void admit_next_launch() {}

DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 float_to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#endif
