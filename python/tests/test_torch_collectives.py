"""Every call of torch.distributed, against what one process computes from all ranks' data."""

import time

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import RANKS, on_ranks
from torch.testing import assert_close

EVERY = range(RANKS)


def data(rank, device, *shape, dtype=torch.float32):
    """Small whole numbers, so that every order of a sum gives the same bits."""
    dice = torch.Generator().manual_seed(rank)
    return torch.randint(1, 4, shape, generator=dice).to(device, dtype)


def everyones(device, *shape, dtype=torch.float32):
    return torch.stack([data(rank, device, *shape, dtype=dtype) for rank in EVERY])


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def finish(work, asynchronous):
    assert (work is not None) == asynchronous
    if work:
        work.wait()


@on_ranks()
def test_all_reduce_has_every_op(rank, device):
    ops, whole = dist.ReduceOp, everyones(device, 1001)
    scaled = (whole * torch.arange(RANKS, device=device)[:, None]).sum(0)
    for op, expected in [
        (ops.SUM, whole.sum(0)),
        (ops.PRODUCT, whole.prod(0)),
        (ops.MAX, whole.amax(0)),
        (ops.MIN, whole.amin(0)),
        (ops.AVG, whole.mean(0)),
        (dist._make_nccl_premul_sum(float(rank)), scaled),
        (dist._make_nccl_premul_sum(torch.tensor([float(rank)], device=device)), scaled),
    ]:
        dist.all_reduce(tensor := whole[rank].clone(), op)
        same(tensor, expected)


@on_ranks()
def test_types(rank, device):
    for dtype in (
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.int64,
        torch.uint8,
        torch.complex64,
    ):
        dist.all_reduce(tensor := data(rank, device, 33, dtype=dtype))
        same(tensor, everyones(device, 33, dtype=dtype).sum(0).to(dtype))
    dist.all_reduce(flags := torch.tensor([True, rank == 1, False], device=device))
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    dist.broadcast(tensor := data(rank, device, 5, dtype=torch.int16), src=2)
    same(tensor, data(2, device, 5, dtype=torch.int16))


@on_ranks()
def test_fp8_is_summed_in_its_own_format(rank, device):
    formats = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    for dtype in formats:
        # Doubling is the same in both formats of a width, but for the bytes at their upper ends.
        bits = torch.arange(256, dtype=torch.uint8).view(dtype)
        terms = bits.float()[bits.float().isfinite()]
        tensor = (terms if rank < 2 else torch.zeros_like(terms)).to(dtype).to(device)
        dist.all_reduce(tensor)
        largest = torch.finfo(dtype).max
        same(tensor.cpu().float(), (2 * terms).clamp(-largest, largest))


@pytest.mark.parametrize("asynchronous", [False, True])
@on_ranks()
def test_collectives_on_whole_tensors(rank, device, asynchronous):
    whole = everyones(device, RANKS, 70_001)
    own = whole[rank]
    finish(dist.broadcast(tensor := own.clone(), src=1, async_op=asynchronous), asynchronous)
    same(tensor, whole[1])
    finish(dist.reduce(tensor := own.clone(), dst=3, async_op=asynchronous), asynchronous)
    same(tensor, whole.sum(0) if rank == 3 else own)
    finish(
        dist.all_gather_into_tensor(tensor := torch.empty_like(whole), own, async_op=asynchronous),
        asynchronous,
    )
    same(tensor, whole)
    finish(
        dist.reduce_scatter_tensor(tensor := torch.empty_like(own[0]), own, async_op=asynchronous),
        asynchronous,
    )
    same(tensor, whole.sum(0)[rank])
    finish(
        dist.all_to_all_single(tensor := torch.empty_like(own), own, async_op=asynchronous),
        asynchronous,
    )
    same(tensor, whole[:, rank])
    finish(dist.barrier(async_op=asynchronous), asynchronous)


@pytest.mark.parametrize("asynchronous", [False, True])
@on_ranks()
def test_collectives_on_lists(rank, device, asynchronous):
    whole = everyones(device, RANKS, 2, 3)
    own, parts = whole[rank], [torch.empty(2, 3, device=device) for _ in EVERY]
    finish(dist.all_gather(parts, own[0], async_op=asynchronous), asynchronous)
    same(torch.stack(parts), whole[:, 0])
    finish(dist.all_to_all(parts, list(own), async_op=asynchronous), asynchronous)
    same(torch.stack(parts), whole[:, rank])
    finish(dist.reduce_scatter(parts[0], list(own), async_op=asynchronous), asynchronous)
    same(parts[0], whole.sum(0)[rank])
    finish(
        dist.scatter(parts[0], list(own) if rank == 2 else None, src=2, async_op=asynchronous),
        asynchronous,
    )
    same(parts[0], whole[2, rank])
    finish(
        dist.gather(own[1], parts if rank == 1 else None, dst=1, async_op=asynchronous),
        asynchronous,
    )
    if rank == 1:
        same(torch.stack(parts), whole[:, 1])


@on_ranks()
def test_lists_of_uneven_tensors(rank, device):
    dist.all_gather(
        parts := [torch.empty(peer, device=device) for peer in EVERY], data(rank, device, rank)
    )
    same(parts, [data(peer, device, peer) for peer in EVERY])
    dist.reduce_scatter(
        total := torch.empty(rank, device=device), [data(rank, device, peer) for peer in EVERY]
    )
    same(total, everyones(device, rank).sum(0))


@on_ranks()
def test_uneven_all_to_all(rank, device):
    # Rank 0's own splits are even, and some are empty.
    rows = [[2, 2, 2, 2], [2, 0, 5000, 1], [2, 0, 0, 0], [2, 7, 1, 3]]
    received = [rows[peer][rank] for peer in EVERY]
    for dtype in torch.float32, torch.int16:
        inputs = [data(peer, device, sum(rows[peer]), 3, dtype=dtype) for peer in EVERY]
        output = torch.empty(sum(received), 3, dtype=dtype, device=device)
        dist.all_to_all_single(output, inputs[rank], received, rows[rank])
        same(output, torch.cat([inputs[peer].split(rows[peer])[rank] for peer in EVERY]))


@on_ranks()
def test_splits_may_come_from_numpy(rank, device):
    output, splits = torch.empty(RANKS * rank, device=device), numpy.arange(RANKS)
    dist.all_to_all_single(output, data(rank, device, 6), numpy.full(RANKS, rank), splits)
    same(output, everyones(device, 6).split(splits.tolist(), dim=1)[rank].flatten())


@on_ranks()
def test_complex_numbers_are_summed_by_every_call(rank, device):
    whole = everyones(device, RANKS, 3) * (1 + 2j)
    dist.reduce_scatter_tensor(share := torch.empty_like(whole[0, 0]), whole[rank].flatten())
    same(share, whole.sum(0)[rank])
    dist.reduce_scatter(share, list(whole[rank].conj()), dist.ReduceOp.AVG)
    same(share, whole.mean(0)[rank].conj())
    with pytest.raises(ValueError, match="MAX"):
        dist.reduce_scatter_tensor(share, whole[rank].flatten(), dist.ReduceOp.MAX)


@on_ranks()
def test_a_groups_methods_take_their_short_forms(rank, device):
    whole, world = everyones(device, 5), dist.group.WORLD
    world.allreduce(tensor := whole[rank].clone(), dist.ReduceOp.MAX).wait()
    same(tensor, whole.amax(0))
    world.broadcast(tensor := whole[rank].clone(), 2).wait()
    same(tensor, whole[2])
    world.allgather(parts := list(torch.empty_like(whole)), whole[rank]).wait()
    same(torch.stack(parts), whole)
    world.barrier().wait()


@on_ranks()
def test_tensors_of_any_layout(rank, device):
    whole = everyones(device, 4, 6)
    tensor = whole[rank].clone()
    dist.all_reduce(tensor[:, ::2], async_op=True).wait()
    same(tensor[:, ::2], whole.sum(0)[:, ::2])
    same(tensor[:, 1::2], whole[rank, :, 1::2])
    # The ranks lay equal shapes out differently.
    tensor = whole[rank].t().contiguous().t() if rank % 2 else whole[rank].clone()
    dist.all_reduce(tensor.requires_grad_())
    same(tensor.detach(), whole.sum(0))
    dist.all_reduce(torch.empty(0, device=device))
    with torch.inference_mode():
        dist.all_to_all_single(tensor := whole[rank].clone(), tensor, async_op=True).wait()
    same(tensor, whole[:, rank])


@on_ranks()
def test_coalesced_calls(rank, device):
    tensors = [data(rank, device, size) for size in (1, 50)]
    with dist._coalescing_manager(device=device, async_ops=True) as calls:
        for tensor in tensors:
            dist.all_reduce(tensor)
    calls.wait()
    same(tensors, [everyones(device, size).sum(0) for size in (1, 50)])
    outputs = [[torch.empty(size, device=device) for size in (1, 50)] for _ in EVERY]
    dist.all_gather_coalesced(outputs, [data(rank, device, size) for size in (1, 50)])
    same(outputs, [[data(peer, device, size) for size in (1, 50)] for peer in EVERY])


@on_ranks()
def test_functional_collectives(rank, device):
    whole, world = everyones(device, RANKS, 5), dist.group.WORLD
    same(functional.all_reduce(whole[rank], "sum", world) + 0, whole.sum(0))
    same(functional.all_gather_tensor(whole[rank], 0, world) + 0, whole.flatten(0, 1))
    same(functional.reduce_scatter_tensor(whole[rank], "sum", 0, world)[0] + 0, whole.sum(0)[rank])
    same(functional.all_to_all_single(whole[rank], None, None, world) + 0, whole[:, rank])


@on_ranks("cpu")
def test_objects(rank, device):
    dist.all_gather_object(seen := [None] * RANKS, {"rank": "x" * rank})
    assert seen == [{"rank": "x" * peer} for peer in EVERY]


@on_ranks()
def test_asynchronous_calls_keep_their_order_and_their_tensors(rank, device):
    tensor = data(rank, device, 1000)
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
    dist.all_gather(
        parts := [torch.empty_like(tensor) for _ in EVERY], tensor * 0 + rank, async_op=True
    )
    torch.full_like(tensor, -1)
    dist.all_reduce(parts[1])
    same(parts[1], torch.full_like(tensor, RANKS))
    doubled = works[-1].get_future().then(lambda future: future.value()[0] * 2).wait()
    same(doubled, everyones(device, 1000).sum(0) * RANKS * RANKS * 2)
    assert all(work.is_completed() and work.is_success() for work in works)


@pytest.mark.parametrize("step", [1, 2])
@on_ranks()
def test_a_call_keeps_the_memory_that_its_tensor_gives_up(rank, device, step):
    size = 1 << 18
    sent = torch.empty_strided([size], [step], device=device).fill_(1)
    gathered = torch.zeros(RANKS * size, device=device)
    if rank:
        dist.recv(torch.empty(1), 0)
    # The first call holds the second back until the memory has been given up.
    dist.all_reduce(torch.ones(1, device=device), async_op=True)
    work = dist.all_gather_into_tensor(gathered, sent, async_op=True)
    sent.data = torch.empty(0, device=device)
    others = [torch.full((size * step,), 7.0, device=device) for _ in range(4)]
    for peer in () if rank else EVERY[1:]:
        dist.send(others[0][:1].cpu(), peer)
    work.wait()
    assert gathered.eq(1).all()


@on_ranks("cpu")
def test_a_future_does_not_wait_for_its_call(rank, device):
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
    if rank == 0:
        assert not future.done()
        dist.send(torch.ones(1), 1)
    assert future.wait()[0].tolist() == [RANKS] * 2


@on_ranks("cpu")
def test_calls_from_callbacks_have_one_order_on_all_ranks(rank, device):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    futures = []
    for value in range(3):
        work = dist.all_reduce(torch.tensor([value + 1]), async_op=True)
        # Some ranks add their callback before the call ends, and some after.
        time.sleep(0.05 * (rank % 2))
        futures.append(work.get_future().then(again))
    assert [future.wait().item() for future in futures] == [16, 32, 48]


@on_ranks()
def test_a_batch_may_send_to_its_own_rank(rank, device):
    whole, batch = everyones(device, RANKS, 3), []
    received = torch.zeros(RANKS, 3, device=device)
    for peer in EVERY:
        batch.append(dist.P2POp(dist.isend, whole[rank, peer], peer))
        batch.append(dist.P2POp(dist.irecv, received[peer], peer))
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(received, whole[:, rank])


@on_ranks()
def test_a_batch_that_raises_does_not_swallow_the_next_call(rank, device):
    group, tensor = dist.new_group(), torch.ones(1, device=device)
    with pytest.raises(ValueError, match="1 tensors"), dist._coalescing_manager(group, device):
        dist.all_gather([tensor], tensor, group)
    dist.broadcast(tensor.fill_(rank), 2, group)
    assert tensor.item() == 2
    del dist.distributed_c10d._world.pg_coalesce_state[group]
    dist.destroy_process_group(group)


@on_ranks()
def test_a_ring_of_sends_that_all_come_before_the_receives(rank, device):
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    for batched in False, True:
        # Only a batch is sure to run side by side on a GPU, so there a lone send must not wait.
        size = 3_000_001 if batched or device.type == "cpu" else 101
        sent = data(rank, device, size)
        received = torch.zeros_like(sent)
        if batched:
            works = dist.batch_isend_irecv(
                [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
            )
        else:
            works = [dist.isend(sent, after), dist.irecv(received, before)]
        for work in works:
            work.wait()
        same(received, data(before, device, size))


@on_ranks()
def test_two_ranks_send_while_the_others_do_nothing(rank, device):
    group = dist.new_group()
    if rank == 1:
        dist.send(data(1, device, 4, 6).t(), dst=3, group=group)
    if rank == 3:
        tensor = torch.empty(6, 4, device=device)
        assert dist.recv(tensor, src=1, group=group) == 1
        same(tensor, data(1, device, 4, 6).t())
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks("cpu")
def test_tags_match_on_the_cpu(rank, device):
    if rank == 0:
        for work in [dist.isend(torch.tensor([tag]), 1, tag=tag) for tag in (5, 6)]:
            work.wait()
    for tag in (6, 5) if rank == 1 else ():
        dist.recv(tensor := torch.tensor([0]), 0, tag=tag)
        assert tensor.item() == tag


@on_ranks()
def test_a_bad_argument_fails_only_its_own_call(rank, device):
    four, backend = torch.ones(4, device=device), dist.group.WORLD._get_backend(device)
    for call, kind, cause in [
        (lambda: dist.all_gather_into_tensor(four, four), ValueError, "4 times 4"),
        (lambda: dist.all_gather([four], four), ValueError, "1 tensors"),
        (lambda: dist.reduce_scatter_tensor(four[:1].int(), four), TypeError, "both"),
        (lambda: dist.all_to_all_single(four[:3], four[1:]), ValueError, "3 rows"),
        (lambda: dist.all_to_all_single(four, four + 0, [1] * 4, [2] * 4), ValueError, "splits"),
        (lambda: dist.all_reduce(four.short()), TypeError, "cannot reduce"),
        (lambda: dist.all_reduce(four.int(), dist.ReduceOp.BXOR), ValueError, "no BXOR"),
        (lambda: dist.all_reduce(four.to_sparse()), ValueError, "dense"),
        (
            lambda: backend.all_gather_single(torch.ones(16, device="meta"), four),
            ValueError,
            "both",
        ),
        (lambda: dist.irecv(four), ValueError, "name the source"),
        (lambda: dist.isend(four, rank), ValueError, "no peer"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    dist.all_reduce(four)
    assert four.tolist() == [RANKS] * 4


@on_ranks("cuda")
def test_a_graph_replays_calls_on_new_data(rank, device):
    tensor, gathered = torch.zeros(1000, device=device), torch.zeros(RANKS, 1000, device=device)

    def step():
        dist.all_reduce(tensor)
        work = dist.all_gather_into_tensor(gathered, tensor + rank, async_op=True)
        work.wait()
        return gathered * 2

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    for turn in range(3):
        tensor.copy_(data(rank + turn, device, 1000))
        graph.replay()
        total = sum(data(peer + turn, device, 1000) for peer in EVERY)
        same(result, 2 * (total + torch.arange(RANKS, device=device)[:, None]))
        dist.all_reduce(tensor, async_op=True).wait()
        same(tensor, total * RANKS)
