"""Jobs whose processes start and end as they will."""

import subprocess
import sys

import pytest

START = """
import os, sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
def start():
    dist.init_process_group("msccl", store=dist.FileStore(sys.argv[2]), rank=rank, world_size=2)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 2
start()
"""


@pytest.fixture
def job(tmp_path):
    """Gives the exit status and the standard error of each of two ranks."""
    processes = []

    def run(script):
        for rank in "01":
            command = [sys.executable, "-c", START + script, rank, tmp_path / "store"]
            processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        errors = [process.communicate(timeout=120)[1] for process in processes]
        return [process.returncode for process in processes], errors

    yield run
    for process in processes:
        process.kill()


def test_a_rank_that_dies_is_named(job):
    statuses, errors = job("os._exit(9) if rank else dist.all_reduce(torch.ones(1))")
    assert statuses == [1, 9] and "DistBackendError" in errors[0] and "lost rank 1" in errors[0]


def test_a_job_can_start_again_on_its_store_and_end_with_calls_pending(job):
    statuses, errors = job("""
dist.destroy_process_group()
start()
# Plain calls put no kernel of ours in the way of other groups' calls.
assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
dist.irecv(torch.ones(1), 1 - rank)
dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True) if rank else None
""")
    assert statuses == [0, 0], errors
