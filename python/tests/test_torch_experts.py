"""A mixture-of-experts layer on four ranks, against a dense one in one process."""

import functools
import gc

import pymsccl.torch
import pytest
import torch
import torch.distributed as dist
from pymsccl.torch import GroupedDispatcher
from ranks import RANKS, on_ranks

EXPERTS, TOP_K, HIDDEN = 8, 3, 12
LOCAL = EXPERTS // RANKS
TOKENS = [7, 0, 16, 3]
# The two layers add in different orders.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def dispatcher_on(device, group=None, kind=pymsccl.torch.Dispatcher, **changes):
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": max(TOKENS)}
    return kind(group, **{**shape, "dtype": torch.float32, "device": device, **changes})


def route(tokens, gate, experts=EXPERTS):
    weights, ids = (tokens @ gate)[:, :experts].softmax(1).topk(TOP_K)
    return weights, ids.where(weights > 0.1, -1)


def apply_experts(rows, ids, weights, matrices):
    shares = [
        weights.where(ids == expert, 0).sum(1, keepdim=True) for expert in range(len(matrices))
    ]
    return sum(
        share * (rows @ matrix).tanh() for share, matrix in zip(shares, matrices, strict=True)
    )


def dense(tokens, gate, matrices, experts=EXPERTS):
    weights, ids = route(tokens, gate, experts)
    return apply_experts(tokens, ids, weights, matrices)


def parallel(dispatcher, tokens, gate, matrices):
    weights, ids = route(tokens, gate)
    arrived = dispatcher.dispatch(tokens, ids, weights)
    return dispatcher.combine(
        apply_experts(arrived.tokens, arrived.ids, arrived.weights, matrices), arrived.handle
    )


def check(rank, device, layer, seed=0, reference=dense, local=LOCAL):
    """Compares the output, and the gradients of the tokens, the gate and this rank's experts."""
    dice = torch.Generator().manual_seed(seed)
    shapes = (
        (sum(TOKENS), HIDDEN),
        (HIDDEN, EXPERTS),
        (local * RANKS, HIDDEN, HIDDEN),
        (sum(TOKENS), HIDDEN),
    )
    *whole, slope = (torch.randn(shape, generator=dice).mul(0.5).to(device) for shape in shapes)
    own = whole[0].split(TOKENS)[rank], whole[1], whole[2].split(local)[rank]
    whole, own = ([it.clone().requires_grad_() for it in tensors] for tensors in (whole, own))
    expected = reference(*whole)
    expected.backward(slope)
    output, gradients = layer(own, slope.split(TOKENS)[rank])
    assert_close(output, expected.split(TOKENS)[rank])
    dist.all_reduce(of_gate := gradients[1].clone())
    assert_close(gradients[0], whole[0].grad.split(TOKENS)[rank])
    assert_close(of_gate, whole[1].grad)
    assert_close(gradients[2], whole[2].grad.split(local)[rank])


def with_gradients(layer):
    def run(inputs, slope):
        output = layer(*inputs)
        return output, torch.autograd.grad(output, inputs, slope, materialize_grads=True)

    return run


@on_ranks()
def test_a_layer_matches_a_dense_one(rank, device):
    dispatcher = dispatcher_on(device)
    for seed in range(2):
        check(rank, device, with_gradients(lambda *it: parallel(dispatcher, *it)), seed)


def by_expert(dispatcher, tokens, gate, matrices, slots=None, in_halves=False):
    """Reads no count on the host, so that a compiler can take it whole."""
    weights, ids = route(tokens, gate)
    if in_halves:
        arrived = dispatcher.start_dispatch(tokens, ids, weights, slots=slots).wait()
    else:
        arrived = dispatcher.dispatch(tokens, ids, weights, slots=slots)
    rows = torch.arange(len(arrived.tokens), device=tokens.device).unsqueeze(1)
    is_own = (arrived.offsets[:-1] <= rows) & (rows < arrived.offsets[1:])
    results = sum(
        is_own[:, [expert]] * (arrived.tokens @ matrix).tanh()
        for expert, matrix in enumerate(matrices)
    )
    if in_halves:
        return dispatcher.start_combine(results, arrived.handle, arrived.weights).wait()
    return dispatcher.combine(results, arrived.handle, arrived.weights)


@on_ranks()
def test_a_layer_of_grouped_rows_matches_a_dense_one(rank, device):
    for seed, (rows, alignment) in enumerate([("exact", 1), ("exact", 8), ("most", 4), (80, 1)]):
        dispatcher = dispatcher_on(device, kind=GroupedDispatcher, rows=rows, alignment=alignment)
        layer = functools.partial(by_expert, dispatcher, in_halves=seed % 2 == 1)
        check(rank, device, with_gradients(layer), seed)


@on_ranks()
def test_grouped_rows_come_by_expert_sender_and_token(rank, device):
    dispatcher = dispatcher_on(device, kind=GroupedDispatcher, alignment=4, scale_bytes=4)
    tokens = torch.tensor([[10.0 + rank], [20.0 + rank]], device=device)
    ids = torch.tensor([[1, -1, 1], [1 if rank else 0, -1, -1]], device=device)
    weights = torch.tensor([[1.0, 2, 4], [8, 16, 32]], device=device)
    arrived = dispatcher.dispatch(tokens, ids, weights, -tokens)
    expected = [20, 0, 0, 0, 10, 11, 21, 12, 22, 13, 23, 0] if rank == 0 else []
    assert arrived.tokens.flatten().tolist() == (-arrived.scales).flatten().tolist() == expected
    assert arrived.weights.tolist() == [{0: 0, 1: 5, 2: 8}[it // 10] for it in expected]
    assert arrived.counts.tolist() == arrived.host_counts == ([1, 7] if rank == 0 else [0, 0])
    assert arrived.offsets.tolist() == ([0, 4, 12] if rank == 0 else [0, 0, 0])
    output = dispatcher.combine(arrived.tokens, arrived.handle, arrived.weights)
    assert output.flatten().tolist() == [5 * (10 + rank), 8 * (20 + rank)]


@on_ranks()
def test_the_table_may_change_before_the_backward_pass(rank, device):
    dispatcher = dispatcher_on(device, kind=GroupedDispatcher)
    slots = torch.empty(EXPERTS, dtype=torch.int32, device=device)
    for shift in 3, 5:

        def layer(*inputs, shift=shift):
            slots.copy_((torch.arange(EXPERTS) + shift) % EXPERTS)
            output = by_expert(dispatcher, *inputs, slots)
            slots.zero_()
            return output

        def reference(tokens, gate, matrices, shift=shift):
            return dense(tokens, gate, matrices.roll(-shift, 0))

        check(rank, device, with_gradients(layer), shift, reference)


@on_ranks()
def test_the_first_half_does_not_wait_for_a_late_rank(rank, device):
    group = dist.new_group(backend="gloo")
    dispatcher = dispatcher_on(device)
    tokens = torch.full((1, HIDDEN), rank + 1.0, device=device)
    ids = torch.tensor([[0, 2, 7]], device=device)

    def late(start):
        if rank == 0:
            dist.barrier(group)
        pending = start()
        if rank != 0:
            dist.barrier(group)
        return pending.wait()

    arrived = late(lambda: dispatcher.start_dispatch(tokens, ids))
    assert late(lambda: dispatcher.start_combine(arrived.tokens, arrived.handle)).equal(3 * tokens)


@on_ranks()
def test_a_group_of_another_back_end_serves_too(rank, device):
    group = dist.new_group(backend="gloo")
    dispatcher = dispatcher_on(device, group)
    check(rank, device, with_gradients(lambda *it: parallel(dispatcher, *it)))
    dist.barrier(group)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    with pytest.raises(ValueError, match="has ended"):
        dispatcher.dispatch(torch.ones(1, HIDDEN), torch.zeros(1, TOP_K))


@on_ranks()
def test_combine_can_apply_the_weights_while_a_rank_is_idle(rank, device):
    dispatcher = dispatcher_on(device, experts=RANKS, zero_unused=False, id_dtype=torch.int32)

    def layer(tokens, gate, matrices):
        weights, ids = route(tokens, gate, RANKS - 1)
        arrived = dispatcher.dispatch(tokens, ids)
        results = torch.full_like(arrived.tokens, torch.nan)
        if rows := arrived.counts.sum().item():
            results[:rows] = (arrived.tokens[:rows] @ matrices[0]).tanh()
        assert (rows == 0) == (rank == RANKS - 1)
        return dispatcher.combine(results, arrived.handle, weights)

    check(rank, device, with_gradients(layer), reference=lambda *it: dense(*it, RANKS - 1), local=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@on_ranks()
def test_narrow_rows_have_gradients_while_ranks_are_idle(rank, device, dtype):
    dtype = getattr(torch, dtype)
    dispatcher = dispatcher_on(device, kind=GroupedDispatcher, dtype=dtype)
    # The products of these values and their gradients are past the range of float16.
    tokens = torch.full((1, HIDDEN), 512.0, dtype=dtype, device=device, requires_grad=True)
    weights = torch.tensor([[0.5, 0.25, 2]], device=device, requires_grad=True)
    arrived = dispatcher.dispatch(tokens, torch.tensor([[1, 0, -1]], device=device), weights)
    results, factors = (it.detach() if rank else it for it in (arrived.tokens, arrived.weights))
    dispatcher.combine(results, arrived.handle, factors).backward(tokens.detach())
    assert tokens.grad.tolist() == [[384] * HIDDEN]
    assert weights.grad.tolist() == [[HIDDEN * 512**2, HIDDEN * 512**2, 0]]


@on_ranks()
def test_torch_compile_takes_the_whole_layer(rank, device):
    dispatcher = dispatcher_on(device)
    # On the CPU, Inductor would spend minutes in the C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    layer = torch.compile(lambda *it: parallel(dispatcher, *it), fullgraph=True, backend=backend)
    for seed in range(2):
        check(rank, device, with_gradients(layer), seed)
    grouped = dispatcher_on(device, kind=GroupedDispatcher, rows="most", alignment=2)
    layer = torch.compile(
        lambda *it: by_expert(grouped, *it, in_halves=True), fullgraph=True, backend=backend
    )
    check(rank, device, with_gradients(layer))


@on_ranks("cuda")
def test_a_graph_replays_the_layer_with_new_routes(rank, device):
    dispatcher, captured = dispatcher_on(device), {}
    step = with_gradients(lambda *it: parallel(dispatcher, *it))

    def replay(inputs, slope):
        if not captured:
            fixed = [it.detach().clone().requires_grad_() for it in inputs], slope.clone()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                step(*fixed)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                captured.update(outputs=step(*fixed), graph=graph, inputs=[*fixed[0], fixed[1]])
        for place, value in zip(captured["inputs"], [*inputs, slope], strict=True):
            place.detach().copy_(value.detach())
        captured["graph"].replay()
        return captured["outputs"]

    for seed in range(3):
        check(rank, device, replay, seed)


@on_ranks()
def test_the_operators_keep_pytorchs_rules(rank, device):
    dispatcher = dispatcher_on(device)
    tokens = torch.randn(5, HIDDEN, device=device, requires_grad=True)
    weights = torch.rand(5, TOP_K, device=device, requires_grad=True)
    ids = torch.rand(5, EXPERTS, device=device).topk(TOP_K).indices
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    arguments = tokens, None, ids, weights, None, dispatcher.capacity, dispatcher._name
    torch.library.opcheck(torch.ops.msccl.dispatch, arguments, test_utils=checks)
    arrived = dispatcher.dispatch(tokens.detach(), ids)
    handle = ids, None, arrived.handle.routes, arrived.handle.link
    arguments = arrived.tokens.requires_grad_(), weights, *handle, dispatcher._name
    torch.library.opcheck(torch.ops.msccl.combine, arguments, test_utils=checks)


@on_ranks()
def test_fp8_rows_travel_with_their_scales(rank, device):
    dispatcher = dispatcher_on(device, dtype=torch.float8_e4m3fn, scale_bytes=8)
    tokens = torch.full((2, HIDDEN), rank + 1.0, device=device).to(torch.float8_e4m3fn)
    scales = torch.tensor([[rank, 1.0], [rank, 2.0]], device=device)
    ids = torch.tensor([[0, 1, -1], [-1, -1, 2 * rank]], device=device)
    arrived = dispatcher.dispatch(tokens, ids, scales=scales)
    sources = [0, 0, 1, 2, 3] if rank == 0 else [rank]
    assert arrived.counts.tolist() == [sources.count(peer) for peer in range(RANKS)]
    assert arrived.scales[: len(sources), 0].tolist() == sources
    assert arrived.ids[len(sources) :].eq(-1).all() and arrived.weights is None
    results = (arrived.tokens.float() * arrived.scales[:, 1:]).bfloat16()
    assert dispatcher.combine(results, arrived.handle)[:, 0].tolist() == [rank + 1, 2 * (rank + 1)]


@on_ranks()
def test_what_does_not_fit_is_an_error(rank, device):
    group = dist.new_group()
    dispatcher = dispatcher_on(device, group, capacity=4)
    tokens, ids = (
        torch.ones(2, HIDDEN, device=device),
        torch.zeros(2, TOP_K, dtype=torch.int64, device=device),
    )
    for arguments, cause in [
        ((tokens, ids[:, :2]), r"ids must have the shape \[2, 3\]"),
        ((tokens[:1], ids), "tokens must have the shape"),
        ((tokens.repeat(1, 2), ids), "bytes of a row"),
        ((tokens.repeat(9, 1), ids.repeat(9, 1)), "tokens must be 0 to 16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dispatcher.dispatch(*arguments)
    with pytest.raises(ValueError, match=r"slots must have the shape \[8\]"):
        dispatcher.dispatch(tokens, ids, slots=ids[0])
    for changes, error, cause in [
        ({"capacty": 4}, TypeError, "unknown or missing: capacty"),
        ({"crossing": "twice"}, ValueError, "crossing is once_per_host"),
        ({"kind": GroupedDispatcher, "rows": "all"}, ValueError, "rows is a number"),
        ({"kind": GroupedDispatcher, "alignment": 3}, ValueError, "a power of two"),
    ]:
        with pytest.raises(error, match=cause):
            dispatcher_on(device, group, **changes)
    with pytest.raises(dist.DistBackendError, match="capacity"):
        dispatcher.dispatch(tokens, ids)
        dist.barrier(group)
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="has ended"):
        dispatcher.dispatch(tokens, ids)
