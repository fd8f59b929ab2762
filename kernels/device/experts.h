// Helpers that all kernels for mixture-of-experts layers share. A *dispatch* sends each token to the ranks that hold
// its top-k experts, and a *combine* brings the experts' results back and adds them up.
//
// A token travels as a *row* of four fields: its data, its fp8 scales, and the ids and weights of its *choices* of
// expert. Each expert lives in a *slot*, and each rank holds a range of the slots. A dispatch writes a *handle*, which
// records where each choice went, so that the combine can find its result.

enum Field { TOKENS, SCALES, IDS, WEIGHTS, FIELDS };

DEVICE u64 field_of(const Fields& fields, u32 field) { return (&fields.tokens)[field]; }
DEVICE u64 handle_word(u64 handle, u32 index) { return handle + 8 * u64(index); }

// Lets a combine tell whether the handle is from its own dispatcher, and from the same dispatch on all ranks.
template <class Call> DEVICE void sign_handle(const Call& call, Epoch epoch) {
  store_plain(handle_word(call.handle, HANDLE_LABEL), call.label);
  store_plain(handle_word(call.handle, HANDLE_STAMP), epoch.round());
}

template <class Call> DEVICE i64 load_id(const Call& call, u64 ids, u64 index) {
  return call.id_bytes == 8 ? load_plain<i64>(ids + 8 * index) : load_plain<i32>(ids + 4 * index);
}

template <class Call> DEVICE void store_id(const Call& call, u64 ids, u64 index, i32 id) {
  if (call.id_bytes == 8) store_plain(ids + 8 * index, u64(i64(id)));
  else store_plain(ids + 4 * index, u32(id));
}

// Gives NO_SLOT unless the id is an expert's, and that expert has a slot.
DEVICE u32 slot_of(const ExpertSlots& slots, i64 id) {
  if (u64(id) >= slots.experts) return NO_SLOT;
  if (!slots.table) return id;
  const u32 slot = load_plain<u32>(slots.table + 4 * id);
  return slot < slots.count ? slot : NO_SLOT;
}

// Reports an id that has no slot. It is not called for -1, which means that the choice is unused.
DEVICE void report_id(const Watch& watch, const ExpertSlots& slots, u32 token, i64 id) {
  report(watch, u64(id) < slots.experts ? CAUSE_SLOT : CAUSE_EXPERT, 0, 0, token, id);
}

// Sets the ids of the rows from `first` to `end` to -1. Code that runs on the whole array, as it must in a graph, can
// then tell which rows hold tokens.
template <class Call> DEVICE void mark_unused_rows(const Call& call, u32 first, u32 end, Workers workers) {
#pragma unroll 1
  for (u64 k = u64(first) * call.top_k + workers.thread(); k < u64(end) * call.top_k; k += workers.threads())
    store_id(call, call.to.ids, k, -1);
}
