// The fast path for small calls in the direct form, in which ranks read and write each other's buffers without staging.
// Like short.h, it skips the interpreter by taking the whole program from the kernel's arguments.
//
// It serves programs of one step, followed by a wait until the peers are done with this rank's buffers. They run on one
// host, where all ranks are peers. The host has resolved every operand, or *visit*, but for the address of the peer's
// buffer, which comes in the handshake. A peer may run the same call in the interpreter.

DEVICE void move_direct(const DirectPlan& plan, const Line* addresses, u32 begin, u32 end, Arithmetic arithmetic) {
#pragma unroll 1
  for (u32 at = begin + thread_index() * sizeof(Line); at < end; at += block_threads() * sizeof(Line)) {
    Line lines[BATCH_SOURCES] = {};
#pragma unroll
    for (u32 k = 0; k < BATCH_SOURCES; k++) {
      const u64 source = pinned(addresses[k].low + at);
      if (k < plan.sources) lines[k] = load_plain<Line>(source);
    }
    issue_loads();
    const auto store = [&](auto result) {
#pragma unroll
      for (u32 k = 0; k < BATCH_SOURCES; k++) {
        const u64 destination = pinned(addresses[BATCH_SOURCES + k].low + at);
        if (k < plan.destinations) store_plain(destination, result(k));
      }
    };
    if (plan.copies) {
      store([&](u32 k) { return arithmetic.contribution(lines[k], plan.visits[k].flags); });
    } else {
      const Line result =
          arithmetic.combined(lines, plan.sources, [&](u32 k) { return plan.visits[k].flags; }, plan.move_flags);
      store([&](u32) { return result; });
    }
  }
}

// False if the interpreter has to run the call, because some rank does not offer its buffers or has one that is not
// aligned to 16 bytes.
DEVICE bool run_direct(const Launch& launch, const DirectPlan& plan, BlockMemory& memory) {
  await_earlier_launches();
  const Epoch epoch = Epoch::load(launch);
  const auto tallied = TalliedCall::of_worker(launch);
  if (launch.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();

  // Each of the first VISITS threads resolves one operand. The threads after them each read one peer's header, even if
  // no operand is on that peer, because all ranks must decide alike whether to fall back.
  const Visit visit = plan.visits[thread_index() % VISITS];
  const u32 peer = thread_index() < VISITS ? visit.peer : thread_index() - VISITS;
  const u32 slice = Workers::of(launch).index, column = slice * plan.tile_bytes, word_shift = slice * plan.word_bytes;
  const Entry signal = plan.signals[thread_index() % BATCH_SOURCES], wait = plan.waits[thread_index() % BATCH_SOURCES];
  const Arithmetic arithmetic = load_arithmetic(launch);
  // If the gate has timed out, the call has failed, even though the late peer's header may have arrived since.
  bool failed = launch.flags & LAUNCH_WORKERS_ONLY && load_relaxed(launch.watch.counters), declines = false;
  if (peer < launch.peer_count) {
    CallHeader heard = {};
    failed |= !hear(launch, epoch, peer, heard);
    const Line buffers = choose(peer == launch.rank, {launch.input, launch.output}, {heard.input, heard.output});
    memory.page[thread_index()].low = (visit.is_output ? buffers.high : buffers.low) + visit.offset;
    declines = !(heard.program & LAUNCH_OFFERS_BUFFERS) | ((buffers.low | buffers.high) % sizeof(Line) != 0);
  }
  if (barrier_any(failed | declines)) return barrier_any(failed);
  epoch.advance(launch);
  tallied.count();
  if (slice == 0 && thread_index() == 0) tell_mechanism(launch, RAN_SHORT_DIRECT);
  // Blocks that only the fallback needs start past the chunk's end, perhaps by more than 32 bits hold.
  if (u64(slice) * plan.tile_bytes >= launch.chunk_bytes) return true;

  jitter();
  move_direct(plan, memory.page, column, lesser(column + plan.tile_bytes, plan.bytes), arithmetic);
  barrier();
  jitter();
  const u64 shift = epoch.half(launch) + word_shift;
  if (thread_index() < plan.signal_count)
    store_signal(signal.address + shift, progress(epoch.round(), signal.index), plan.step_flags);
  if (thread_index() < plan.wait_count) {
    await_progress(launch.watch, wait.address + shift, progress(epoch.round(), wait.index), CAUSE_STALLED,
                   plan.wait_step, wait.peer);
  }
  tallied.end();
  return true;
}

DEVICE void run_short_direct(const DirectLaunch& arguments) {
  BLOCK_SHARED(BlockMemory, memory);
  if (shakes_hands(arguments.launch)) shake_hands(arguments.launch);
  else if (__builtin_expect(!run_direct(arguments.launch, arguments.plan, memory), 0))
    run_block<Simple>(arguments.launch, memory);
}
