"""Records a job on two posed hosts, asks for advice, and runs the job again with the schedules."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ranks import PRELOADED, SECONDS

RANKS, HOSTS, STEPS = 8, 2, 6


def train(rank: int, folder: Path, variables: dict[str, str]) -> None:
    import torch
    import torch.distributed as dist

    os.environ.update(variables, NCCL_HOSTID=f"host{rank * HOSTS // RANKS}")
    torch.set_num_threads(1)
    dist.init_process_group("msccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
    # Small whole numbers have the same sum in any order.
    random = torch.Generator().manual_seed(rank)

    def numbers(*shape: int) -> torch.Tensor:
        return torch.randint(-4, 5, shape, generator=random).float()

    layer = torch.nn.Linear(16, 4, bias=False)
    layer.weight.data = numbers(4, 16)
    model, results = torch.nn.parallel.DistributedDataParallel(layer), []
    for _ in range(STEPS):
        dist.broadcast(batch := numbers(256, 16), 0)
        model(batch + rank).sum().backward()
        dist.reduce_scatter_tensor(shard := torch.empty(1 << 17), numbers(1 << 20))
        splits = [(rank + peer) % 3 for peer in range(RANKS)]
        rows = torch.empty(sum(splits), 5)
        dist.all_to_all_single(rows, numbers(sum(splits), 5), splits, splits)
        results += [batch, layer.weight.grad.clone(), shard, rows]
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def run_job(folder: Path, **variables: str) -> tuple[list[Any], str]:
    """Gives each rank's results, and the log."""
    import torch

    folder.mkdir()
    log = folder / "log"
    variables |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(log), "NCCL_SOCKET_IFNAME": "lo"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    processes = [context.Process(target=train, args=(it, folder, variables)) for it in range(RANKS)]
    deadline = time.monotonic() + SECONDS
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(deadline - time.monotonic())
        assert [process.exitcode for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)], log.read_text()


def advise(*words: object) -> tuple[dict[str, Any], str]:
    command = [sys.executable, "-m", "pymsccl", "advise", "--json", *map(str, words)]
    ended = subprocess.run(command, check=True, capture_output=True, text=True)
    return json.loads(ended.stdout), ended.stderr


def test_the_advised_schedules_run_and_give_the_same_results(tmp_path: Path) -> None:
    import torch

    before, _ = run_job(tmp_path / "before", MSCCL_RECORD=str(tmp_path / "record"))
    advice, told = advise(tmp_path / "record", "-o", tmp_path / "schedules")
    entries = {(it["kind"], it["bytes"]): it for it in advice["entries"]}
    for call in ("broadcast", 16 << 10), ("allreduce", 256), ("reducescatter", 4 << 20):
        entry = entries[call]
        assert (entry["calls"], entry["ranks"], entry["nodes"]) == (STEPS, RANKS, HOSTS)
        assert entry["ran"]["algorithm"] == entry["selected"] and entry["measured_us"] > 0
    assert entries["alltoallv", 9 * 5 * 4]["calls"] == STEPS
    advised = {call: it["best"]["file"] for call, it in entries.items() if it["gain"] > 1}
    assert advised

    name, folder = re.search(r"(MSCCL_ALGO_DIR)=(\S+)", told).groups()
    again = {name: folder, "MSCCL_RECORD": str(tmp_path / "again")}
    after, log = run_job(tmp_path / "after", **again)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    for file in advised.values():
        ranks = re.findall(rf"\[(\d+)\] MSCCL INFO .*\({re.escape(folder)}/{file}\)", log)
        assert set(map(int, ranks)) == set(range(RANKS))
    for entry in advise(tmp_path / "again", "--top", 0)[0]["entries"]:
        file = advised.get((entry["kind"], entry["bytes"]))
        assert entry["ran"]["source"] == (f"{folder}/{file}" if file else "built-in")
