"""One rank of pytorch_check.py: plain PyTorch, which knows nothing of msccl."""

import argparse
import contextlib
import ctypes
import faulthandler
import json
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # DistributedDataParallel would take seconds to import it, within a check.
import torch.distributed as dist

# Odd counts that divide by no rank count: one for the small-message plans, one for the large.
COUNTS = (37, 300_007)


@dataclass
class Rank:
    rank: int
    ranks: int
    device: torch.device

    def data(self, count: int, rank: int | None = None) -> torch.Tensor:
        """A rank's input. Small integers, so that sums are exact in any order."""
        seed = torch.Generator().manual_seed(count * 64 + (self.rank if rank is None else rank))
        return torch.randint(1, 32, (count,), generator=seed).float()

    def total(self, count: int) -> torch.Tensor:
        return torch.stack([self.data(count, rank) for rank in range(self.ranks)]).sum(0)

    def input(self, count: int) -> torch.Tensor:
        return self.data(count).to(self.device)

    def output(self, count: int) -> torch.Tensor:
        return torch.full((count,), -1.0, device=self.device)


def same(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def all_reduce(me: Rank) -> None:
    for count in COUNTS:
        tensor = me.input(count)
        dist.all_reduce(tensor)
        same(tensor, me.total(count))


def all_reduce_bfloat16_average(me: Rank) -> None:
    tensor = me.input(COUNTS[0]).bfloat16()
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    expected = me.total(COUNTS[0]) / me.ranks
    torch.testing.assert_close(tensor.cpu().float(), expected, rtol=0.02, atol=0)


def all_gather_into_tensor(me: Rank) -> None:
    for count in COUNTS:
        output = me.output(count * me.ranks)
        dist.all_gather_into_tensor(output, me.input(count))
        same(output, torch.cat([me.data(count, rank) for rank in range(me.ranks)]))


def reduce_scatter_tensor(me: Rank) -> None:
    for count in COUNTS:
        output = me.output(count)
        dist.reduce_scatter_tensor(output, me.input(count * me.ranks))
        same(output, me.total(count * me.ranks).chunk(me.ranks)[me.rank])


def broadcast(me: Rank) -> None:
    for root, count in enumerate(COUNTS):
        tensor = me.input(count)
        dist.broadcast(tensor, root)
        same(tensor, me.data(count, root))


def all_to_all_single_even(me: Rank) -> None:
    for count in COUNTS:
        whole = count * me.ranks
        output = me.output(whole)
        dist.all_to_all_single(output, me.input(whole))
        shares = [me.data(whole, rank).chunk(me.ranks)[me.rank] for rank in range(me.ranks)]
        same(output, torch.cat(shares))


def all_to_all_single_uneven(me: Rank) -> None:
    ranks = range(me.ranks)
    counts = [[(sender + 2 * receiver) % 3 * 1001 for receiver in ranks] for sender in ranks]
    sent, received = counts[me.rank], [row[me.rank] for row in counts]
    output = me.output(sum(received))
    dist.all_to_all_single(output, me.input(sum(sent)), received, sent)
    shares = [me.data(sum(row), rank).split(row)[me.rank] for rank, row in enumerate(counts)]
    same(output, torch.cat(shares))


def send_and_recv(me: Rank) -> None:
    for sender, count in enumerate(COUNTS):
        if me.rank == sender:
            dist.send(me.input(count), 1 - sender)
        elif me.rank == 1 - sender:
            output = me.output(count)
            dist.recv(output, sender)
            same(output, me.data(count, sender))


def batch_isend_irecv(me: Rank) -> None:
    count, before = COUNTS[1], (me.rank - 1) % me.ranks
    output = me.output(count)
    send = dist.P2POp(dist.isend, me.input(count), (me.rank + 1) % me.ranks)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, output, before)]):
        work.wait()
    same(output, me.data(count, before))


def barrier(me: Rank) -> None:
    """No rank leaves before the last has come. The ranks share a clock."""
    time.sleep(0.2 if me.rank == me.ranks - 1 else 0)
    came = time.monotonic()
    dist.barrier()
    left = time.monotonic()
    arrivals = [0.0] * me.ranks
    dist.all_gather_object(arrivals, came)
    if left < max(arrivals):
        raise AssertionError(f"left {max(arrivals) - left:.3f} s before the last rank came")


def new_group(me: Rank) -> None:
    members, count = [0, me.ranks - 1], COUNTS[0]
    group = dist.new_group(members)
    if me.rank in members:
        tensor = me.input(count)
        dist.all_reduce(tensor, group=group)
        same(tensor, me.data(count, members[0]) + me.data(count, members[1]))


def train(model: torch.nn.Module, batches: torch.Tensor) -> None:
    """Plain gradient descent; torch.optim takes seconds to import."""
    for batch in batches:
        model.zero_grad()
        (model(batch) - batch).square().mean().backward()
        with torch.no_grad():
            for weights in model.parameters():
                assert weights.grad is not None
                weights -= 0.5 * weights.grad


def distributed_data_parallel(me: Rank) -> None:
    def network(seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        return torch.nn.Sequential(
            torch.nn.Linear(16, 33), torch.nn.Tanh(), torch.nn.Linear(33, 16)
        )

    # The ranks start apart, so the broadcast of rank 0's weights is checked too.
    alone, own = network(0), network(me.rank)
    batches = torch.randn(4, 8 * me.ranks, 16, generator=torch.Generator().manual_seed(1))
    train(alone, batches)
    model = torch.nn.parallel.DistributedDataParallel(own.to(me.device))
    train(model, batches.chunk(me.ranks, dim=1)[me.rank].to(me.device))
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)


def registered_buffers(me: Rank) -> None:
    backend = dist.distributed_c10d._get_default_group()._get_backend(me.device)
    # PyTorch offers ncclMemAlloc only on GPUs with multicast. Its own allocator does as well.
    allocator = None
    with contextlib.suppress(RuntimeError):
        allocator = backend.mem_allocator
    pool, count = torch.cuda.MemPool(allocator), 1 << 22
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(count, device=me.device)
    for symmetric in (True, False):
        backend.register_mem_pool(pool, symm=symmetric)
        own, total = me.data(count), me.total(count)
        # After a plain registration, the peers need two calls to map the buffer.
        for _ in range(3):
            dist.all_reduce(tensor.copy_(own))
            same(tensor, total)
        backend.deregister_mem_pool(pool)
    # The peers may still have it mapped.
    KEPT.append((pool, tensor))


KEPT: list[object] = []


def cuda_graph(me: Rank) -> None:
    count = COUNTS[0]
    tensor, graph = me.input(count), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(tensor)
    for factor in (1, 2):
        tensor.copy_(me.data(count) * factor)
        graph.replay()
        same(tensor, me.total(count) * factor)


def non_blocking_start(me: Rank) -> None:
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    group, tensor = dist.new_group(pg_options=options), me.input(COUNTS[0])
    dist.all_reduce(tensor, group=group)
    same(tensor, me.total(COUNTS[0]))


def suspend_and_resume(me: Rank) -> None:
    """A graph from before the suspension still replays. PyTorch 2.11 has no call for it."""
    backend = dist.distributed_c10d._get_default_group()._get_backend(me.device)
    nccl, comm = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(backend._comm_ptr())
    tensor, graph = me.input(COUNTS[1]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(tensor)
    dist.barrier()
    awake = torch.cuda.mem_get_info()[0]
    dist.barrier()
    assert nccl.ncclCommSuspend(comm, 1) == 0
    time.sleep(0.5)
    freed = torch.cuda.mem_get_info()[0] - awake
    time.sleep(0.5)
    assert nccl.ncclCommResume(comm) == 0
    graph.replay()
    same(tensor, me.total(COUNTS[1]))
    assert freed > me.ranks * (32 << 20), f"only {freed} bytes were freed"


def shrink_group(me: Rank) -> None:
    # PyTorch takes a shrunk group for a CPU's unless its parent is bound to a device.
    group, tensor = dist.new_group(device_id=me.device), me.input(COUNTS[0])
    dist.all_reduce(tensor.clone(), group=group)
    torch.cuda.synchronize()
    if me.rank == 0:
        dist.destroy_process_group(group)
    else:
        dist.all_reduce(tensor, group=dist.shrink_group([0], group))
        same(tensor, me.total(COUNTS[0]) - me.data(COUNTS[0], 0))


def destroy_process_group(me: Rank) -> None:
    if me.device.type == "cuda":
        torch.cuda.synchronize()
    dist.destroy_process_group()


Check = Callable[[Rank], None]
ON_ANY_DEVICE: list[Check] = [
    all_reduce,
    all_reduce_bfloat16_average,
    all_gather_into_tensor,
    reduce_scatter_tensor,
    broadcast,
    all_to_all_single_even,
    all_to_all_single_uneven,
    send_and_recv,
    batch_isend_irecv,
    barrier,
    new_group,
    distributed_data_parallel,
]
# Without `device_id`, PyTorch makes communicators by unique id, on first use, and not by splitting.
WHEN_LAZY: list[Check] = [all_reduce, send_and_recv, new_group]


def checks(me: Rank, backend: str, folder: Path) -> list[tuple[str, Check]]:
    on_gpu = me.device.type == "cuda"

    def start(store: str, device: torch.device | None) -> Check:
        def init_process_group(me: Rank) -> None:
            dist.init_process_group(
                backend,
                (folder / store).as_uri(),
                timedelta(seconds=60),
                me.ranks,
                me.rank,
                device_id=device,
            )

        return init_process_group

    eager = [start("eager", me.device if on_gpu else None), *ON_ANY_DEVICE]
    lazy = [start("lazy", None), *WHEN_LAZY]
    if on_gpu:
        eager += [registered_buffers, cuda_graph, suspend_and_resume, non_blocking_start]
        lazy += [non_blocking_start, shrink_group]
    return [
        (check.__name__ + suffix, check)
        for suffix, run in (("", eager), (" (lazy start)", lazy))
        for check in [*run, destroy_process_group]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rank", type=int)
    parser.add_argument("ranks", type=int)
    parser.add_argument("backend")
    parser.add_argument("folder", type=Path)
    parser.add_argument("timeout", type=float)
    args = parser.parse_args()
    faulthandler.enable()
    device = torch.device("cuda:0" if args.backend == "nccl" else "cpu")
    me = Rank(args.rank, args.ranks, device)
    planned = checks(me, args.backend, args.folder)
    outcomes = {name: {"problem": "did not finish", "seconds": 0.0} for name, _ in planned}

    def save() -> None:
        draft = args.folder / f"{me.rank}.draft"
        draft.write_text(json.dumps(outcomes))
        draft.replace(draft.with_suffix(".json"))

    save()
    for name, check in planned:
        faulthandler.dump_traceback_later(args.timeout, exit=True)
        start, problem = time.monotonic(), ""
        try:
            check(me)
        except Exception as error:  # noqa: BLE001 - any failure is a result, and the rest still run
            traceback.print_exc()
            problem = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        outcomes[name] = {"problem": problem, "seconds": time.monotonic() - start}
        save()


if __name__ == "__main__":
    main()
