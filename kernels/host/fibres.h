// Fibres for the emulator in scheduler.h: a small stack for each GPU thread, and a switch between them.
//
// An emulated launch switches at every barrier and poll of every lane. `swapcontext` would make a system call each
// time, to save a signal mask that no lane changes.

#include <pthread.h>
#include <sys/mman.h>

// Pushes the registers that a call must preserve, stores the stack pointer in `*from`, and resumes the
// fibre whose stack pointer is `to`.
extern "C" __attribute__((visibility("hidden"))) void shim_switch(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .p2align 4
shim_switch:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
// The last word stands for a return address, with which a function expects to start.
constexpr u32 SWITCH_WORDS = 8, SWITCH_RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .p2align 4
shim_switch:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]
  stp x21, x22, [sp, 32]
  stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]
  stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]
  stp d10, d11, [sp, 112]
  stp d12, d13, [sp, 128]
  stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 16]
  ldp x21, x22, [sp, 32]
  ldp x23, x24, [sp, 48]
  ldp x25, x26, [sp, 64]
  ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]
  ldp d10, d11, [sp, 112]
  ldp d12, d13, [sp, 128]
  ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret
  .popsection
)");
constexpr u32 SWITCH_WORDS = 20, SWITCH_RETURN_WORD = 1;
#else
#error "the shim can switch fibres on x86-64 and aarch64 only"
#endif

namespace shim {

// The stacks of one launch. They are kept for later launches, which spares a page fault for each lane.
class Stacks {
  // With a power of two, the tops of all stacks would compete for the same few sets of the cache.
  static constexpr u64 STACK_BYTES = (64 << 10) + 320;
  static constexpr u32 SLAB_STACKS = 64;

  struct Slab {
    Slab* next;
    alignas(16) char stacks[SLAB_STACKS][STACK_BYTES];
  };
  static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static inline Slab* spare;

  Slab* slabs = nullptr;
  u32 unused = 0;

  static void move_first(Slab*& from, Slab*& to) {
    Slab* const slab = from;
    from = slab->next;
    slab->next = to;
    to = slab;
  }

  static Slab* map_slab() {
    void* const memory =
        mmap(nullptr, sizeof(Slab), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) __builtin_trap();
    // A stack uses a page or two, so a huge page would be mostly waste.
    madvise(memory, sizeof(Slab), MADV_NOHUGEPAGE);
    return (Slab*)memory;
  }

  void add_slab() {
    pthread_mutex_lock(&mutex);
    if (!spare) spare = map_slab();
    move_first(spare, slabs);
    pthread_mutex_unlock(&mutex);
    unused = SLAB_STACKS;
  }

 public:
  // Gives the stack pointer of a new fibre, which calls `entry` when it is resumed. That must not return.
  void* start(void (*entry)()) {
    if (unused == 0) add_slab();
    void** const frame = (void**)(slabs->stacks[--unused] + STACK_BYTES) - SWITCH_WORDS;
    for (u32 word = 0; word < SWITCH_WORDS; word++) frame[word] = word == SWITCH_RETURN_WORD ? (void*)entry : nullptr;
    return frame;
  }

  ~Stacks() {
    pthread_mutex_lock(&mutex);
    while (slabs) move_first(slabs, spare);
    pthread_mutex_unlock(&mutex);
  }
};

}  // namespace shim
