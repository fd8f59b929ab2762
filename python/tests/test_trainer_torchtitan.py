"""torchtitan's own MoE layer on our dispatcher, against the same layer on its stock one."""

from unittest import mock

import pytest
import torch
from ranks import RANKS, on_ranks
from torch.distributed.device_mesh import init_device_mesh

HIDDEN, EXPERTS, TOP_K, TOKENS = 16, 8, 3, 12


def layers_on(rank, device, is_parallel):
    """The stock layer and ours, with the same weights. Each has only its rank's experts."""
    from pymsccl.torch.torchtitan import TokenDispatcher
    from torchtitan.config.transform import TokenDispatcherTransform
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.common import activation, config_utils

    dense, sparse = (
        init_device_mesh(device.type, (RANKS,), mesh_dim_names=(it,)) for it in ("dp", "ep")
    )
    set_spmd_meshes(
        dense_mesh=dense, sparse_mesh=sparse if is_parallel else None, dense_sp_enabled=False
    )
    shape = {"num_experts": EXPERTS, "top_k": TOP_K}
    config = config_utils.make_moe_config(
        num_experts=EXPERTS,
        enable_sp=False,
        router=config_utils.make_router_config(
            dim=HIDDEN, gate_param_init={}, score_func=activation.Softmax.Config(), **shape
        ),
        routed_experts=config_utils.make_routed_experts_config(
            dim=HIDDEN, hidden_dim=32, param_init={}, enable_ep=is_parallel, **shape
        ),
    )
    stock = config.build()
    transform = TokenDispatcherTransform(dispatcher=TokenDispatcher, num_max_tokens_per_rank=TOKENS)
    ours = transform.transform(config).build()
    for layer in stock, ours:
        dice = torch.Generator().manual_seed(0)
        for name, weight in layer.named_parameters():
            values = torch.randn(weight.shape, generator=dice) / 4
            is_shared_out = is_parallel and name.startswith("routed_experts")
            weight.data = values.chunk(RANKS)[rank].clone() if is_shared_out else values
    return stock.to(device), ours.to(device)


def step(layer, rank, device, forward=None):
    """The output, and the gradients of the tokens and of every parameter."""
    dice = torch.Generator().manual_seed(rank)
    tokens, slope = torch.randn(2, TOKENS, HIDDEN, generator=dice).to(device)
    layer.zero_grad()
    output = (forward or layer)(tokens.requires_grad_())
    # torchtitan's trainer does the same, since remat needs meshes that only this thread knows.
    with torch.autograd.set_multithreading_enabled(False):
        output.backward(slope)
    return output, tokens.grad, [it.grad for it in layer.parameters()]


def assert_close(found, expected):
    # The experts compute in bfloat16, and a sum in another order can round their gradients apart.
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("is_parallel", [True, False])
@on_ranks()
def test_the_layer_matches_the_stock_one(rank, device, is_parallel):
    from pymsccl.torch import GroupedDispatcher

    stock, ours = layers_on(rank, device, is_parallel)
    expected = step(stock, rank, device)
    real = GroupedDispatcher.dispatch
    with mock.patch.object(GroupedDispatcher, "dispatch", autospec=True, side_effect=real) as calls:
        assert_close(step(ours, rank, device), expected)
    assert calls.call_count == is_parallel


@pytest.mark.parametrize("saved", ["nothing", "*dispatch", "*combine", "*token_dispatcher*"])
@on_ranks()
def test_remat_saves_or_repeats_the_calls(rank, device, saved):
    import torch_remat as remat
    from pymsccl.torch import GroupedDispatcher

    stock, ours = layers_on(rank, device, True)
    expected = step(stock, rank, device)
    ours.configure_remat_regions([saved])
    real = GroupedDispatcher.dispatch
    with mock.patch.object(GroupedDispatcher, "dispatch", autospec=True, side_effect=real) as calls:
        assert_close(step(ours, rank, device, remat.checkpoint()(ours)), expected)
    assert calls.call_count == (1 if "dispatch" in saved else 2)
