// Sends and receives, whose pattern no plan knows in advance. Each queue of a group has blocks of its
// own, so all make progress together. The shares of an all-to-all with counts on the host travel in the same
// way, behind a greeting, and through FIFOs and endpoints that no send or receive uses.
//
// To a peer whose arena is in reach, a message starts with an envelope, which has its label. A short one follows
// eagerly. For a long one the envelope offers the buffer, and the receiver reads that. Without an
// offer, and to other peers, the message is cut into pieces, which are dealt to the pair's FIFOs.

struct ExchangeArguments {
  Exchange exchange;
  // In the order of their queues.
  Message messages[MAX_MESSAGES];
};
static_assert(sizeof(ExchangeArguments) <= 4096, "no driver takes more");

// An envelope's room is wiped this often, long before its 31-bit flags repeat.
constexpr u32 WIPE_MESSAGES = 1 << 24;

DEVICE u64 label_of(const Message& message, u16 refusals) { return u64(refusals) << MESSAGE_SIZE_BITS | message.bytes; }
static_assert(MESSAGE_SIZE_BITS + 16 == LABEL_BITS);

// Moves this FIFO's pieces of one message. An empty one has a piece too, for its label. False if it gave up.
DEVICE bool stage_message(const Exchange& exchange, const Message& message, u16 refusals, u32 fifo) {
  if (fifo >= exchange.fifos) return true;
  const u64 share = (message.bytes / exchange.fifos + LEAST_PIECE_BYTES) & -u64(LEAST_PIECE_BYTES);
  const u32 piece_bytes = lesser<u64>(share, exchange.slot_bytes);
  const bool sends = message.kind == MESSAGE_SEND;
  const u64 memory = message.far ? exchange.inbox : exchange.memory;
  const u32 here = message.peer * exchange.fifos + fifo, there = message.far == FAR_BY_NETWORK ? here : exchange.rank * exchange.fifos + fifo;
  const Fifo* ours = (const Fifo*)(memory + here * FIFO_HEAD_BYTES);
  const Fifo* theirs = (const Fifo*)(message.remote + there * FIFO_HEAD_BYTES);
  const u64 counter = u64(sends ? &ours->sent : &ours->received);
  const u64 slots = (sends ? message.remote : memory) + exchange.slots_offset +
                    u64(sends ? there : here) * 2 * exchange.slot_bytes;

  for (u64 at = u64(fifo) * piece_bytes; at == 0 || at < message.bytes; at += u64(exchange.fifos) * piece_bytes) {
    const u32 bytes = lesser<u64>(message.bytes - at, piece_bytes);
    const u64 piece = load_relaxed(counter);
    const u64 slot = slots + piece % 2 * exchange.slot_bytes, flag = (piece + 1) << LABEL_BITS | label_of(message, refusals);
    bool failed = false;
    if (thread_index() == 0 && sends && piece >= 2) {
      failed = !await_progress(exchange.watch, u64(&ours->taken), piece - 1, CAUSE_SEND_STALLED, 0, message.peer);
    } else if (thread_index() == 0 && !sends) {
      u64 seen;
      Timeout timeout;
      while (!failed && ((seen = load_acquire(u64(&ours->even_flag + piece % 2))) ^ flag) >> LABEL_BITS) {
        failed = timeout.exhausted(exchange.watch, CAUSE_RECEIVE_STALLED, 0, message.peer);
      }
      if (!failed && seen != flag) {
        report(exchange.watch, CAUSE_MESSAGE_SIZE, 0, message.peer, seen & ((1ull << LABEL_BITS) - 1), label_of(message, refusals));
        failed = true;
      }
    }
    if (barrier_any(failed)) return false;
    jitter();
    copy_bytes(sends ? message.buffer + at : slot, sends ? slot : message.buffer + at, bytes, whole_block(), cache_policy(false));
    barrier();
    if (thread_index() == 0) {
      if (sends) store_release(u64(&theirs->even_flag + piece % 2), flag);
      else store_relaxed(u64(&theirs->taken), piece + 1);
      store_relaxed(counter, piece + 1);
    }
    barrier();
  }
  return true;
}

// The endpoint for `peer` in some rank's exchange memory.
DEVICE const Endpoint* endpoint(const Exchange& exchange, u64 memory, u32 peer) {
  return (const Endpoint*)(memory + exchange.endpoints_offset + u64(peer) * (ENDPOINT_HEAD_BYTES + 2 * exchange.envelope_bytes));
}

DEVICE u64 envelope_of(const Exchange& exchange, const Endpoint* endpoint, u64 number) {
  return u64(endpoint) + ENDPOINT_HEAD_BYTES + number % 2 * exchange.envelope_bytes;
}

// For a queue's first block. `number` counts the pair's messages. False if it gave up.
DEVICE bool post_message(const Exchange& exchange, const Message& message, u16 refusals, u64 number, bool has_failed) {
  const Endpoint* ours = endpoint(exchange, exchange.memory, message.peer);
  const u64 envelope = envelope_of(exchange, endpoint(exchange, message.remote, exchange.rank), number);
  const auto await_taken = [&](u64 count) { return await_progress(exchange.watch, u64(&ours->taken), count, CAUSE_SEND_STALLED, 0, message.peer); };
  const u64 taken = load_relaxed(u64(&ours->taken));
  const auto has_room = [&] { return !has_failed && (taken + 2 > number || await_taken(number - 1)); };
  const u32 from_last = block_threads() - 1 - thread_index();
  bool sent = true;
  jitter();
  if (message.bytes <= exchange.eager_bytes) {
    sent = send_eagerly(message.buffer, message.bytes, envelope + ENVELOPE_BYTES, number, whole_block(), has_room);
  }
  if (from_last < 2 && (sent = sent && has_room())) {
    if (message.offer) release_earlier_launches();
    post_word(envelope + from_last * sizeof(Line), from_last ? message.offer : label_of(message, refusals), number);
  }
  if (barrier_any(!sent)) return false;
  if (thread_index() == 0) store_relaxed(u64(&ours->sent), number + 1);
  if (!message.offer) return true;
  const bool gave_up = thread_index() == 0 && !await_taken(number + 1);
  // The buffer goes back to the program, so a receiver that comes late must not find it on offer.
  if (gave_up) store_line(envelope, {0, 0});
  return !barrier_any(gave_up);
}

// Gives the sender's offer, or receives the data if that is eager. False if it gave up.
DEVICE bool open_envelope(const Exchange& exchange, const Message& message, u64 label, u32 block, u64 number, u64& offer) {
  const u64 envelope = envelope_of(exchange, endpoint(exchange, exchange.memory, message.peer), number);
  bool opened = true;
  if (message.bytes != 0 && message.bytes <= exchange.eager_bytes) {
    opened = block != 0 || receive_eagerly<true>(exchange.watch, message.peer, envelope + ENVELOPE_BYTES, number, message.buffer, label, whole_block());
  } else if (thread_index() < 2) {
    u64 word;
    opened = await_word(exchange.watch, envelope + thread_index() * sizeof(Line), number, CAUSE_RECEIVE_STALLED, message.peer, word);
    if (thread_index() == 1) offer = word;
    if (opened && thread_index() == 0 && word != label) {
      report(exchange.watch, CAUSE_MESSAGE_SIZE, 0, message.peer, word, label);
      opened = false;
    }
  }
  return !barrier_any(!opened);
}

// Once all of the queue's blocks have their parts, the first tells the sender. False if it gave up.
DEVICE bool acknowledge(const Exchange& exchange, const Message& message, u32 block, u64 number) {
  const Endpoint* ours = endpoint(exchange, exchange.memory, message.peer);
  const u64 ended = u64(ours) + ENDPOINT_HEAD_BYTES - 8 * MAX_QUEUE_BLOCKS;
  barrier();
  jitter();
  if (block != 0) {
    if (thread_index() == 0) store_relaxed(ended + 8 * block, number + 1);
    return true;
  }
  const bool awaits = thread_index() != 0 && thread_index() < message.blocks;
  if (message.blocks > 1 && barrier_any(awaits && !await_progress(exchange.watch, ended + 8 * thread_index(), number + 1, CAUSE_RECEIVE_STALLED, 0, message.peer))) return false;
  if (number % WIPE_MESSAGES < 2) {
#pragma unroll 1
    for (u32 at = thread_index() * sizeof(Line); at < exchange.envelope_bytes; at += block_threads() * sizeof(Line)) {
      store_line(envelope_of(exchange, ours, number) + at, {0, 0});
    }
    barrier();
    fence_system();
  }
  if (thread_index() == 0) {
    store_relaxed(u64(&endpoint(exchange, message.remote, exchange.rank)->taken), number + 1);
    store_relaxed(u64(&ours->received), number + 1);
  }
  return true;
}

DEVICE u32 first_of_own_queue(const ExchangeArguments& arguments) {
  u32 low = 0, high = arguments.exchange.messages - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (arguments.messages[middle].queue + arguments.messages[middle].blocks <= block_index()) low = middle + 1;
    else high = middle;
  }
  return low;
}

DEVICE void exchange_messages(const ExchangeArguments& arguments) {
  BLOCK_SHARED(u64, offer);
  const Exchange& exchange = arguments.exchange;
  if (exchange.flags & LAUNCH_GREETS && block_index() == 0) return greet<true>(exchange.greeting, 1);
  const u32 first = first_of_own_queue(arguments);
  const Message& head = arguments.messages[first];
  const u32 block = block_index() - head.queue;
  const Endpoint* ours = endpoint(exchange, exchange.memory, head.peer);
  const u64 counter = pinned(u64(head.kind == MESSAGE_SEND ? &ours->sent : &ours->received));
  const CachePolicy policy = cache_policy(exchange.flags & LAUNCH_STREAMS);
  await_earlier_launches();
  u64 number = load_relaxed(counter);
  const u16 refusals = exchange.refusals ? load_plain<u16>(exchange.refusals + 16 * head.peer + 8 * (head.kind == MESSAGE_RECEIVE)) : 0;
  // A rank that has failed stays silent. A branch on that here would delay the first loads of data.
  const bool has_failed = load_relaxed(exchange.watch.counters);
  if (exchange.flags & LAUNCH_ADMITS_NEXT) admit_next_launch();
#pragma unroll 1
  for (u32 k = first; k < exchange.messages && arguments.messages[k].queue == head.queue; k++, number++) {
    const Message& message = arguments.messages[k];
    const bool is_long = message.bytes > exchange.eager_bytes, is_near = !message.far;
    u64 source = message.buffer, target = message.remote;
    bool is_staged = message.kind != MESSAGE_COPY;
    if (message.kind == MESSAGE_STORE) {
      if (thread_index() == 0) store_plain(message.buffer, Line{message.bytes, message.remote});
      continue;
    } else if (message.kind == MESSAGE_SEND && is_near) {
      if (block == 0 && !post_message(exchange, message, refusals, number, has_failed)) return;
      if (!is_long || message.offer) continue;
    }
    if (barrier_any(has_failed)) return;
    const bool has_envelope = message.kind == MESSAGE_RECEIVE && is_near;
    if (has_envelope) {
      if (!open_envelope(exchange, message, label_of(message, refusals), block, number, offer)) return;
      source = is_long ? offer : 0, target = message.buffer, is_staged = is_long && !source;
    }
    if (is_staged && !stage_message(exchange, message, refusals, block)) return;
    if (!is_staged && source) copy_stretch(source, target, message.bytes, block, message.blocks, policy);
    if (has_envelope && !acknowledge(exchange, message, block, number)) return;
  }
}
