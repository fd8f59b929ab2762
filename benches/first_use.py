#!/usr/bin/env python3
"""Times start-up and the first call of each type and op, in two processes that share GPU 0.

Run it twice with a new MSCCL_CACHE_DIR, for an empty cache and a full one. It needs PyTorch, and
libnccl.so in LD_PRELOAD.
"""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

CALLS = [
    (torch.float32, dist.ReduceOp.SUM),
    (torch.bfloat16, dist.ReduceOp.SUM),
    (torch.float16, dist.ReduceOp.MAX),
    (torch.int8, dist.ReduceOp.AVG),
    (torch.float64, dist.ReduceOp.PRODUCT),
]


def run(rank: int, store: Path) -> None:
    device = torch.device("cuda:0")
    tensors = [torch.ones(1024, dtype=dtype, device=device) for dtype, _ in CALLS]
    torch.cuda.synchronize()
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    times = {}
    start = time.monotonic()
    group = dist.new_group(backend="nccl", device_id=device)
    times["start-up"] = time.monotonic() - start
    for tensor, (dtype, op) in zip(tensors, CALLS, strict=True):
        start = time.monotonic()
        dist.all_reduce(tensor, op, group)
        torch.cuda.synchronize()
        times[f"{dtype} {op.name}"] = time.monotonic() - start
        assert (tensor.cpu() == (2 if op == dist.ReduceOp.SUM else 1)).all()
    if rank == 0:
        print("".join(f"{name:24} {seconds:6.3f} s\n" for name, seconds in times.items()), end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (Path(folder) / "store",), 2)
