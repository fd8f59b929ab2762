// The device vocabulary on a host, so that tests run the kernel's own logic without a GPU.
//
// A launch runs on the calling thread, with one fibre for each lane. A fibre yields where a GPU
// thread would wait. Define SHIM_WARP_LANES and SHIM_LINE_LANES to pose as one GPU or another.
// SHIM_CHECK_ACCESS may name a function that is told the address and the size of each access.

#include <time.h>
#include <ucontext.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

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

constexpr unsigned WARP_LANES = SHIM_WARP_LANES, LINE_LANES = SHIM_LINE_LANES;

namespace shim {

constexpr size_t STACK_BYTES = 32 << 10;
struct Lane;

// A barrier with a vote. Lanes that have returned no longer count, as on a GPU.
struct Meeting {
  unsigned members = 0;
  bool any = false;
  bool is_highest_first = false;
  std::vector<Lane*> waiting;
};

struct Block {
  alignas(16) char memory[16 << 10];
  unsigned index;
  Meeting all, warps[1024 / WARP_LANES];
};

struct Lane {
  ucontext_t context;
  Block* block;
  unsigned index;
  bool outcome;
  // What the other lanes of its warp may read.
  u32 shown;
  bool polling;
};

struct Grid {
  void (*body)(const void*);
  const void* arguments;
  unsigned blocks, threads;
  ucontext_t scheduler;
  std::deque<Lane*> runnable;
  size_t fruitless_polls;
};

static thread_local Grid* grid;
static thread_local Lane* lane;

inline void suspend() { swapcontext(&lane->context, &grid->scheduler); }

inline void release_if_complete(Meeting& meeting) {
  if (meeting.waiting.size() < meeting.members) return;
  std::sort(meeting.waiting.begin(), meeting.waiting.end());
  if (meeting.is_highest_first) std::reverse(meeting.waiting.begin(), meeting.waiting.end());
  for (Lane* waiter : meeting.waiting) {
    waiter->outcome = meeting.any;
    grid->runnable.push_back(waiter);
  }
  meeting.waiting.clear();
  meeting.any = false;
}

inline bool meet(Meeting& meeting, bool vote, bool is_highest_first = false) {
  meeting.is_highest_first = is_highest_first;
  meeting.any |= vote;
  meeting.waiting.push_back(lane);
  release_if_complete(meeting);
  suspend();
  return lane->outcome;
}

inline Meeting& warp() { return lane->block->warps[lane->index / WARP_LANES]; }

// Gives `read(lanes)`, while each lane of the warp shows its value. A GPU needs them all there.
template <class Read> u32 among_lanes(u32 value, Read read) {
  if (warp().members != WARP_LANES) __builtin_trap();
  lane->shown = value;
  meet(warp(), false);
  const u32 result = read(lane - lane->index % WARP_LANES);
  meet(warp(), false);
  return result;
}

inline void run_lane() {
  grid->body(grid->arguments);
  for (Meeting* meeting : {&lane->block->all, &warp()}) {
    meeting->members--;
    release_if_complete(*meeting);
  }
}

// A warp's lines must be seen together, but its fibres load and store them one by one. So launches
// take turns, and one gives way only between two warps or two polls.
class Turn {
  static inline std::mutex mutex;
  static inline std::condition_variable passed;
  static inline size_t issued, serving;

 public:
  Turn() {
    std::unique_lock lock(mutex);
    passed.wait(lock, [ticket = issued++] { return serving == ticket; });
  }
  ~Turn() {
    std::lock_guard lock(mutex);
    serving++;
    passed.notify_all();
  }
};

inline void run_turn() {
  const Turn turn;
  const Meeting* previous_warp = nullptr;
  grid->fruitless_polls = 0;
  while (!grid->runnable.empty()) {
    lane = grid->runnable.front();
    if ((&warp() != previous_warp || lane->polling) && grid->fruitless_polls > grid->runnable.size()) return;
    previous_warp = &warp();
    grid->runnable.pop_front();
    swapcontext(&grid->scheduler, &lane->context);
  }
}

inline void launch(void (*body)(const void*), const void* arguments, unsigned blocks, unsigned threads) {
  Grid launched = {body, arguments, blocks, threads};
  grid = &launched;
  std::vector<Block> all_blocks(blocks);
  std::vector<Lane> lanes(blocks * threads);
  const std::unique_ptr<char[]> stacks(new char[lanes.size() * STACK_BYTES]);
  for (size_t k = 0; k < lanes.size(); k++) {
    lane = &lanes[k];
    lane->block = &all_blocks[k / threads];
    lane->block->index = k / threads;
    lane->index = k % threads;
    lane->block->all.members++;
    warp().members++;
    getcontext(&lane->context);
    lane->context.uc_stack = {&stacks[k * STACK_BYTES], 0, STACK_BYTES};
    lane->context.uc_link = &launched.scheduler;
    makecontext(&lane->context, run_lane, 0);
    launched.runnable.push_back(lane);
  }
  while (!launched.runnable.empty()) run_turn();
}

}  // namespace shim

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
inline bool barrier_any(bool vote) { return shim::meet(shim::lane->block->all, vote); }
inline void barrier() { barrier_any(false); }
// Another process takes no turns with this one, and must see a warp's lines together all the same. So a
// flag, which the highest lane of its lines has in its high word, is loaded first and stored last.
inline bool warp_any(bool vote) { return shim::meet(shim::warp(), vote, true); }
inline void warp_converge() { warp_any(false); }
inline void converge_to_store() { shim::meet(shim::warp(), false); }
inline u32 read_lane(u32 value, u32 lane) {
  if (lane >= WARP_LANES) __builtin_trap();
  return shim::among_lanes(value, [&](const shim::Lane* lanes) { return lanes[lane].shown; });
}
inline u32 warp_sum(u32 value) {
  return shim::among_lanes(value, [](const shim::Lane* lanes) {
    u32 sum = 0;
    for (u32 k = 0; k < WARP_LANES; k++) sum += lanes[k].shown;
    return sum;
  });
}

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

inline u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}
inline void poll_again() {
  shim::grid->fruitless_polls++;
  shim::grid->runnable.push_back(shim::lane);
  shim::lane->polling = true;
  shim::suspend();
  shim::lane->polling = false;
}

inline void await_earlier_launches() {}
inline void admit_next_launch() {}

inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }
