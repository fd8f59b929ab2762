// The kernels that the host launches, one for each `Routine` of kernels/src/source.rs. Block sizes are powers of two,
// and at least one warp.
//
// To start sooner, the host compiles the kernels in parallel. Each run of the compiler gets this same source, with an
// OMIT_ macro for every kernel that it is to leave out.

#ifndef OMIT_msccl_ll
KERNEL(msccl_ll, Launch) { interpret<Ll>(arguments); }
#endif

#ifndef OMIT_msccl_ll128
KERNEL(msccl_ll128, Launch) { interpret<Ll128>(arguments); }
#endif

#ifndef OMIT_msccl_simple
KERNEL(msccl_simple, Launch) { interpret<Simple>(arguments); }
#endif

#ifndef OMIT_msccl_short_ll
KERNEL(msccl_short_ll, ShortLaunch) {
  if constexpr (!GENERAL) run_short<Ll>(arguments);
}
#endif

#ifndef OMIT_msccl_short_ll128
KERNEL(msccl_short_ll128, ShortLaunch) {
  if constexpr (!GENERAL) run_short<Ll128>(arguments);
}
#endif

#ifndef OMIT_msccl_short_direct
KERNEL(msccl_short_direct, DirectLaunch) {
  if constexpr (!GENERAL) run_short_direct(arguments);
}
#endif

#ifndef OMIT_msccl_sends
// Messages are bytes, so the host takes this from the general module only.
KERNEL(msccl_sends, SendArguments) {
  if constexpr (GENERAL) move_messages(arguments);
}
#endif

#ifndef OMIT_msccl_accumulate
KERNEL(msccl_accumulate, Accumulate) {
  const Arithmetic arithmetic = {0, arguments.element, arguments.reduction};
  arithmetic.with_bits([&](auto bits) {
    typedef decltype(bits) Word;
    const u64 stride = u64(grid_blocks()) * block_threads() * sizeof(Word);
    for (u64 at = (u64(block_index()) * block_threads() + thread_index()) * sizeof(Word); at < arguments.bytes;
         at += stride) {
      store_plain(arguments.target + at,
                  arithmetic.reduce(load_plain<Word>(arguments.target + at), load_plain<Word>(arguments.source + at)));
    }
  });
}
#endif

// The remaining kernels do not depend on a reduction op, so the host takes them from the general module too.
#ifndef OMIT_msccl_flows
KERNEL(msccl_flows, FlowArguments) {
  if constexpr (GENERAL) move_flows<false>(arguments);
}
#endif

#ifndef OMIT_msccl_one_hop_flows
KERNEL(msccl_one_hop_flows, FlowArguments) {
  if constexpr (GENERAL) move_flows<true>(arguments);
}
#endif

#ifndef OMIT_msccl_dispatch
KERNEL(msccl_dispatch, DispatchLaunch) {
  if constexpr (GENERAL) dispatch(arguments);
}
#endif

#ifndef OMIT_msccl_combine
KERNEL(msccl_combine, CombineLaunch) {
  if constexpr (GENERAL) combine_tokens(arguments);
}
#endif

#ifndef OMIT_msccl_eager_dispatch
KERNEL(msccl_eager_dispatch, DispatchLaunch) {
  if constexpr (GENERAL) dispatch_eagerly<false>(arguments);
}
#endif

#ifndef OMIT_msccl_eager_combine
KERNEL(msccl_eager_combine, CombineLaunch) {
  if constexpr (GENERAL) combine_eagerly<false>(arguments);
}
#endif

#ifndef OMIT_msccl_slow_pair_dispatch
KERNEL(msccl_slow_pair_dispatch, DispatchLaunch) {
  if constexpr (GENERAL) dispatch_eagerly<true>(arguments);
}
#endif

#ifndef OMIT_msccl_slow_pair_combine
KERNEL(msccl_slow_pair_combine, CombineLaunch) {
  if constexpr (GENERAL) combine_eagerly<true>(arguments);
}
#endif

#ifndef OMIT_msccl_sort
KERNEL(msccl_sort, SortLaunch) {
  if constexpr (GENERAL) sort_rows(arguments);
}
#endif
