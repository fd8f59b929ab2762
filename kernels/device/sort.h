// Rearranges rows within one rank, before or after a dispatch. executor/src/cpu/sort.rs does the same on the CPU.
//
// It is a stable counting sort, in which a row is copied once for each *key* that its expert ids name. With ranks as
// the keys, it packs tokens for an uneven all-to-all. With local experts as the keys, it groups the received rows for a
// grouped matrix product.
//
// A pack for a rank that can read this one's memory may hold *references* in place of the tokens and scales. That
// rank's last sort follows them, so the data is copied once, straight to its place.
//
// Each worker moves one stretch of the rows, but counts the keys of all rows for itself. The ids are a small part of
// the traffic, and that saves a barrier across the grid. Keys are handled SORT_KEYS at a time, so that the set of a
// row's keys fits one 64-bit word.

constexpr u32 SORT_KEYS = 64, SORT_BATCH = 512;

struct SortMemory {
  // For each row of a batch, a bit for each of its keys.
  u64 keys[SORT_BATCH];
  // For each 32 rows of the batch and each key: which of them have it, and the place of the first that does.
  u32 bits[SORT_BATCH / 32][SORT_KEYS], places[SORT_BATCH / 32][SORT_KEYS];
  // For each key: the place of its first row, all its rows, and those that come before the batch.
  u32 firsts[SORT_KEYS], totals[SORT_KEYS], before[SORT_KEYS];
  u32 rows;

  DEVICE u32 place(u32 row, u32 key) const {
    return places[row / 32][key] + count_ones(bits[row / 32][key] & ((1u << row % 32) - 1));
  }
};

template <class Each> DEVICE void each_key(u64 keys, Each each) {
#pragma unroll 1
  for (; keys != 0; keys &= keys - 1) {
    const u64 lower = ~keys & (keys - 1);
    each(count_ones(u32(lower)) + count_ones(u32(lower >> 32)));
  }
}

// The row of the source arrays that is at this position of the order.
DEVICE u64 source_row(const SortLaunch& call, u32 row) {
  return call.order ? load_plain<u32>(call.order + 4 * u64(row)) : row;
}
DEVICE u64 source_of(const SortLaunch& call, u32 field, u64 source) {
  return field_of(call.from, field) + source * field_of(call.from_strides, field);
}
// As `source_of`, but it follows the row's reference if that has one.
DEVICE u64 data_of(const SortLaunch& call, u32 field, u64 source) {
  const u64 reference = call.from_references && field <= SCALES
                            ? load_plain<u64>(call.from_references + source * call.from_strides.ids + 8 * field)
                            : 0;
  return reference ? reference : source_of(call, field, source);
}
DEVICE u64 target_of(const SortLaunch& call, u32 field, u32 place) {
  return field_of(call.to, field) + place * field_of(call.to_strides, field);
}

// A bit for each key from `first_key` on that the row has. `failed` is set if an id has no slot.
DEVICE u64 keys_of(const SortLaunch& call, u32 row, u32 first_key, bool& failed) {
  constexpr u32 DEPTH = 4;
  const u64 ids = source_of(call, IDS, source_row(call, row));
  u64 keys = 0;
#pragma unroll 1
  for (u32 first = 0; first < call.top_k; first += DEPTH) {
    i64 loaded[DEPTH];
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) loaded[d] = first + d < call.top_k ? load_id(call, ids, first + d) : -1;
#pragma unroll
    for (u32 d = 0; d < DEPTH; d++) {
      const u32 slot = slot_of(call.slots, loaded[d]), key = divide(slot, call.by_key_slots) - first_key;
      if (slot != NO_SLOT) keys |= key < SORT_KEYS ? 1ull << key : 0;
      else if (loaded[d] != -1) report_id(call.launch.watch, call.slots, row, loaded[d]), failed = true;
    }
  }
  return keys;
}

// Counts each key's rows, and those before `begin`. False if an id is bad.
DEVICE bool count_rows(const SortLaunch& call, SortMemory& memory, u32 first_key, u32 begin, u32 rows) {
  for (u32 key = thread_index(); key < SORT_KEYS; key += block_threads()) memory.totals[key] = memory.before[key] = 0;
  barrier();
  bool failed = false;
#pragma unroll 1
  for (u32 row = thread_index(); row < rows && !failed; row += block_threads()) {
    each_key(keys_of(call, row, first_key, failed), [&](u32 key) {
      add_shared(memory.totals[key], 1);
      if (row < begin) add_shared(memory.before[key], 1);
    });
  }
  return !barrier_any(failed);
}

// Works out where each key's rows start, from `end` on, and moves that past them. False if they do not fit.
DEVICE bool place_keys(const SortLaunch& call, SortMemory& memory, u32 first_key, u32 keys, u64& end) {
  const bool speaks = block_index() == 0;
#pragma unroll 1
  for (u32 key = 0; key < keys; key++) {
    if (key % block_threads() == thread_index()) {
      const u32 index = call.first_index + (first_key + key) * call.index_stride;
      memory.firsts[key] = end;
      if (speaks) store_plain(call.counts + 8 * u64(index), u64(memory.totals[key]));
      if (speaks && call.offsets) store_plain(call.offsets + 8 * u64(index), end);
    }
    end += call.mode == SORT_PACK ? call.rows : round_up(memory.totals[key], call.alignment);
  }
  const bool fits = call.mode == SORT_PACK || end <= call.room;
  if (!fits && thread_index() == 0) report(call.launch.watch, CAUSE_GROUPED_ROWS, 0, 0, end, call.room);
  barrier();
  return fits;
}

DEVICE void zero_bytes(u64 to, u64 bytes, Team team) {
  if ((to | bytes) % sizeof(Line) == 0)
    return copy_lines<1>(to, bytes, team, cache_policy(false), [](u64) { return Line{}; });
#pragma unroll 1
  for (u64 at = team.lane; at < bytes; at += team.lanes) store_plain(to + at, u8(0));
}

// A matrix product reads the rows that pad a group to the alignment, so they must hold zeros and not, say, NaNs.
DEVICE void pad_groups(const SortLaunch& call, const SortMemory& memory, u32 keys, Workers workers) {
#pragma unroll 1
  for (u32 item = workers.warp(); item < keys * call.alignment; item += workers.warps()) {
    const u32 key = item / call.alignment, row = memory.totals[key] + item % call.alignment,
              place = memory.firsts[key] + row;
    if (row >= round_up(memory.totals[key], call.alignment)) continue;
#pragma unroll 1
    for (u32 field = 0; field < FIELDS; field++) {
      if (field != IDS) zero_bytes(target_of(call, field, place), field_of(call.widths, field), own_warp());
    }
    for (u32 choice = lane_index(); choice < call.top_k && call.widths.ids; choice += WARP_LANES)
      store_id(call, target_of(call, IDS, place), choice, -1);
  }
}

// Rows that follow each other in the order, and the keys that they are sorted by now.
struct SortBatch {
  u32 first_key, first_row, rows;
  // A bit for each of those keys that gets references.
  u64 referring;
};

DEVICE void place_rows(const SortLaunch& call, SortMemory& memory, SortBatch batch) {
  const u32 words = (batch.rows + 31) / 32;
  for (u32 k = thread_index(); k < words * SORT_KEYS; k += block_threads())
    memory.bits[k / SORT_KEYS][k % SORT_KEYS] = 0;
  barrier();
  bool failed = false;
#pragma unroll 1
  for (u32 row = thread_index(); row < batch.rows; row += block_threads()) {
    memory.keys[row] = keys_of(call, batch.first_row + row, batch.first_key, failed);
    each_key(memory.keys[row], [&](u32 key) { or_shared(memory.bits[row / 32][key], 1u << row % 32); });
  }
  barrier();
  for (u32 key = thread_index(); key < lesser(call.keys - batch.first_key, SORT_KEYS); key += block_threads()) {
#pragma unroll 1
    for (u32 word = 0; word < words; word++) {
      memory.places[word][key] = memory.firsts[key] + memory.before[key];
      memory.before[key] += count_ones(memory.bits[word][key]);
    }
  }
  barrier();
}

// A grouped row has one weight: the sum of the weights of all choices that name its expert. Only the thread of the
// first such choice stores it.
DEVICE void store_row_weight(const SortLaunch& call, u64 source, u32 choice, u32 slot, u32 place) {
  float weight = 0;
#pragma unroll 1
  for (u32 k = 0; k < call.top_k; k++) {
    if (slot_of(call.slots, load_id(call, source_of(call, IDS, source), k)) != slot) continue;
    if (k < choice) return;
    weight += bit_cast<float>(load_plain<u32>(source_of(call, WEIGHTS, source) + 4 * k));
  }
  store_plain(target_of(call, WEIGHTS, place), bit_cast<u32>(weight));
}

// Gives a packed row the addresses at which `rank` finds the source's tokens and scales, or zeros unless it `refers`.
DEVICE void store_references(const SortLaunch& call, u64 source, u32 place, u32 rank, bool refers) {
  const auto reference = [&](u32 field) {
    return refers ? source_of(call, field, source) + peer_offset(field_of(call.peer_offsets, field), rank) : 0;
  };
  store_plain(call.to_references + place * call.to_strides.ids, Line{reference(TOKENS), reference(SCALES)});
}

// Writes one choice's id and weight to all of its row's places, and notes the place that is the choice's own.
// In a pack, an id counts from the first slot of the rank or the node that the pack is for.
DEVICE void move_choice(const SortLaunch& call, const SortMemory& memory, SortBatch batch, u32 item) {
  const u32 row = divide(item, call.by_top_k), choice = item - row * call.top_k;
  const u64 source = source_row(call, batch.first_row + row);
  const u32 slot = slot_of(call.slots, load_id(call, source_of(call, IDS, source), choice)),
            own_key = divide(slot, call.by_key_slots);
  const bool is_packed = call.mode == SORT_PACK;
  const u32 weight =
      is_packed && call.widths.weights ? load_plain<u32>(source_of(call, WEIGHTS, source) + 4 * choice) : 0;
  const u64 noted = call.choices + sizeof(ChoiceRow) * (u64(batch.first_row) * call.top_k + item);
  if (call.choices && slot == NO_SLOT && batch.first_key == 0) store_plain(noted, bit_cast<u64>(ChoiceRow{NO_RANK, 0}));
  each_key(memory.keys[row], [&](u32 key) {
    const u32 place = memory.place(row, key);
    const bool is_own = slot != NO_SLOT && own_key == batch.first_key + key;
    if (call.widths.ids)
      store_id(call, target_of(call, IDS, place), choice,
               is_own ? slot - (is_packed ? own_key * call.key_slots : 0) : -1);
    if (call.widths.weights && is_packed)
      store_plain(target_of(call, WEIGHTS, place) + 4 * choice, is_own ? weight : 0);
    if (call.widths.weights && !is_packed && is_own) store_row_weight(call, source, choice, slot, place);
    if (call.choices && is_own) {
      store_plain(noted, bit_cast<u64>(ChoiceRow{call.first_index + own_key * call.index_stride,
                                                 place - (is_packed ? memory.firsts[key] : 0)}));
    }
    if (choice != 0) return;
    if (call.sources) store_plain(call.sources + 4 * u64(place), batch.first_row + row);
    if (call.to_references) {
      store_references(call, source, place, call.first_index + (batch.first_key + key) * call.index_stride,
                       batch.referring >> key & 1);
    }
    if (call.to_senders) {
      const u32 sender =
          call.from_senders ? load_plain<u32>(call.from_senders + source * call.from_strides.ids) : call.launch.rank;
      store_plain(call.to_senders + place * call.to_strides.ids, sender);
    }
  });
}

DEVICE void move_batch(const SortLaunch& call, const SortMemory& memory, SortBatch batch) {
  const u32 row_segments = (call.widths.tokens + SEGMENT_BYTES - 1) / SEGMENT_BYTES;
  const u32 segments = row_segments + (call.widths.scales + SEGMENT_BYTES - 1) / SEGMENT_BYTES;
#pragma unroll 1
  for (u32 item = thread_index() / WARP_LANES; item < batch.rows * segments; item += block_warps()) {
    const u32 row = item / segments, segment = item % segments, field = segment < row_segments ? TOKENS : SCALES;
    const u32 start = (field == TOKENS ? segment : segment - row_segments) * SEGMENT_BYTES;
    const u32 bytes = lesser(u32(field_of(call.widths, field)) - start, SEGMENT_BYTES);
    u64 from = data_of(call, field, source_row(call, batch.first_row + row)) + start;
    each_key(memory.keys[row] & ~batch.referring, [&](u32 key) {
      const u64 to = target_of(call, field, memory.place(row, key)) + start;
      copy_bytes(from, to, bytes, own_warp(), cache_policy(false));
      // The source may be on another GPU, so the row's other keys get copies of this copy.
      if (call.from_references) from = to, warp_converge();
    });
  }
#pragma unroll 1
  for (u32 item = block_threads() - 1 - thread_index(); item < batch.rows * call.top_k; item += block_threads())
    move_choice(call, memory, batch, item);
  barrier();
}

DEVICE void copy_rows(const SortLaunch& call, u32 rows, Workers workers) {
#pragma unroll 1
  for (u32 peer = workers.thread(); peer < call.launch.ranks && call.counts; peer += workers.threads()) {
    store_plain(call.counts + peer * 8, load_plain<u64>(call.row_counts + peer * 8));
  }
#pragma unroll 1
  for (u64 item = workers.warp(); item < u64(rows) * FIELDS; item += workers.warps()) {
    // Rows are in the order of their senders. Each rank starts at about its own, or all would read from one at a time.
    const u32 field = item / rows,
              row = (u32(item - u64(field) * rows) + rows / call.launch.ranks * call.launch.rank) % rows;
    copy_bytes(data_of(call, field, source_row(call, row)), target_of(call, field, row), field_of(call.widths, field),
               own_warp(), cache_policy(false));
  }
  if (call.widths.ids) mark_unused_rows(call, rows, call.room, workers);
}

DEVICE void sort_rows(const SortLaunch& call) {
  BLOCK_SHARED(SortMemory, memory);
  const Launch& launch = call.launch;
  const Workers workers = Workers::of(launch);
  const bool speaks = block_index() == 0 && thread_index() == 0;
  await_earlier_launches();
  if (thread_index() == 0) memory.rows = call.row_counts ? 0 : call.tokens;
  if (barrier_any(load_relaxed(launch.watch.counters))) return;
  for (u32 peer = thread_index(); peer < launch.ranks && call.row_counts; peer += block_threads())
    add_shared(memory.rows, load_plain<u64>(call.row_counts + peer * 8));
  barrier();
  const u32 rows = lesser(memory.rows, call.rows);
  if (call.mode == SORT_COPY) return copy_rows(call, rows, workers);
  if (speaks && call.handle) sign_handle(call, Epoch::load(launch));
  if (speaks && call.sorted_rows) store_plain(call.sorted_rows, u64(rows));

  const u32 share = (rows + workers.count - 1) / workers.count, begin = lesser(workers.index * share, rows),
            end = lesser(begin + share, rows);
  u64 used = 0;
#pragma unroll 1
  for (u32 first_key = 0; first_key < call.keys; first_key += SORT_KEYS) {
    const u32 keys = lesser(call.keys - first_key, SORT_KEYS);
    if (!count_rows(call, memory, first_key, begin, rows) || !place_keys(call, memory, first_key, keys, used)) return;
    if (call.mode == SORT_GROUP) pad_groups(call, memory, keys, workers);
    const u64 referring = call.referring_keys ? load_plain<u64>(call.referring_keys + first_key / SORT_KEYS * 8) : 0;
    jitter();
#pragma unroll 1
    for (u32 first_row = begin; first_row < end; first_row += SORT_BATCH) {
      const SortBatch batch = {first_key, first_row, lesser(end - first_row, SORT_BATCH), referring};
      place_rows(call, memory, batch);
      move_batch(call, memory, batch);
    }
    barrier();
  }
  if (speaks && call.offsets) store_plain(call.offsets + 8 * u64(call.keys), used);
  if (call.mode == SORT_GROUP && call.widths.ids) mark_unused_rows(call, used, call.room, workers);
}
