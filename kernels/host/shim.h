// The platform layer for a CPU. It defines the primitives of device/cuda.h on top of the emulator in scheduler.h, so
// that tests run the kernel's own source without a GPU.

// Whoever loads the module may name a function here, which is told the address and the size of each access.
void (*shim_check_access)(u64 address, u64 bytes);

#define DEVICE inline
#define DEVICE_COLD inline
#define DEVICE_CALLED static __attribute__((noinline))
#define BLOCK_SHARED(Type, name) Type& name = *(Type*)shim::lane->block->memory
#define KERNEL(name, Arguments)                                                                                      \
  static void name##_lane(const Arguments& arguments);                                                               \
  extern "C" void name##_under(const void* arguments, u32 blocks, u32 threads, const shim::Conditions* conditions) { \
    shim::launch([](const void* a) { name##_lane(*(const Arguments*)a); }, arguments, blocks, threads, *conditions); \
  }                                                                                                                  \
  extern "C" void name(const void* arguments, u32 blocks, u32 threads) {                                             \
    const shim::Conditions none = {};                                                                                \
    name##_under(arguments, blocks, threads, &none);                                                                 \
  }                                                                                                                  \
  extern "C" const size_t name##_argument_bytes = sizeof(Arguments);                                                 \
  static void name##_lane(const Arguments& arguments)

// The kernel calls these in thousands of places, and compiles sooner if they are not inlined.
#define PRIMITIVE static __attribute__((noinline, unused))
#define SITE shim::Site site = shim::caller()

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
inline bool warp_any(bool vote) { return shim::meet_warp(shim::WARP_VOTE, vote, shim::HIGHEST_FIRST); }
inline void warp_converge() { shim::meet_warp(shim::WARP_CONVERGE, 0, shim::HIGHEST_FIRST); }
inline void converge_to_store() { shim::meet_warp(shim::WARP_CONVERGE, 0, shim::LOWEST_FIRST); }
inline u32 read_lane(u32 value, u32 lane) { return shim::shuffle(value, lane); }
inline u32 warp_sum(u32 value) { return shim::meet_whole_warp(value); }

namespace shim {
namespace {

void announce(Operation operation, Site site = {}) { notify(*grid, lane, {operation, 0, 0, 0, false, site}); }

// Comes before each access. `stored` is the value of a plain store.
template <class T> T* access(Operation operation, u64 address, Site site, const T* stored = nullptr) {
  // A GPU faults on a misaligned access, and so must its stand-in.
  if (address % sizeof(T) != 0) __builtin_trap();
  if (shim_check_access) shim_check_access(address, sizeof(T));
  if (grid->conditions.observe) {
    const bool changes_nothing = stored && __builtin_memcmp(stored, (T*)address, sizeof(T)) == 0;
    notify(*grid, lane, {operation, 0, address, sizeof(T), changes_nothing, site});
  }
  return (T*)address;
}

u64 polled(const u64* word) {
  const u64 value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
  lane->polls->note_word(u64(word), value);
  return value;
}

// A store that others poll for may be late.
template <class T> T* polled_store(Operation operation, u64 address, Site site) {
  lane->polls->has_acted = true;
  if (is_delayed(*grid, *lane)) wait_for_next_round();
  return access<T>(operation, address, site);
}

}  // namespace
}  // namespace shim

template <class T> PRIMITIVE T load_plain(u64 address, SITE) {
  return *shim::access<T>(shim::LOAD_PLAIN, address, site);
}
template <class T> PRIMITIVE void store_plain(u64 address, T value, SITE) {
  *shim::access(shim::STORE_PLAIN, address, site, &value) = value;
}

struct CachePolicy {};
inline CachePolicy cache_policy(bool) { return {}; }
inline Line load_under(CachePolicy, u64 address, SITE) { return load_plain<Line>(address, site); }
inline void store_under(CachePolicy, u64 address, Line line, SITE) { store_plain(address, line, site); }

// The kernel relies on a GPU to finish its loads by the next barrier, which a host need not do. So relaxed
// accesses acquire and release here too, and only the observer tells them from those that have to.
PRIMITIVE Line load_line(u64 address, SITE) {
  Line* const line = shim::access<Line>(shim::LOAD_LINE, address, site);
  const u64 high = shim::polled(&line->high);
  return {shim::polled(&line->low), high};
}
PRIMITIVE void store_line(u64 address, Line value, SITE) {
  Line* const line = shim::polled_store<Line>(shim::STORE_LINE, address, site);
  __atomic_store_n(&line->low, value.low, __ATOMIC_RELAXED);
  __atomic_store_n(&line->high, value.high, __ATOMIC_RELEASE);
}
PRIMITIVE u64 load_word(shim::Operation operation, u64 address, shim::Site site) {
  return shim::polled(shim::access<u64>(operation, address, site));
}
PRIMITIVE void store_word(shim::Operation operation, u64 address, u64 value, shim::Site site) {
  __atomic_store_n(shim::polled_store<u64>(operation, address, site), value, __ATOMIC_RELEASE);
}
inline u64 load_relaxed(u64 address, SITE) { return load_word(shim::LOAD_RELAXED, address, site); }
inline u64 load_acquire(u64 address, SITE) { return load_word(shim::LOAD_ACQUIRE, address, site); }
inline void store_relaxed(u64 address, u64 value, SITE) { store_word(shim::STORE_RELAXED, address, value, site); }
inline void store_release(u64 address, u64 value, SITE) { store_word(shim::STORE_RELEASE, address, value, site); }
inline void store_release_device(u64 address, u64 value, SITE) {
  store_word(shim::STORE_RELEASE_DEVICE, address, value, site);
}
PRIMITIVE void fence_system(SITE) {
  shim::announce(shim::FENCE_SYSTEM, site);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
PRIMITIVE void release_earlier_launches(SITE) { shim::announce(shim::RELEASE_EARLIER_LAUNCHES, site); }
PRIMITIVE bool claim(u64 address, SITE) {
  return __atomic_exchange_n(shim::access<u64>(shim::CLAIM, address, site), 1, __ATOMIC_RELAXED) == 0;
}
PRIMITIVE void add_relaxed(u64 address, u64 value, SITE) {
  __atomic_fetch_add(shim::polled_store<u64>(shim::STORE_RELAXED, address, site), value, __ATOMIC_RELEASE);
}

// A wait looks at the clock only when its polls have failed.
PRIMITIVE u64 clock_ns() {
  shim::announce(shim::POLL_FAILED);
  // Time passes by itself, so a lane that waits for it must not be parked.
  shim::lane->polls->has_acted = true;
  return shim::now_ns();
}
PRIMITIVE void poll_again() {
  shim::announce(shim::POLL_FAILED);
  shim::lane->polls->note_place(__builtin_return_address(0));
  shim::wait_for_next_round();
}

PRIMITIVE void await_earlier_launches(SITE) { shim::announce(shim::AWAIT_EARLIER_LAUNCHES, site); }
inline void admit_next_launch() {}

inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

#undef PRIMITIVE
#undef SITE
