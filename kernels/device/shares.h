// The checks of an uneven all-to-all's counts, which come before any byte moves.

// What a count adds to the offsets after it. A bad one adds nothing, so that it takes the blame itself.
DEVICE u64 counted_rows(const UnevenLaunch& call, u64 count) { return count <= call.input_rows ? count : 0; }

// Whether the share for `peer` lies in the input. A negative number is a very large one here.
DEVICE bool check_share(const UnevenLaunch& call, u32 peer, u64 count, u64 offset) {
  if (count == 0 || (count <= call.input_rows && offset <= call.input_rows - count)) return true;
  report(call.launch.watch, CAUSE_SHARE, 0, peer, count, offset);
  return false;
}

DEVICE bool fits_output(const UnevenLaunch& call, u64 count, u64 offset) { return count <= call.capacity && offset <= call.capacity - count; }

// Whether the share from `peer` lies in the output. If `tells`, the caller learns where it is.
DEVICE bool accept_share(const UnevenLaunch& call, u32 peer, u64 count, u64 offset, bool tells) {
  if (tells) store_plain(call.received_counts + peer * 8, count);
  if (tells && call.received_offsets) store_plain(call.received_offsets + peer * 8, offset);
  if (fits_output(call, count, offset)) return true;
  if (offset <= call.capacity) report(call.launch.watch, CAUSE_CAPACITY, call.launch.rank, peer, count, offset);
  return false;
}
