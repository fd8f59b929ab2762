"""What PyTorch builds on its dispatcher: compiled code, traces, fake tensors and the recorders."""

import json
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import RANKS, needs_newer_pytorch, on_ranks
from torch._C import _distributed_c10d as bindings
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@on_ranks()
def test_compiled_code_waits_for_a_call_from_outside(rank, device):
    finish = compiled(lambda it: torch.ops.c10d_functional.wait_tensor(it) * 10)
    finish(torch.ones(2, device=device))
    dist.barrier()
    time.sleep(0.3 * (rank == 1))
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(ones := torch.ones(2, device=device), async_op=True)
        assert finish(ones).tolist() == [10 * RANKS] * 2
        dist.all_reduce(ones, async_op=True).wait()
        assert bindings._get_work_registry_size() == 0


@on_ranks()
def test_calls_compile_into_one_graph(rank, device):
    def step(tensor, group):
        dist.all_reduce(tensor := tensor + 1, group=group)
        return functional.all_gather_tensor(tensor, 0, group) * 2

    halves = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    tensor = torch.tensor([1.0 * rank], device=device)
    assert compiled(lambda it: step(it, dist.group.WORLD))(tensor).tolist() == [20] * RANKS
    assert compiled(step)(tensor, halves[rank % 2]).tolist() == [[8, 12][rank % 2]] * 2
    dist.destroy_process_group(halves[rank % 2])


@on_ranks()
def test_the_all_gather_that_inductor_emits(rank, device):
    own, whole = torch.tensor([rank], device=device), torch.empty(RANKS, device=device).long()
    operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    operators.wait_tensor(operators.all_gather_into_tensor_out(own, RANKS, name, out=whole))
    assert whole.tolist() == list(range(RANKS))


@on_ranks()
def test_a_trace_has_the_call_and_replays_it(rank, device):
    def step(tensor):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor + 1

    graph = make_fx(step)(torch.ones(2, device=device))
    assert "c10d.allreduce_" in graph.code
    assert graph(torch.full((2,), rank, device=device)).tolist() == [RANKS] * 2


def every_call(rank, device, group=None):
    """Gives what each of them brought."""
    own = torch.arange(RANKS, device=device) + 10.0 * rank
    outputs = [own.clone() for _ in range(9)] + [own.new_zeros(RANKS * RANKS), own.new_zeros(1)]
    dist.all_reduce(outputs[0], dist.ReduceOp.MAX, group)
    dist.broadcast(outputs[1], 2, group, async_op=True).wait()
    dist.reduce(outputs[2], 1, group=group)
    outputs[2] *= rank == 1
    dist.all_gather(list(outputs[3].split(1)), own[:1], group)
    dist.gather(own[:1], list(outputs[4].split(1)) if rank == 3 else None, 3, group)
    dist.scatter(outputs[5][:1], list(own.split(1)) if rank == 3 else None, 3, group)
    dist.all_to_all_single(outputs[6], own, [1] * RANKS, [1] * RANKS, group)
    dist.reduce_scatter(outputs[7][:1], list(own.split(1)), group=group)
    send = dist.P2POp(dist.isend, own, (rank + 1) % RANKS, group)
    receive = dist.P2POp(dist.irecv, outputs[8], (rank - 1) % RANKS, group)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    dist.all_gather_into_tensor(outputs[9], own, group)
    dist.reduce_scatter_tensor(outputs[10], own, group=group)
    dist.barrier(group)
    return outputs


@on_ranks()
def test_comm_debug_mode_counts_calls_and_changes_none(rank, device):
    gloo = dist.new_group(backend="gloo")
    with CommDebugMode() as ours:
        outputs = every_call(rank, device)
    with CommDebugMode() as theirs:
        expected = every_call(rank, torch.device("cpu"), gloo)
    torch.testing.assert_close(outputs, expected, check_device=False)
    assert ours.get_comm_counts()[torch.ops.c10d.allreduce_] == 1
    assert ours.get_comm_counts() == theirs.get_comm_counts()
    dist.destroy_process_group(gloo)
    with CommDebugMode():
        dist.all_reduce(ones := torch.ones(1, device=device), dist._make_nccl_premul_sum(0.5))
    assert ones.item() == RANKS / 2


@on_ranks()
def test_fake_tensors_reach_no_peer(rank, device):
    import torch.distributed._tools.fake_collectives

    if rank == 0:
        with FakeTensorMode():
            dist.all_reduce(fake := torch.ones(1 << 40, device=device))
            dist.all_gather_into_tensor(fake.new_empty(RANKS << 40), fake, async_op=True).wait()
        dist.broadcast(fake, 0)
    dist.all_reduce(real := torch.ones(1, device=device))
    assert real.item() == RANKS


@on_ranks()
def test_the_profiler_sees_each_call(rank, device):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(torch.ones(9, device=device))
        dist.barrier()
    seen = [(it.name, it.input_shapes) for it in profile.events() if it.name.startswith("msccl")]
    assert seen == [("msccl:all_reduce", [[9]]), ("msccl:barrier", [])]


@needs_newer_pytorch
@on_ranks("cpu")
def test_the_flight_recorder_tells_a_stuck_call_from_an_ended_one(rank, device):
    def states():
        entries = json.loads(bindings._dump_fr_trace_json(backend="msccl"))["entries"]
        own = [it for it in entries if it["process_group"][0] == group.group_name]
        return [(it["profiling_name"], it["input_sizes"], it["state"]) for it in own]

    group = dist.new_group()
    dist.all_reduce(torch.ones(3), group=group)
    ended = ("msccl:all_reduce", [[3]], "completed")
    if rank:
        dist.barrier()
    work = dist.broadcast(torch.ones(5), 1, group, async_op=True)
    if not rank:
        assert states() == [ended, ("msccl:broadcast", [[5]], "scheduled")]
        dist.barrier()
    work.wait()
    dist.destroy_process_group(group)
