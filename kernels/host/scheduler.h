// Runs a launch on the calling thread, with one fibre for each lane.
//
// A lane runs until a GPU thread would wait: at a barrier, at a vote, or after a fruitless poll. The launch
// goes in *rounds*. Each wakes the lanes that have polled in vain, and lasts until no lane can go on.
// A random delay holds a warp or a block back for some rounds, in which other launches run too.
// A warp that keeps polling the same values is *parked*: it sits out the rounds until one of them changes.
//
// Define SHIM_WARP_LANES and SHIM_LINE_LANES to pose as one GPU or another.

#include <sched.h>
#include <time.h>

constexpr unsigned WARP_LANES = SHIM_WARP_LANES, LINE_LANES = SHIM_LINE_LANES;

namespace shim {
// A process loads several modules, whose functions must not stand in for each other.
namespace {

// The order in which lanes go on after a meeting.
enum Order { LOWEST_FIRST, HIGHEST_FIRST };

struct Lane;

// A barrier that sums a value from each lane. Lanes that have returned no longer count, as on a GPU.
struct Meeting {
  Lane* lanes;
  u32 size, members, arrived;
  u32 sum;
  Order order;
  Operation operation;
  // Only a warp's is used: the first round in which its lanes may run again.
  u64 held_until;
};

// What a warp has polled since it was last woken. Resuming its lanes costs far more than looking at that.
class Polls {
  static constexpr u32 ROOM = 16 * WARP_LANES;
  u32 count = 0;
  // Digests of the words with their values, and of the places in the code at which lanes have polled in vain.
  u64 words = 0, places = 0;
  // Their sum in the round before.
  u64 earlier = 0;
  u64 addresses[ROOM];

  static u64 digest_of(u64 address, u64 value) {
    const u64 mixed = (address * 0x9e3779b97f4a7c15ull ^ value) * 0xbf58476d1ce4e5b9ull;
    return mixed ^ mixed >> 32;
  }

  bool words_are_unchanged() const {
    u64 now = 0;
    for (u32 k = 0; k < count; k++)
      now += digest_of(addresses[k], __atomic_load_n((u64*)addresses[k], __ATOMIC_RELAXED));
    return now == words;
  }

 public:
  // Whether some lane waits for the next round, and whether any has done more than poll.
  bool has_waiters = false, has_acted = false;
  // A stale warp will find what it found before.
  bool is_stale = false, is_parked = false;

  void note_word(u64 address, u64 value) {
    if (count < ROOM) addresses[count] = address;
    count++;
    words += digest_of(address, value);
  }
  void note_place(const void* code) { places += digest_of(u64(code), 0); }

  bool has_repeated() const { return !has_acted && words + places == earlier; }

  // Comes before a round, and gives whether the warp has lanes to run in it.
  bool wake(bool may_park) {
    is_stale = has_waiters && !has_acted && count <= ROOM && words_are_unchanged();
    is_parked = is_stale && may_park;
    if (is_parked) return false;
    const bool runs = has_waiters;
    earlier = words + places;
    words = places = count = 0;
    has_waiters = has_acted = false;
    return runs;
  }
};

// Lanes also poll shared memory, unseen. So warps are parked only while all of their block's repeat themselves.
bool wake_block(Polls* warps, u32 count, bool may_park) {
  for (u32 k = 0; k < count; k++) may_park &= warps[k].has_repeated();
  bool any_runs = false;
  for (u32 k = 0; k < count; k++) any_runs |= warps[k].wake(may_park);
  return any_runs;
}

struct Block {
  alignas(16) char memory[16 << 10];
  u32 index;
  Meeting all, warps[1024 / WARP_LANES];
};

struct Lane {
  void* stack_pointer;
  // The lane behind it in a queue.
  Lane* next;
  Block* block;
  Meeting* warp;
  Polls* polls;
  u32 index;
  bool has_returned;
  // The sum of its latest meeting.
  u32 outcome;
  // What it shows to its warp in even and odd shuffles. A lane may be one shuffle ahead of the others.
  u32 shown[2], shuffles;
};

struct Queue {
  Lane *first = nullptr, *last = nullptr;

  void push(Lane* lane) {
    lane->next = nullptr;
    (first ? last->next : first) = lane;
    last = lane;
  }
  Lane* pop() {
    Lane* const lane = first;
    if (lane) first = lane->next;
    return lane;
  }
};

struct Grid {
  void (*body)(const void*);
  const void* arguments;
  u32 blocks, threads;
  Conditions conditions;
  Lane* lanes;
  u64 round;
  // That of the calling thread, which is resumed between rounds.
  void* stack_pointer;
  Queue this_round, next_round;
  // Whether a lane has passed a block's barrier or returned in this round.
  bool has_progressed;
};

thread_local Grid* grid;
thread_local Lane* lane;

u64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void notify(const Grid& grid, const Lane* by, Event event) {
  if (!grid.conditions.observe) return;
  event.thread = by - grid.lanes;
  grid.conditions.observe(grid.conditions.context, &event);
}

// Steps a linear congruential generator, whose high bits are the good ones.
u32 draw(Grid& grid) {
  u64& state = grid.conditions.delay_seed;
  state = (state * 6364136223846793005ull + 1442695040888963407ull) | 1ull << 63;
  return state >> 31;
}

void hold_block(Grid& grid, Block& block) {
  const u64 until = grid.round + 1 + draw(grid) % 16;
  for (Meeting& warp : block.warps) warp.held_until = until;
}

// Whether the lane has to sit this round out. The rest of its warp then does too, and so keeps its order.
bool is_delayed(Grid& grid, Lane& lane) {
  if (grid.conditions.delay_seed == 0) return false;
  if (lane.warp->held_until > grid.round) return true;
  // A warp's lanes each draw, so one warp in eight is held, and one block in sixteen.
  const u32 chance = draw(grid);
  if (chance % (8 * WARP_LANES) == 0) lane.warp->held_until = grid.round + 1 + draw(grid) % 4;
  else if (chance % (16 * grid.threads) == 1) hold_block(grid, *lane.block);
  return lane.warp->held_until > grid.round;
}

void defer(Grid& grid, Lane& lane) {
  lane.polls->has_waiters = true;
  grid.next_round.push(&lane);
}

bool sits_out(Grid& grid, Lane& lane) {
  if (lane.polls->is_parked) return true;
  // To delay a poll that will fail changes nothing, but would keep the warp from being parked.
  if ((lane.polls->is_stale && !lane.polls->has_acted) || !is_delayed(grid, lane)) return false;
  return lane.polls->has_acted = true;
}

// Runs the round's next lane, or else ends the round.
void switch_from(void** stack_pointer) {
  Grid& launched = *grid;
  Lane* next;
  while ((next = launched.this_round.pop()) && sits_out(launched, *next)) defer(launched, *next);
  lane = next;
  void** const target = next ? &next->stack_pointer : &launched.stack_pointer;
  if (target != stack_pointer) shim_switch(stack_pointer, *target);
}

void wait_for_next_round() {
  defer(*grid, *lane);
  switch_from(&lane->stack_pointer);
}

void release_if_complete(Meeting& meeting) {
  if (meeting.arrived < meeting.members) return;
  notify(*grid, meeting.lanes, {meeting.operation});
  Queue& queue = grid->this_round;
  for (u32 k = 0; k < meeting.size; k++) {
    Lane& member = meeting.lanes[meeting.order == LOWEST_FIRST ? k : meeting.size - 1 - k];
    member.outcome = meeting.sum;
    if (!member.has_returned) queue.push(&member);
  }
  meeting.arrived = meeting.sum = 0;
}

u32 meet(Meeting& meeting, Operation operation, u32 value, Order order) {
  Lane* const self = lane;
  meeting.operation = operation;
  meeting.order = order;
  meeting.sum += value;
  meeting.arrived++;
  release_if_complete(meeting);
  switch_from(&self->stack_pointer);
  return self->outcome;
}

__attribute__((noinline)) u32 meet_block(u32 value) {
  grid->has_progressed = lane->polls->has_acted = true;
  return meet(lane->block->all, BARRIER, value, LOWEST_FIRST);
}

__attribute__((noinline)) u32 meet_warp(Operation operation, u32 value, Order order) {
  return meet(*lane->warp, operation, value, order);
}

// For the operations in which a GPU needs all lanes of the warp.
__attribute__((noinline)) u32 meet_whole_warp(u32 value) {
  if (lane->warp->members != WARP_LANES) __builtin_trap();
  return meet_warp(WARP_VOTE, value, LOWEST_FIRST);
}

// Gives the value of the warp's lane `source`.
__attribute__((noinline)) u32 shuffle(u32 value, u32 source) {
  if (source >= WARP_LANES) __builtin_trap();
  const u32 parity = lane->shuffles++ % 2;
  lane->shown[parity] = value;
  meet_whole_warp(0);
  return lane->warp->lanes[source].shown[parity];
}

void leave(Meeting& meeting) {
  meeting.members--;
  if (meeting.arrived != 0) release_if_complete(meeting);
}

void run_lane() {
  grid->body(grid->arguments);
  grid->has_progressed = lane->has_returned = lane->polls->has_acted = true;
  leave(lane->block->all);
  leave(*lane->warp);
  switch_from(&lane->stack_pointer);
}

// Leaves the core to other threads while a launch only polls, since it is they that it waits for.
class Backoff {
  static constexpr u32 YIELDS = 4;
  static constexpr u64 LEAST_AWAKE_NS = 20'000, LONGEST_SLEEP_NS = 1'000'000;
  static constexpr u64 SHORTEST_NAP_NS = 50'000, LONGEST_PARKING_NS = 250'000'000;
  u32 idle_rounds = 0;
  u64 awake_since = 0, idle_since = now_ns();

  static void sleep(u64 ns) {
    const timespec length = {0, long(ns < LONGEST_SLEEP_NS ? ns : LONGEST_SLEEP_NS)};
    nanosleep(&length, nullptr);
  }

 public:
  // A parked warp does not count its polls, and so would never come to its timeout or see an abort.
  bool allows_parking() const { return now_ns() - idle_since < LONGEST_PARKING_NS; }

  void while_all_are_parked() {
    sleep(SHORTEST_NAP_NS + (now_ns() - idle_since) / 8);
    awake_since = now_ns();
  }

  void after_round(bool has_progressed) {
    idle_rounds = has_progressed ? 0 : idle_rounds + 1;
    if (has_progressed) idle_since = now_ns();
    if (idle_rounds <= YIELDS) {
      sched_yield();
    } else {
      // Short rounds go on for a while, since the kernel looks at its timeout only every so many polls.
      const u64 awake = now_ns() - awake_since;
      if (awake < LEAST_AWAKE_NS) return;
      sleep(4 * awake);
    }
    awake_since = now_ns();
  }
};

void launch(void (*body)(const void*), const void* arguments, u32 blocks, u32 threads, Conditions conditions) {
  Stacks stacks;
  Block* const all_blocks = new Block[blocks]();
  Lane* const lanes = new Lane[blocks * threads];
  const u32 block_warps = (threads + WARP_LANES - 1) / WARP_LANES;
  Polls* const polls = new Polls[blocks * block_warps];
  const auto wake_warps = [&](bool may_park) {
    bool any_runs = false;
    for (u32 k = 0; k < blocks; k++) any_runs |= wake_block(polls + k * block_warps, block_warps, may_park);
    return any_runs;
  };
  Grid launched = {body, arguments, blocks, threads, conditions, lanes};
  grid = &launched;
  for (u32 k = 0; k < blocks * threads; k++) {
    const u32 index = k % threads;
    Block& block = all_blocks[k / threads];
    Meeting& warp = block.warps[index / WARP_LANES];
    if (index == 0) block.index = k / threads, block.all = {&lanes[k], threads, threads};
    if (index % WARP_LANES == 0) warp = {&lanes[k]};
    warp.members = ++warp.size;
    lanes[k] = {
        stacks.start(run_lane), nullptr, &block, &warp, &polls[k / threads * block_warps + index / WARP_LANES], index};
    launched.next_round.push(&lanes[k]);
  }
  // A GPU starts blocks in any order.
  for (u32 k = 0; k < blocks && conditions.delay_seed != 0; k++) {
    if (draw(launched) % 2) hold_block(launched, all_blocks[k]);
  }
  for (Backoff backoff;; launched.round++) {
    launched.this_round = launched.next_round;
    launched.next_round = {};
    launched.has_progressed = false;
    switch_from(&launched.stack_pointer);
    if (!launched.next_round.first) break;
    notify(launched, lanes, {PAUSE});
    backoff.after_round(launched.has_progressed);
    while (!wake_warps(backoff.allows_parking())) backoff.while_all_are_parked();
    notify(launched, lanes, {RESUME});
  }
  delete[] polls;
  delete[] lanes;
  delete[] all_blocks;
}

}  // namespace
}  // namespace shim
