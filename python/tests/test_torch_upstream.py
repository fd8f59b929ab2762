"""The tests of torch.distributed that ship in PyTorch's wheel, on our four ranks."""

import functools
import os
import re
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import RANKS, on_ranks

SOURCE = (
    Path(find_spec("torch").origin).parent / "testing/_internal/distributed/distributed_test.py"
)
# The others need a GPU for each rank, another back end or package, or what the manual says we lack.
TAKEN = (
    r"(all_)?(reduce|gather)|scatter|all_to_all|broadcast|barrier|send_recv|isend|irecv"
    r"|batch_isend_irecv_gloo|destroy|get_(backend|future|rank_size)|new_subgroups_with_group"
    r"|DistributedDataParallelCPU|ddp_create_graph|static_graph_api|grads_same"
)
LEFT_OUT = r"cuda|nccl|any_source|timeout|broadcast_object_list"
NAMES = [
    name
    for name in re.findall(r"def test_(\w+)", SOURCE.read_text())
    if re.match(TAKEN, name) and not re.search(LEFT_OUT, name)
]
# The tests skip themselves by the back end's name. Of the names they know, MPI's lets the most run.
as_mpi = mock.patch.dict(os.environ, BACKEND="mpi", WORLD_SIZE=str(RANKS))


@functools.cache
def suite():
    from torch.testing._internal.common_distributed import DistTestCases
    from torch.testing._internal.common_utils import TestCase

    for feature in "ddp", "subgroup":
        DistTestCases.backend_feature[feature] |= {"mpi", "msccl"}
    from torch.testing._internal.distributed import distributed_test

    distributed_test.BACKEND = "msccl"

    class Suite(distributed_test.DistributedTest._DistTestBase, TestCase):
        rank, world_size = dist.get_rank(), RANKS

        def _barrier(self, wait_for=None, timeout=None):
            """PyTorch's own polls files, to keep a rank's process from ending early."""

    return Suite


def test_the_patterns_still_find_them():
    assert len(NAMES) >= 100


@pytest.mark.parametrize("name", NAMES)
@on_ranks("cpu")
def test_pytorchs_own(rank, device, name):
    """One that skips itself raises, and so fails."""
    groups = dist.distributed_c10d._world.pg_map
    earlier = set(groups)
    with as_mpi:
        getattr(suite()(f"test_{name}"), f"test_{name}")()
    dist.barrier()
    for group in set(groups) - earlier:
        dist.destroy_process_group(group)
