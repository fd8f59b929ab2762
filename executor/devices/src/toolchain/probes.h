// Each primitive that orders memory, alone in a kernel, so that its instructions can be read.

struct Probe {
  u64 data, flag;
};

KERNEL(signal_system, Probe) {
  store_plain(arguments.data + 4 * thread_index(), 1u);
  barrier();
  store_release(arguments.flag, 2);
}

KERNEL(signal_device, Probe) {
  store_plain(arguments.data + 4 * thread_index(), 1u);
  barrier();
  store_release_device(arguments.flag, 2);
}

KERNEL(wait_for_signal, Probe) {
  while (load_acquire(arguments.flag) < 2) poll_again();
  barrier();
  const u64 at = arguments.data + 4 * thread_index();
  store_plain(at, load_plain<u32>(at) + 1);
}

// The direct form offers buffers that earlier launches have written.
KERNEL(offer_buffers, Probe) {
  release_earlier_launches();
  store_relaxed(arguments.flag, 2);
}

KERNEL(fence_both_ways, Probe) {
  store_plain(arguments.data, 1u);
  fence_system();
  store_plain(arguments.data, load_plain<u32>(arguments.flag));
}

KERNEL(relay_line, Probe) {
  Line line;
  do line = load_line(arguments.flag + 16 * thread_index());
  while (line.low + line.high != 2);
  store_line(arguments.data + 16 * thread_index(), line);
}
