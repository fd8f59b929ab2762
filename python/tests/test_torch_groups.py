"""Subgroups, their schedules and memory, and how a group fails."""

import gc
import re
import tempfile
import threading
import time
from datetime import timedelta

import pymsccl
import pymsccl.torch
import pytest
import torch
import torch.distributed as dist
from ranks import RANKS, needs_newer_pytorch, on_ranks


def started(device, **options):
    group = dist.new_group(**options)
    dist.all_reduce(torch.ones(1, device=device), group=group)
    return group


def settled(work):
    """On a GPU, only a wait with a timeout holds up the host."""
    return work.wait(timedelta(seconds=60))


@on_ranks()
def test_subgroups_beside_another_back_end(rank, device):
    halves = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    other = dist.new_group(backend="gloo")
    half = halves[rank % 2]
    assert isinstance(half._get_backend(device), pymsccl.torch.Backend)
    assert dist.get_backend(half) == "msccl"
    dist.all_reduce(tensor := torch.tensor([rank], device=device), group=half)
    assert tensor.item() == [2, 4][rank % 2]
    dist.broadcast(tensor := torch.tensor([rank], device=device), src=2 + rank % 2, group=half)
    dist.all_reduce(tensor := tensor.cpu(), group=other)
    assert tensor.item() == 10
    dist.destroy_process_group(half)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        half.allreduce(torch.ones(1, device=device)).wait()


def relayed_all_to_all():
    program = pymsccl.Builder("by_the_next", "alltoall", RANKS)
    held = program.scratch(RANKS)
    for source in range(RANKS):
        held[(source + 1) % RANKS] = program.input[source]
        for target in range(RANKS):
            program.output[target][source] = held[(source + 1) % RANKS][target]
    return program.build()


@on_ranks()
def test_a_group_runs_its_own_schedules(rank, device):
    schedules = [relayed_all_to_all(), pymsccl.load("broadcast_ring", ranks=RANKS, root=1)]
    group = dist.new_group(pg_options=pymsccl.torch.Options(schedules))
    whole = torch.arange(RANKS * RANKS, device=device).view(RANKS, RANKS)
    for member, is_own in (group, True), (dist.group.WORLD, False):
        dist.all_to_all_single(output := torch.empty_like(whole[0]), whole[rank], group=member)
        assert output.equal(whole[:, rank])
        assert (member.last_choice(device).algorithm == "by_the_next") == is_own
    for root in 1, 2:
        dist.broadcast(output := whole[rank].clone(), src=root, group=group)
        assert output.equal(whole[root])
        assert (group.last_choice(device).algorithm == schedules[1].name) == (root == 1)
    dist.destroy_process_group(group)


@on_ranks()
def test_uneven_calls_follow_the_groups_schedule(rank, device):
    whole = torch.arange(RANKS * RANKS, device=device).view(RANKS, RANKS)
    splits = [1, 0, 2, 1]
    with tempfile.NamedTemporaryFile("r") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_DEBUG", "INFO")
        patch.setenv("NCCL_DEBUG_FILE", log.name)
        group = dist.new_group(pg_options=pymsccl.torch.Options([relayed_all_to_all()]))
        output = whole.new_empty(RANKS * splits[rank])
        dist.all_to_all_single(output, whole[rank], [splits[rank]] * RANKS, splits, group)
        assert output.equal(whole.split(splits, dim=1)[rank].flatten())
        assert re.search("alltoallv.*by_the_next", log.read())
        dist.destroy_process_group(group)


@on_ranks("cpu")
def test_schedules_that_do_not_fit_are_refused(rank, device):
    with pytest.raises(ValueError, match="is for 8 ranks, and the group has 4"):
        dist.new_group(pg_options=pymsccl.torch.Options([pymsccl.load("allreduce_ring")]))
    ours = pymsccl.load("allreduce_ring" if rank else "allreduce_tree", ranks=RANKS)
    with pytest.raises(dist.DistBackendError, match="schedule"):
        started(device, pg_options=pymsccl.torch.Options([ours]))


@on_ranks()
def test_shared_memory_gives_the_direct_form(rank, device):
    group, size = dist.new_group(), 2 << 20
    if device.type == "cuda":
        with torch.cuda.use_mem_pool(pool := pymsccl.torch.memory_pool()):
            shared = torch.empty(size, device=device)
        assert pool.snapshot()
    else:
        shared = pymsccl.torch.empty(size)
    spare = pymsccl.torch.empty(rank, 1000, device=device)
    group.register_memory(device)
    for tensor, form in (shared, "direct"), (torch.empty(size, device=device), "staged"):
        dist.all_reduce(tensor.fill_(rank), group=group)
        assert tensor.eq(6).all() and group.last_choice(device).form == form
    assert spare.shape == (rank, 1000)
    dist.destroy_process_group(group)


@on_ranks()
def test_the_back_end_allocates_shared_tensors(rank, device):
    group = dist.new_group()
    backend = group._get_backend(device)
    assert backend.supports_tensor_alloc(device)
    shared = backend.allocate_tensor(2 << 20, dtype=torch.float32, device=device)
    pymsccl.torch.register_memory(group, device)
    dist.all_reduce(shared.fill_(rank), group=group)
    assert shared.eq(6).all() and pymsccl.torch.last_choice(group, device).form == "direct"
    dist.destroy_process_group(group)


@on_ranks("cuda")
def test_a_memory_pool_is_registered_as_with_nccl(rank, device):
    group = dist.new_group()
    backend = group._get_backend(device)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(backend.mem_allocator)):
        shared = torch.empty(2 << 20, device=device)
    backend.register_mem_pool(pool)
    dist.all_reduce(shared.fill_(rank), group=group)
    assert shared.eq(6).all() and group.last_choice(device).form == "direct"
    backend.deregister_mem_pool(pool)
    dist.destroy_process_group(group)


def ranks_in(group, rank, device):
    seen = torch.empty(group.size(), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(seen, torch.tensor([rank], device=device), group=group)
    return seen.tolist()


@needs_newer_pytorch
@on_ranks()
def test_a_group_with_a_device_starts_at_once(rank, device):
    group = dist.new_group(device_id=torch.device(device.type, device.index or 0))
    assert group._get_backend(device)._channels[device]._is_connected
    assert ranks_in(group, rank, device) == [0, 1, 2, 3]
    dist.destroy_process_group(group)


@needs_newer_pytorch
@on_ranks()
def test_a_group_splits(rank, device):
    parent = dist.new_group(pg_options=pymsccl.torch.Options([relayed_all_to_all()]))
    half = dist.split_group(parent, [[0, 3], [1, 2]])
    assert ranks_in(half, rank, device) == ([0, 3] if rank in (0, 3) else [1, 2])
    ring = pymsccl.load("allgather_ring", ranks=3)
    most = dist.split_group(parent, [[1, 2, 3]], pg_options=pymsccl.torch.Options([ring]))
    assert (most == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 0)
    if rank:
        assert ranks_in(most, rank, device) == [1, 2, 3]
        assert most.last_choice(device).algorithm == ring.name
    for group in half, most, parent:
        dist.destroy_process_group(group)


@needs_newer_pytorch
@on_ranks()
def test_a_group_shrinks_round_a_rank_that_stays_away(rank, device):
    # PyTorch gives the smaller group only the device that is bound, or else the CPU.
    group = started(device, device_id=device if device.type == "cuda" else None)
    if rank != 0:
        stuck = dist.all_reduce(torch.ones(1, device=device), group=group, async_op=True)
        group = dist.shrink_group([0], group, dist.distributed_c10d.SHRINK_ABORT)
        assert ranks_in(group, rank, device) == [1, 2, 3]
        with pytest.raises(dist.DistBackendError):
            stuck.wait()
    dist.barrier()
    dist.distributed_c10d._abort_process_group(group)
    # PyTorch counts groups to name them, and the rank that stayed away has made one fewer.
    dist.all_reduce(count := torch.tensor(dist.get_pg_count()), dist.ReduceOp.MAX)
    dist.distributed_c10d._world.group_count = count.item()


@on_ranks()
def test_gloo_keeps_the_devices_that_are_named_for_it(rank, device):
    group = dist.new_group(backend="cpu:gloo,cuda:msccl")
    assert isinstance(group._get_backend(torch.device("cuda")), pymsccl.torch.Backend)
    # Only Gloo has this op.
    dist.all_reduce(flags := torch.tensor([1 << rank]), dist.ReduceOp.BOR, group)
    assert flags.item() == 15
    dist.barrier(group)
    assert ranks_in(group, rank, device) == [0, 1, 2, 3]
    assert (group.last_choice(device) is None) == (device.type == "cpu")
    dist.destroy_process_group(group)


@on_ranks()
def test_pytorchs_checks_of_each_call_can_be_switched_on(rank, device):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    gc.collect()
    assert ranks_in(group, rank, device) == [0, 1, 2, 3]
    assert group.last_choice(device)
    dist.destroy_process_group(group)


@on_ranks()
def test_only_some_ranks_give_splits(rank, device):
    rows = [[1, 1, 1, 1], [1, 0, 2, 1], [1, 3, 0, 0], [1, 0, 0, 3]]
    received = [row[rank] for row in rows]

    def exchange(group):
        output, input = torch.empty(sum(received), device=device), torch.full((4,), 1.0 * rank)
        splits = (received, rows[rank]) if rank else (None, None)
        settled(dist.all_to_all_single(output, input.to(device), *splits, group, async_op=True))
        return output.tolist()

    group = dist.new_group(pg_options=pymsccl.torch.Options(mixed_splits=True))
    assert exchange(group) == [peer for peer in range(RANKS) for _ in range(received[peer])]
    dist.destroy_process_group(group)
    group = dist.new_group()
    with pytest.raises(dist.DistBackendError, match=r"different call.*alltoallv"):
        exchange(group)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks("cpu")
def test_a_rank_that_never_starts_is_named_and_leaves_no_stale_id(rank, device):
    store = dist.PrefixStore("restarts", dist.group.WORLD.get_group_store())

    def attempt(seconds):
        timeout, options = timedelta(seconds=seconds), pymsccl.torch.Options()
        backend = pymsccl.torch.Backend(store, rank, RANKS, timeout, "again", options)
        backend.allreduce([tensor := torch.ones(1)]).wait()
        backend.shutdown()
        return tensor.item()

    dist.barrier()
    if rank != 2:
        with pytest.raises(dist.DistBackendError, match=r"rank 2.* made no call within 0\.5s"):
            attempt(0.5)
    # The others first find the id of an attempt that failed, and then of one that ended well.
    for _ in range(2):
        dist.barrier()
        time.sleep(0.2 * (rank == 0))
        assert attempt(60) == RANKS


@on_ranks()
def test_a_rank_that_stays_away_is_named_at_the_timeout(rank, device):
    group = dist.new_group(timeout=timedelta(seconds=4))
    dist.all_reduce(torch.ones(1, device=device))
    dist.all_reduce(torch.ones(1, device=device), group=group)
    if rank != 2:
        work = dist.all_reduce(torch.ones(1, device=device), group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match=r"has not ended within 0\.1s"):
            work.wait(timedelta(seconds=0.1))
        with pytest.raises(dist.DistBackendError, match="rank 2"):
            settled(work)
        assert work.is_completed()
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("is_batch", [False, True])
@on_ranks("cpu")
def test_a_program_that_polls_learns_of_a_failed_call(rank, device, is_batch):
    group = started(device)
    if is_batch:
        following, former = (rank + 1) % RANKS, (rank - 1) % RANKS
        halves = [(dist.isend, torch.ones(1), following), (dist.irecv, torch.ones(2), former)]
        (work,) = dist.batch_isend_irecv([dist.P2POp(*it, group) for it in halves])
    else:
        work = dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    assert not work.is_success()
    assert "rank" in str(work.exception())
    dist.barrier()
    dist.destroy_process_group(group)

    gloo = dist.new_group(backend="gloo")
    for work in dist.barrier(gloo, async_op=True), dist.barrier(async_op=True):
        assert work.wait() and work.is_success()
    dist.destroy_process_group(gloo)


@on_ranks()
def test_ranks_that_disagree_get_an_error(rank, device):
    group = started(device)
    with pytest.raises(dist.DistBackendError, match="different call"):
        settled(
            dist.all_reduce(torch.ones(5 + rank % 2, device=device), group=group, async_op=True)
        )
    dist.destroy_process_group(group)


@pytest.mark.parametrize("has_started", [False, True])
@on_ranks()
def test_a_call_that_one_rank_refuses_is_not_answered_by_its_next(rank, device, has_started):
    group = started(device) if has_started else dist.new_group()

    def gather(length):
        whole, own = torch.zeros(length, device=device), torch.ones(1, device=device)
        settled(dist.all_gather_into_tensor(whole, own, group=group, async_op=True))
        return whole.tolist()

    with pytest.raises(ValueError, match="elements"):
        gather(RANKS + 1)
    if has_started:
        assert gather(RANKS) == [1] * RANKS
    if rank == 1:
        with pytest.raises(ValueError, match="elements"):
            gather(RANKS + 1)
    with pytest.raises(dist.DistBackendError, match="rank 1 refused"):
        gather(RANKS)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks()
def test_a_list_of_shares_that_disagree_is_an_error(rank, device):
    group = started(device)
    sent = [torch.ones(4 if (rank, peer) == (0, 1) else 0, device=device) for peer in range(RANKS)]
    received = [torch.ones(0, device=device) for _ in range(RANKS)]
    work = dist.all_to_all(received, sent, group=group, async_op=True)
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="sent 16 bytes, and rank 1 receives 0"):
            settled(work)
    dist.barrier()
    dist.distributed_c10d._abort_process_group(group)


@pytest.mark.parametrize("has_started", [False, True])
@on_ranks()
def test_abort_frees_a_call_that_waits(rank, device, has_started):
    group = started(device) if has_started else dist.new_group()
    dist.barrier()
    if rank != 3:
        start, timer = time.monotonic(), threading.Timer(0.3, group.abort)
        timer.start()
        with pytest.raises(dist.DistBackendError):
            settled(dist.all_reduce(torch.ones(1, device=device), group=group, async_op=True))
        timer.join()
        assert time.monotonic() - start < 30
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(1, device=device), group=group)
    dist.barrier()
    dist.distributed_c10d._abort_process_group(group)


@on_ranks("cpu")
def test_an_unanswered_receive_does_not_hold_up_the_end(rank, device):
    group = dist.new_group()
    work = dist.irecv(torch.ones(1), (rank + 1) % RANKS, group=group)
    assert not work.is_completed()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="aborted"):
        work.wait()


@on_ranks("cuda")
def test_a_failed_call_holds_its_stream_until_its_error_is_raised(rank, device):
    group = started(device)
    work = group._get_backend(device).allreduce([torch.ones(5 + rank % 2, device=device)])
    while not work.is_completed():
        time.sleep(0.01)
    time.sleep(0.3)
    assert work.ended.is_pending()
    with pytest.raises(dist.DistBackendError, match="different call"):
        work.wait()
    torch.cuda.synchronize()
    dist.barrier()
    dist.destroy_process_group(group)
