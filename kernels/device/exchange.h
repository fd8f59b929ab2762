// Sends and receives, whose pattern no plan knows in advance.
//
// Each ordered pair of ranks has a few FIFOs. A message is cut into pieces, which are dealt to the
// FIFOs; one block drives one FIFO of one queue, so all queues of a group make progress together.

struct ExchangeArguments {
  Exchange exchange;
  Message messages[MAX_MESSAGES];
};

DEVICE void copy_bytes(Line* operands, u64 from, u64 to, u32 bytes) {
  if (thread_index() == 0) {
    operands[0] = {from, 0};
    operands[1] = {to, 0};
  }
  barrier();
  move_plain({operands, 1, 1, bytes, 0, {}, cache_policy(false)}, {thread_index(), block_threads()}, (from | to) % sizeof(Line) == 0);
  barrier();
}

// Moves this FIFO's pieces of one message. False if it gave up.
DEVICE bool exchange_message(const Exchange& exchange, const Message& message, u32 fifo, Line* operands) {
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

  for (u64 at = u64(fifo) * piece_bytes; at < message.bytes; at += u64(exchange.fifos) * piece_bytes) {
    const u32 bytes = lesser<u64>(message.bytes - at, piece_bytes);
    if (message.kind == MESSAGE_COPY) {
      copy_bytes(operands, message.buffer + at, message.remote + at, bytes);
      continue;
    }
    const u64 piece = load_relaxed(counter);
    const u64 slot = slots + piece % 2 * exchange.slot_bytes, flag = (piece + 1) << MESSAGE_SIZE_BITS | message.bytes;
    bool failed = false;
    if (thread_index() == 0 && sends && piece >= 2) {
      failed = !await_progress(exchange.watch, u64(&ours->taken), piece - 1, CAUSE_SEND_STALLED, 0, message.peer);
    } else if (thread_index() == 0 && !sends) {
      u64 seen;
      Patience patience;
      while (!failed && ((seen = load_acquire(u64(&ours->even_flag + piece % 2))) ^ flag) >> MESSAGE_SIZE_BITS) {
        failed = patience.exhausted(exchange.watch, CAUSE_RECEIVE_STALLED, 0, message.peer);
      }
      if (!failed && seen != flag) {
        report(exchange.watch, CAUSE_MESSAGE_SIZE, 0, message.peer, seen & ((1ull << MESSAGE_SIZE_BITS) - 1), message.bytes);
        failed = true;
      }
    }
    if (barrier_any(failed)) return false;
    jitter();
    copy_bytes(operands, sends ? message.buffer + at : slot, sends ? slot : message.buffer + at, bytes);
    if (thread_index() == 0) {
      if (sends) store_release(u64(&theirs->even_flag + piece % 2), flag);
      else store_relaxed(u64(&theirs->taken), piece + 1);
      store_relaxed(counter, piece + 1);
    }
    barrier();
  }
  return true;
}

DEVICE void exchange_messages(const ExchangeArguments& arguments) {
  struct Operands { Line lines[2 + OVERREAD_ENTRIES]; };
  BLOCK_SHARED(Operands, operands);
  const Exchange& exchange = arguments.exchange;
  if (barrier_any(load_relaxed(exchange.watch.tally))) return;
  const u32 queue = block_index() / exchange.fifos, fifo = block_index() % exchange.fifos;
#pragma unroll 1
  for (u32 k = 0; k < exchange.messages; k++) {
    const Message& message = arguments.messages[k];
    if (message.queue == queue && !exchange_message(exchange, message, fifo, operands.lines)) return;
  }
}
