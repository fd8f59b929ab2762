// The device vocabulary on a host, so that tests run the kernel's own logic without a GPU.
//
// SHIM_CHECK_ACCESS may name a function that is told the address and the size of each access.

#define DEVICE inline
#define DEVICE_COLD inline
#define DEVICE_CALLED static __attribute__((noinline))
#define BLOCK_SHARED(Type, name) Type& name = *(Type*)shim::lane->block->memory
#define KERNEL(name, Arguments)                                                         \
  static void name##_lane(const Arguments& arguments);                                  \
  extern "C" void name(const void* arguments, unsigned blocks, unsigned threads) {      \
    shim::launch([](const void* a) { name##_lane(*(const Arguments*)a); }, arguments, blocks, threads); \
  }                                                                                     \
  extern "C" const size_t name##_argument_bytes = sizeof(Arguments);                    \
  static void name##_lane(const Arguments& arguments)

inline unsigned thread_index() { return shim::lane->index; }
inline unsigned block_threads() { return shim::grid->threads; }
inline unsigned block_index() { return shim::lane->block->index; }
inline unsigned grid_blocks() { return shim::grid->blocks; }
inline unsigned floor_log2(unsigned value) { return 31 - __builtin_clz(value); }
inline unsigned count_ones(u32 value) { return __builtin_popcount(value); }
inline void or_shared(u32& word, u32 value) { word |= value; }
inline void add_shared(u32& word, u32 value) { word += value; }

template <class T> T pinned(T value) { return value; }
inline void issue_loads() {}
inline bool barrier_any(bool vote) { return shim::meet_block(vote); }
inline void barrier() { barrier_any(false); }
// Other launches run meanwhile, and must see a warp's lines together although its lanes take turns. So a
// flag, which the highest lane of its lines has in its high word, is loaded first and stored last.
inline bool warp_any(bool vote) { return shim::meet_warp(vote, shim::HIGHEST_FIRST); }
inline void warp_converge() { warp_any(false); }
inline void converge_to_store() { shim::meet_warp(0, shim::LOWEST_FIRST); }
inline u32 read_lane(u32 value, u32 lane) { return shim::shuffle(value, lane); }
inline u32 warp_sum(u32 value) { return shim::meet_whole_warp(value); }

// A GPU faults on a misaligned access, and so must its stand-in.
template <class T> T* aligned(u64 address) {
  if (address % sizeof(T) != 0) __builtin_trap();
#ifdef SHIM_CHECK_ACCESS
  SHIM_CHECK_ACCESS(address, sizeof(T));
#endif
  return (T*)address;
}
template <class T> T load_plain(u64 address) { return *aligned<T>(address); }
template <class T> void store_plain(u64 address, T value) { *aligned<T>(address) = value; }

struct CachePolicy {};
inline CachePolicy cache_policy(bool) { return {}; }
inline Line load_under(CachePolicy, u64 address) { return load_plain<Line>(address); }
inline void store_under(CachePolicy, u64 address, Line line) { store_plain(address, line); }
inline Line load_line(u64 address) {
  Line* const line = aligned<Line>(address);
  const u64 high = __atomic_load_n(&line->high, __ATOMIC_ACQUIRE);
  return {__atomic_load_n(&line->low, __ATOMIC_RELAXED), high};
}
inline void store_line(u64 address, Line value) {
  Line* const line = aligned<Line>(address);
  __atomic_store_n(&line->low, value.low, __ATOMIC_RELAXED);
  __atomic_store_n(&line->high, value.high, __ATOMIC_RELEASE);
}
inline u64 load_relaxed(u64 address) { return __atomic_load_n(aligned<u64>(address), __ATOMIC_RELAXED); }
inline void store_relaxed(u64 address, u64 value) { __atomic_store_n(aligned<u64>(address), value, __ATOMIC_RELAXED); }
inline u64 load_acquire(u64 address) { return __atomic_load_n(aligned<u64>(address), __ATOMIC_ACQUIRE); }
inline void store_release(u64 address, u64 value) { __atomic_store_n(aligned<u64>(address), value, __ATOMIC_RELEASE); }
inline void store_release_device(u64 address, u64 value) { store_release(address, value); }
inline void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void release_earlier_launches() {}
inline bool claim(u64 address) { return __atomic_exchange_n(aligned<u64>(address), 1, __ATOMIC_RELAXED) == 0; }

inline u64 clock_ns() { return shim::now_ns(); }
inline void poll_again() { shim::wait_for_next_round(); }

inline void await_earlier_launches() {}
inline void admit_next_launch() {}

inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
