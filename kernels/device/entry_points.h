// The kernels that the host launches. Block sizes are powers of two, and at least one warp.

KERNEL(msccl_ll, Launch) { interpret<Ll>(arguments); }
KERNEL(msccl_ll128, Launch) { interpret<Ll128>(arguments); }
KERNEL(msccl_simple, Launch) { interpret<Simple>(arguments); }

// Messages are bytes, so the host takes this from the module for bytes only.
KERNEL(msccl_exchange, ExchangeArguments) {
  if constexpr (sizeof(Bits) == 1 && COMBINE == Sum) exchange_messages(arguments);
}

KERNEL(msccl_accumulate, Accumulate) {
  const u64 stride = u64(grid_blocks()) * block_threads() * sizeof(Bits);
  for (u64 at = (u64(block_index()) * block_threads() + thread_index()) * sizeof(Bits); at < arguments.bytes; at += stride) {
    store_plain(arguments.target + at, combine(load_plain<Bits>(arguments.target + at), load_plain<Bits>(arguments.source + at)));
  }
}
