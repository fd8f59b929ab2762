// What a test can ask of a launch: random delays, and a report of each operation that touches or orders
// memory. executor/tests/suite/shim.rs has the same records.

namespace shim {

enum Operation : u32 {
  LOAD_PLAIN,
  STORE_PLAIN,
  LOAD_LINE,
  STORE_LINE,
  LOAD_RELAXED,
  STORE_RELAXED,
  LOAD_ACQUIRE,
  STORE_RELEASE,
  STORE_RELEASE_DEVICE,
  CLAIM,
  FENCE_SYSTEM,
  RELEASE_EARLIER_LAUNCHES,
  AWAIT_EARLIER_LAUNCHES,
  // These three are reported once, for the first thread of the block or the warp, when all have arrived.
  BARRIER,
  WARP_CONVERGE,
  WARP_VOTE,
  // The thread's latest polls did not find what it waits for.
  POLL_FAILED,
  // The launch does nothing from the one to the other, so that others can run.
  PAUSE,
  RESUME,
};

// A place in the device source.
struct Site {
  const char* file;
  u32 line;
};

// As a default argument, this gives the site of the call that leaves the argument out.
constexpr Site caller(const char* file = __builtin_FILE(), u32 line = __builtin_LINE()) { return {file, line}; }

// An access is reported just before it is made.
struct Event {
  Operation operation;
  // Counted through the whole grid.
  u32 thread;
  u64 address;
  u32 bytes;
  // Set for a plain store of the value that the memory already holds.
  bool changes_nothing;
  Site site;
};

struct Conditions {
  // Zero means no delays.
  u64 delay_seed;
  // It may be null. It runs on a fibre's stack, which is small.
  void (*observe)(void* context, const Event*);
  void* context;
};

}  // namespace shim
