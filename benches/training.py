"""What collectives cost a PyTorch job, whose ranks are processes that also compute.

    msccl exec -- torchrun --nproc-per-node 2 benches/training.py step late
    msccl exec -- torchrun --nproc-per-node 8 benches/training.py graph

For NCCL's figures, preload that in place of `msccl exec`. Processes that share a GPU run at once
only under NVIDIA's MPS, and NCCL then needs 2.30.3 or later and NCCL_MULTI_RANK_GPU_ENABLE=1.
Time the second run: the first ends before all of msccl's kernels are compiled and cached.

step   A transformer's forward and backward pass: alone, under DDP and under FSDP2.
late   A matrix product beside a call that waits for a late peer, over its time beside none.
graph  All-reduces of ordinary tensors in a graph, with a small kernel before each.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, HEADS, BATCH, SEQUENCE = 8, 2048, 16, 4, 1024
PRODUCT_SIDE = 8192
# The late rank's delay, and how long into it the other starts its products.
LATE_SECONDS, SETTLING_SECONDS = 0.12, 0.03


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


def meet() -> None:
    dist.barrier()
    torch.cuda.synchronize()


def step_seconds(parallelism: str) -> float:
    layers = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, device="cuda")
        for _ in range(LAYERS)
    ]
    model: nn.Module = nn.Sequential(*layers).to(torch.bfloat16)
    if parallelism == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif parallelism == "FSDP2":
        for part in [*layers, model]:
            fully_shard(part)
    activations = torch.randn(BATCH, SEQUENCE, WIDTH, dtype=torch.bfloat16, device="cuda")

    def step() -> None:
        loss: Any = model(activations).float().square().mean()
        loss.backward()
        torch.cuda.synchronize()

    times = []
    for _ in range(25):
        meet()
        times.append(seconds(step))
        model.zero_grad()
    return statistics.median(times[5:])


def step() -> None:
    for parallelism in ("no collectives", "DDP", "FSDP2"):
        report(f"step, {parallelism}: {step_seconds(parallelism) * 1e3:.1f} ms")


def product_seconds(matrix: torch.Tensor, call: Callable[[], Any] | None) -> float:
    """Rank 0's, while the other ranks put off their part of the call."""
    meet()
    time.sleep(0 if dist.get_rank() == 0 else LATE_SECONDS)
    pending, times = call() if call else None, [0.0]
    if dist.get_rank() == 0:
        time.sleep(SETTLING_SECONDS)
        times = [seconds(lambda: matrix @ matrix) for _ in range(3)]
    if pending:
        pending.wait()
    return statistics.median(times)


def late() -> None:
    matrix = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, dtype=torch.bfloat16, device="cuda")
    pair = {0: lambda data: dist.irecv(data, 1), 1: lambda data: dist.isend(data, 0)}
    calls: dict[str, Callable[[torch.Tensor], Any]] = {
        "receive": pair.get(dist.get_rank(), lambda data: None),
        "all-reduce": lambda data: dist.all_reduce(data, async_op=True),
    }

    def slowdown(call: Callable[[torch.Tensor], Any], size: int) -> float:
        data = torch.zeros(size // 4, device="cuda")
        # The first turn loads kernels, and is left out.
        turns = [
            (product_seconds(matrix, None), product_seconds(matrix, lambda: call(data)))
            for _ in range(4)
        ]
        return statistics.median(beside / alone if alone else 0 for alone, beside in turns[1:])

    for name, call in calls.items():
        for size in (64 << 10, 4 << 20, 64 << 20):
            report(
                f"product beside a waiting {name} of {size >> 10} KiB: {slowdown(call, size):.2f}"
            )


def graph_microseconds(size: int, calls: int) -> float:
    data, small = torch.ones(size // 2, dtype=torch.bfloat16, device="cuda"), torch.zeros(1).cuda()
    dist.all_reduce(data)
    meet()
    recorded = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recorded):
        for _ in range(calls):
            small.add_(1)
            dist.all_reduce(data)
    times = []
    for _ in range(8):
        data.fill_(1)
        meet()
        times.append(seconds(recorded.replay))
    if not bool((data == float(dist.get_world_size()) ** calls).all()):
        raise RuntimeError(f"an all-reduce of {size} bytes gave a wrong sum")
    return statistics.median(times[1:]) / calls * 1e6


def graph() -> None:
    for size in (4 << 20, 32 << 20):
        report(f"all-reduce of {size >> 20} MiB in a graph: {graph_microseconds(size, 40):.1f} us")


def main() -> None:
    benchmarks = {"step": step, "late": late, "graph": graph}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    names = parser.parse_args().benchmarks
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    for name in names:
        benchmarks[name]()
    meet()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
