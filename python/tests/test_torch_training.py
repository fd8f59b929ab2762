"""Training on four ranks gives the model that one process gets from all their data."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import RANKS, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def model(seed, device):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(9, 301), nn.Tanh(), nn.Linear(301, 30), nn.Tanh(), nn.Linear(30, 3)
    ).to(device)


class Traced(nn.Sequential):
    """Dynamo compiles nothing of a model that has only PyTorch's own code."""

    def forward(self, inputs):
        return self[0](inputs)


def train(model, device, share):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    dice = torch.Generator().manual_seed(1)
    for _ in range(4):
        inputs, targets = (
            torch.randn(RANKS, 5, width, generator=dice).to(device) for width in (9, 3)
        )
        optimiser.zero_grad()
        nn.functional.mse_loss(model(inputs[share]), targets[share]).backward()
        optimiser.step()
    return list(model.parameters())


def trained_alone(device):
    start = model(0, device)
    trained = train(copy.deepcopy(start), device, slice(None))
    assert all(
        (one - other).abs().max() > 1e-3
        for one, other in zip(trained, start.parameters(), strict=True)
    )
    return trained


@on_ranks()
def test_ddp_matches_one_process(rank, device):
    # The ranks start apart, and take rank 0's weights.
    parallel = DistributedDataParallel(model(rank, device), bucket_cap_mb=0.01)
    assert_close(train(parallel, device, rank), trained_alone(device))


@on_ranks()
def test_compiled_ddp_matches_one_process(rank, device):
    graphs = []
    parallel = torch.compile(
        DistributedDataParallel(Traced(model(rank, device))),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
    )
    assert_close(train(parallel, device, rank), trained_alone(device))
    assert graphs


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
@on_ranks()
def test_ddp_takes_its_built_in_hooks(rank, device, hook):
    parallel = DistributedDataParallel(model(rank, device))
    parallel._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    trained = train(parallel, device, rank)
    assert_close(trained, trained_alone(device), rtol=0, atol=2e-4)
    assert trained[0].grad.equal(trained[0].grad.half().float()) == (hook == "FP16_COMPRESS")


def check_sharded(rank, device, mesh):
    sharded = model(0, device)
    for part in [*sharded[::2], sharded]:
        fully_shard(part, mesh=mesh)
    trained = train(sharded, device, rank)
    assert trained[0].to_local().numel() < trained[0].numel()
    assert_close([it.full_tensor() for it in trained], trained_alone(device))


@on_ranks()
def test_fsdp2_matches_one_process(rank, device):
    mesh = init_device_mesh(device.type, (RANKS,))
    assert dist.get_backend(mesh.get_group()) == "msccl"
    check_sharded(rank, device, mesh)


@on_ranks()
def test_fsdp2_with_replicas_matches_one_process(rank, device):
    check_sharded(
        rank, device, init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicas", "shards"))
    )
