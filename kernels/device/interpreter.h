// The interpreter, which runs any compiled schedule, as MSCCL's kernel does.
//
// A rank's program has several blocks, and each is a list of steps. A step waits for progress words, runs its moves,
// which copy or reduce one chunk each, and then signals progress words. Chunks are cut into *tiles* that fit the
// arena's slots, and a block runs its steps once for each tile. For more bandwidth the program is launched in several
// copies, the *slices*, which take the tiles in turn. So one GPU block runs one block of the program for one slice.
//
// The program is in global memory, in *pages* that fit shared memory (kernels/src/records.rs has the layout). It is the
// same for every call, so a page is first *linked*: all threads turn its entries into this tile's addresses. `Wire` is
// the protocol: `Simple`, `Ll` or `Ll128`.

struct Simple;

// Where a block is in its program and in the data.
struct Position {
  u32 slice, block, tile, page_start;
};

struct BlockMemory {
  Line page[PAGE_ENTRIES + OVERREAD_ENTRIES];
  // Each rank's input and output, in the direct form.
  Line buffers[MAX_DIRECT_RANKS];
  // The epoch is kept here because the loop over the steps has no register left for it.
  Epoch epoch;
  // Simple keeps its position here too. A spill to local memory would be worse: a long move evicts it from the cache,
  // and loading it back behind that move's traffic takes microseconds.
  alignas(16) Position position;
};

struct Tile {
  // Where it starts in every chunk.
  u64 column;
  u32 bytes;
  // What to add to the address of slot zero, and of a progress word.
  u64 slot_shift, progress_shift;
};

DEVICE Tile cut_tile(const Launch& launch, const Tiling& tiling, u32 slice, u32 index) {
  Tile tile;
  tile.column = (u64(index) * tiling.slices + slice) * tiling.tile_bytes;
  tile.bytes = tile.column < launch.chunk_bytes ? lesser<u64>(launch.chunk_bytes - tile.column, tiling.tile_bytes) : 0;
  tile.slot_shift = u64(((index & (tiling.in_flight - 1)) * tiling.slices + slice) * tiling.slots) * tiling.slot_bytes;
  tile.progress_shift = slice * tiling.progress_words * 8;
  return tile;
}

// Turns an entry of the program into what it means for this call and tile, as far as the arguments
// tell. All threads link at once, which keeps address arithmetic out of the chain of dependent steps.
DEVICE Entry link(Line raw, const Launch& launch, const Tiling& tiling, const Tile& tile) {
  Entry entry = bit_cast<Entry>(raw);
  const u64 in_segment = entry.index * launch.chunk_bytes + tile.column;
  if (entry.kind == KIND_MOVE) {
    entry.index = in_segment < launch.segment_bytes ? lesser<u64>(launch.segment_bytes - in_segment, tile.bytes) : 0;
  } else if (entry.kind == KIND_INPUT || entry.kind == KIND_OUTPUT) {
    const u64 buffer = entry.flags & OPERAND_ON_PEER ? 0 : entry.kind == KIND_INPUT ? launch.input : launch.output;
    entry.address = buffer + u32(entry.address) * launch.segment_bytes + in_segment;
  } else if (entry.kind == KIND_PROGRESS) {
    entry.address += tile.progress_shift;
  } else if (entry.kind != KIND_STEP) {
    entry.address += tile.slot_shift + u64(entry.index) * tiling.slot_bytes;
  }
  return entry;
}

// Adds what is known only once the earlier launches have ended: the arena's half, or a peer's buffer.
template <class Wire> DEVICE Line locate(Entry entry, u64 half, const BlockMemory& memory) {
  if (entry.kind >= KIND_STAGING) {
    entry.address += half;
  } else if (SAME<Wire, Simple> && entry.kind >= KIND_INPUT && entry.flags & OPERAND_ON_PEER) {
    entry.address += entry.kind == KIND_INPUT ? memory.buffers[entry.peer].low : memory.buffers[entry.peer].high;
  }
  return bit_cast<Line>(entry);
}

DEVICE bool is_misaligned(Line located) {
  const Entry entry = bit_cast<Entry>(located);
  return entry.kind >= KIND_INPUT && entry.kind <= KIND_STAGING && entry.address % sizeof(Line) != 0;
}

DEVICE u64 progress(u64 round, u32 step) { return (round << STEP_BITS) + step + 1; }

// Waits for a step's progress words. Those from `first_credit` on are credits, which say that the receiver is done with
// the tile `in_flight` before this one, whose slots this tile uses again. False if it gave up.
DEVICE bool await_step(const Line* waits, u32 count, u32 first_credit, u32 in_flight, const Pass& pass) {
  bool failed = false;
  for (u32 k = thread_index(); k < count && !failed; k += block_threads()) {
    const Entry wait = bit_cast<Entry>(waits[k]);
    const u64 target = progress(pass.round - (k < first_credit ? 0 : in_flight), wait.index);
    failed = !await_progress(pass.watch, wait.address, target, CAUSE_STALLED, pass.place, wait.peer);
  }
  return !barrier_any(failed);
}

DEVICE void store_signal(u64 word, u64 value, u8 step_flags) {
  if (step_flags & STEP_RELEASES_SYSTEM) store_release(word, value);
  else if (step_flags & STEP_RELEASES_DEVICE) store_release_device(word, value);
  else store_relaxed(word, value);
}

DEVICE void signal_step(const Line* signals, u32 count, u8 step_flags, u64 round) {
  for (u32 k = thread_index(); k < count; k += block_threads()) {
    const Entry signal = bit_cast<Entry>(signals[k]);
    store_signal(signal.address, progress(round, signal.index), step_flags);
  }
}

// Deals the moves of a step to teams, so that small ones run side by side. False if a wait gave up.
template <class Wire>
DEVICE bool run_moves(const Line* page, u32 first, StepEntry step, const Launch& launch, const Tiling& tiling,
                      const Pass& pass, Arithmetic arithmetic, bool aligned) {
  const CachePolicy policy = cache_policy(launch.flags & LAUNCH_STREAMS);
  const i32 threads_log2 = floor_log2(block_threads());
  const u32 team_log2 = greater<i32>(threads_log2 - step.moves_log2, tiling.team_log2);
#pragma unroll 1
  for (u32 k = thread_index() >> team_log2; k < step.moves; k += block_threads() >> team_log2) {
    // Without `pinned`, the compiler hoists what each kind of move derives from its team, and runs out of registers.
    const u32 lanes = 1u << pinned(team_log2);
    const Team team = {thread_index() & (lanes - 1), lanes};
    const MoveEntry entry = bit_cast<MoveEntry>(page[first + k]);
    const Move move = {page + entry.first, entry.sources, entry.destinations, entry.extent, entry.flags,
                       arithmetic,         policy};
    if constexpr (SAME<Wire, Simple>) {
      const bool in_place = move.sources + move.destinations == 2 && move.address(0) == move.address(1);
      if (arithmetic.scales() || !in_place) move_plain(move, team, aligned);
    } else {
      if (!move_flagged<Wire>(move, entry, team, pass)) return false;
    }
  }
  return true;
}

// Learns where the peers' buffers are. The call runs in the `direct` form only if all ranks offer theirs, and otherwise
// in its staged fallback, so all ranks must decide alike. On one host every rank sees all offers in the headers. Across
// hosts the proxies take a vote. False if a wait gave up.
DEVICE bool agree_on_path(const Launch& launch, Epoch epoch, BlockMemory& memory, bool& direct) {
  bool failed = false, withheld = false;
  for (u32 index = thread_index(); index < launch.peer_count && !failed; index += block_threads()) {
    CallHeader heard = {};
    u32 rank = 0;
    failed = !hear(launch, epoch, index, heard, rank);
    withheld |= !(heard.program & LAUNCH_OFFERS_BUFFERS);
    memory.buffers[rank] = {heard.input, heard.output};
  }
  if (launch.notices && launch.second.pages && thread_index() == 0 && !failed) {
    // The proxy's word is in host memory, so the first worker copies it for the others.
    const bool copies = Workers::of(launch).index == 0;
    const u64 copy = u64(&counters_of(launch)->outcome),
              word = copies ? u64(&((const Notice*)launch.notices)[epoch.parity()].outcome) : copy;
    failed = !await_progress(launch.watch, word, epoch.word << 1, CAUSE_STALLED, 0, launch.rank);
    const u64 outcome = load_relaxed(word);
    if (copies) store_relaxed(copy, outcome);
    withheld |= !(outcome & 1);
  }
  direct = !barrier_any(failed || withheld);
  return direct || !barrier_any(failed);
}

DEVICE Arithmetic load_arithmetic(const Launch& launch) {
  Arithmetic it = {launch.scalar, launch.element, launch.reduction};
  if (it.is(ScaledSum) && launch.scalar_address) {
    it.scalar = it.with_bits([&](auto bits) -> u64 { return load_plain<decltype(bits)>(launch.scalar_address); });
  }
  return it;
}

template <class Wire> DEVICE void run_block(const Launch& launch, BlockMemory& memory) {
  const u32 worker = Workers::of(launch).index;
  Position now = {};
  const auto take_part_in = [&](const Tiling& tiling) {
    now.slice = tiling.blocks == 1 ? worker : worker / tiling.blocks;
    now.block = worker - now.slice * tiling.blocks;
  };
  take_part_in(launch.first);
  const auto linked = [&](const Tiling& tiling, u32 entry) {
    const Line raw = load_plain<Line>(tiling.pages +
                                      (u64(now.block) * tiling.block_entries + now.page_start + entry) * sizeof(Line));
    return link(raw, launch, tiling, cut_tile(launch, tiling, now.slice, now.tile));
  };
  // The pages never change, so their first entries are linked while the previous launch ends.
  Entry early = thread_index() < launch.first.page_entries ? linked(launch.first, thread_index()) : Entry{};
  await_earlier_launches();
  const Epoch epoch = Epoch::load(launch);
  const Credits credits = Credits::load(launch);
  const auto tallied = TalliedCall::of_worker(launch);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
  const Arithmetic arithmetic = load_arithmetic(launch);

  bool is_first = true;
  if (SAME<Wire, Simple> && launch.flags & LAUNCH_DIRECT) {
    // A rank that withholds its own buffers knows the outcome.
    is_first = launch.flags & LAUNCH_OFFERS_BUFFERS;
    if (is_first && !agree_on_path(launch, epoch, memory, is_first)) return;
    if (worker == 0 && thread_index() == 0) tell_mechanism(launch, is_first ? RAN_DIRECT : RAN_FALLBACK);
    if (!is_first) {
      // The fallback has its own number of blocks.
      take_part_in(launch.second);
      if (thread_index() < launch.second.page_entries) early = linked(launch.second, thread_index());
    }
  }
  const Tiling& tiling = is_first ? launch.first : launch.second;

  // Links a page from entry `first` on, and must be followed by a barrier. True if this thread has found
  // an operand that does not start on a line; only Simple asks.
  const auto link_page = [&](u32 first, Epoch epoch) {
    bool misaligned = false;
#pragma unroll 1
    for (u32 k = first + thread_index(); k < tiling.page_entries; k += block_threads()) {
      const Line located = locate<Wire>(linked(tiling, k), epoch.half(launch), memory);
      memory.page[k] = located;
      misaligned |= is_misaligned(located);
    }
    return SAME<Wire, Simple> && misaligned;
  };

  const Line located = locate<Wire>(early, epoch.half(launch), memory);
  if (thread_index() < PAGE_ENTRIES) memory.page[thread_index()] = located;
  memory.epoch = epoch;
  if (SAME<Wire, Simple>) memory.position = now;
  const bool misaligned = link_page(block_threads(), epoch) |
                          (SAME<Wire, Simple> && thread_index() < tiling.page_entries && is_misaligned(located));
  const bool lacks_credits = !credits.await(launch);
  bool aligned = !barrier_any(misaligned | lacks_credits);
  if (!aligned && (!SAME<Wire, Simple> || barrier_any(lacks_credits))) return;
  const u32 address_bits = launch.input | launch.output | launch.segment_bytes | launch.chunk_bytes;
  Pass pass = {launch.watch, epoch.round(), cut_tile(launch, tiling, now.slice, 0).bytes, now.block << STEP_BITS,
               address_bits};
  epoch.advance(launch);
  tallied.count();
  // The grid is that of the larger of the two programs, so the other leaves some blocks idle.
  if (SAME<Wire, Simple> && now.slice >= tiling.slices) return;
  // Reloads the position from shared memory after the moves, so that it needs no registers during them.
  const auto recall = [&] {
    if (SAME<Wire, Simple>) now = memory.position, pass.round = memory.epoch.round() + now.tile;
  };
  u32 at = 0, traced = 0;
  while (pass.tile_bytes != 0) {
    const StepEntry step = bit_cast<StepEntry>(memory.page[at]);
    const u64 began = TRACE ? clock_ns() : 0;
    // Before the block passes on data or trusts a credit, it checks that all peers are in this call. A peer in a
    // different call could have written either.
    const bool awaits_headers =
        now.tile == 0 ? step.flags & STEP_AWAITS_HEADERS : now.tile == tiling.in_flight && step.credit_waits != 0;
    const bool only_arena_peers = now.tile == 0 && step.flags & STEP_ONLY_ARENA_PEERS;
    if (awaits_headers && barrier_any(!hear_all(launch, memory.epoch, whole_block(), only_arena_peers))) return;
    const u32 waits = step.waits + (now.tile >= tiling.in_flight ? step.credit_waits : 0);
    if (waits != 0 && !await_step(memory.page + at + 1, waits, step.waits, tiling.in_flight, pass)) return;
    const u64 started = TRACE ? clock_ns() : 0;

    jitter();
    const u32 first_move = at + 1 + step.waits + step.credit_waits;
    const bool moved = run_moves<Wire>(memory.page, first_move, step, launch, tiling, pass, arithmetic, aligned);
    if (SAME<Wire, Simple>) barrier();
    recall();
    const u32 signals = step.signals + (now.tile + tiling.in_flight < tiling.tiles ? step.credit_signals : 0);
    const bool last = step.flags & STEP_ENDS_BLOCK && now.tile + 1 == tiling.tiles;
    if (!TRACE && last && signals == 0) return tallied.end();
    if (!SAME<Wire, Simple> && barrier_any(!moved)) return;
    jitter();
    if (signals != 0) signal_step(memory.page + step.first_signal, signals, step.flags, pass.round);

    if (TRACE && thread_index() == 0 && traced < launch.trace_records) {
      ((TraceRecord*)launch.trace)[u64(worker) * launch.trace_records + traced++] = {
          began, started, clock_ns(), pass.place - (now.block << STEP_BITS), now.tile};
    }
    if (last) return tallied.end();
    if (!(step.flags & STEP_GOES_ON)) pass.place++;
    at = step.first_signal + step.signals + step.credit_signals;
    if (step.flags & STEP_ENDS_PAGE) {
      at = 0;
      now.page_start += tiling.page_entries;
      if (step.flags & STEP_ENDS_BLOCK) {
        now.page_start = 0;
        pass.place = now.block << STEP_BITS;
        pass.round++;
        now.tile++;
      }
      barrier();
      if (SAME<Wire, Simple>) memory.position = now;
      aligned = !barrier_any(link_page(0, SAME<Wire, Simple> ? memory.epoch : epoch));
      pass.tile_bytes = cut_tile(launch, tiling, now.slice, now.tile).bytes;
    }
  }
  tallied.end();
}

template <class Wire> DEVICE void interpret(const Launch& launch) {
  BLOCK_SHARED(BlockMemory, memory);
  if (shakes_hands(launch)) shake_hands(launch);
  else run_block<Wire>(launch, memory);
}
