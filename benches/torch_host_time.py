"""The host's time for a small call of torch.distributed, on msccl's group and on PyTorch's own.

torchrun --nproc-per-node 2 benches/torch_host_time.py

Both groups are in the same processes, and take turns round by round. A round times only the making
of its calls, and then waits for the GPU. A figure is the median round on the slowest rank. Ranks
that share a GPU need NCCL 2.30.3 or later, preloaded, and NCCL_MULTI_RANK_GPU_ENABLE=1.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def calls(group: dist.ProcessGroup | None, size: int) -> dict[str, Callable[[], Any]]:
    ranks = dist.get_world_size()
    whole, other = torch.zeros(2, size // 4 // ranks * ranks, device="cuda")
    share = torch.zeros(len(whole) // ranks, device="cuda")

    def asynchronous() -> None:
        work: Any = dist.all_reduce(whole, group=group, async_op=True)
        work.wait()

    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_reduce, async and wait": asynchronous,
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(whole, share, group=group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(share, whole, group=group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
    }


def microseconds(call: Callable[[], Any], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return elapsed / times * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bytes", type=int, default=1024, help="a rank's larger buffer")
    parser.add_argument("--calls", type=int, default=50, help="in a round")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    ours: Any = dist.new_group(backend="msccl")
    contenders = calls(ours, args.bytes), calls(dist.group.WORLD, args.bytes)
    lines = [f"{'microseconds a call':28}{'msccl':>8}{'nccl':>8}"]
    for name in contenders[0]:
        for it in contenders:
            microseconds(it[name], 3)
        rounds = [
            [microseconds(it[name], args.calls) for it in contenders] for _ in range(args.rounds)
        ]
        medians = torch.tensor(
            [statistics.median(times) for times in zip(*rounds, strict=True)], device="cpu"
        )
        dist.all_reduce(medians, dist.ReduceOp.MAX, ours)
        lines.append(f"{name:28}{medians[0]:8.1f}{medians[1]:8.1f}")
    if dist.get_rank() == 0:
        print(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks", *lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
