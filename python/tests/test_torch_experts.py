"""A mixture-of-experts layer on four ranks, against a dense one in one process."""

import functools
import gc

import pymsccl.torch
import pytest
import torch
import torch.distributed as dist
from ranks import RANKS, on_ranks

EXPERTS, TOP_K, HIDDEN = 8, 3, 12
LOCAL = EXPERTS // RANKS
TOKENS = [7, 0, 16, 3]
# The two layers add in different orders.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def dispatcher_on(device, group=None, **changes):
    shape = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": max(TOKENS)}
    return pymsccl.torch.Dispatcher(
        group, **{**shape, "dtype": torch.float32, "device": device, **changes}
    )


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


@on_ranks()
def test_torch_compile_takes_the_whole_layer(rank, device):
    dispatcher = dispatcher_on(device)
    # On the CPU, Inductor would spend minutes in the C++ compiler.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    layer = torch.compile(lambda *it: parallel(dispatcher, *it), fullgraph=True, backend=backend)
    for seed in range(2):
        check(rank, device, with_gradients(layer), seed)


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
    torch.library.opcheck(
        torch.ops.msccl.dispatch, (tokens, None, ids, weights, dispatcher._name), test_utils=checks
    )
    arrived = dispatcher.dispatch(tokens.detach(), ids)
    arguments = arrived.tokens.requires_grad_(), weights, *arrived.handle, dispatcher._name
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
    with pytest.raises(dist.DistBackendError, match="capacity"):
        dispatcher.dispatch(tokens, ids)
        dist.barrier(group)
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="has ended"):
        dispatcher.dispatch(tokens, ids)
