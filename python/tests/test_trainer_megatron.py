"""Megatron-Core's own MoE layer on our dispatcher, against the same layer on its stock one."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import RANKS, on_ranks

HIDDEN, EXPERTS, TOKENS = 16, 8, 10


def with_listed_splits(
    *tensors, output_split_sizes, input_split_sizes, real=dist.all_to_all_single, **rest
):
    """Megatron turns only splits on a GPU into arrays, and PyTorch 2.16 refuses tensors."""
    return real(*tensors, output_split_sizes.tolist(), input_split_sizes.tolist(), **rest)


@contextlib.contextmanager
def on_bare_pytorch(device):
    """Lets Megatron's layer run without Transformer Engine, and without a GPU if there is none."""
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    with contextlib.ExitStack() as changes:
        # Release 0.16 reads this name, and defines it only if Transformer Engine is there.
        changes.enter_context(mock.patch.object(moe_utils, "te_general_gemm", None, create=True))
        # The class keeps its first stream, which may be the mock of an earlier test on the CPU.
        stock = token_dispatcher.MoEAlltoAllTokenDispatcher
        changes.enter_context(mock.patch.object(stock, "cuda_dtoh_stream", None))
        if device.type == "cpu":
            # The router moves itself to the current GPU, and counts are read on a stream.
            streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
            changes.enter_context(
                mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams)
            )
            changes.enter_context(mock.patch.object(dist, "all_to_all_single", with_listed_splits))
            # Inductor would spend minutes in the C++ compiler.
            changes.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def layer_on(device, expert_parts=1, **changes):
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes = {
        "expert_model_parallel_size": RANKS // expert_parts,
        "expert_tensor_parallel_size": expert_parts,
    }
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=2,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=24,
        moe_router_topk=3,
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type="none",
        add_bias_linear=False,
        use_cpu_initialization=True,
        init_method_std=0.3,
        **sizes,
        **changes,
    )
    torch.manual_seed(0)
    spec = get_gpt_layer_local_spec(num_experts=EXPERTS).submodules.mlp
    layer = spec(config=config).to(device)
    layer.set_layer_number(1)
    dice = torch.Generator().manual_seed(dist.get_rank())
    for weight in layer.experts.parameters():
        weight.data.copy_(torch.randn(weight.shape, generator=dice) / 4)
    return layer


def step(layer, rank, device):
    """The output, and the gradients of the tokens and of every parameter."""
    dice = torch.Generator().manual_seed(rank)
    tokens, slope = torch.randn(2, TOKENS - rank, 1, HIDDEN, generator=dice).to(device)
    output, _ = layer(tokens.requires_grad_())
    return output, torch.autograd.grad(output, [tokens, *layer.parameters()], slope)


CASES = {
    "plain": {},
    "experts in two parts": {"expert_parts": 2},
    "dropped tokens": {"moe_expert_capacity_factor": 0.7},
    "a shared expert": {"moe_shared_expert_intermediate_size": 8},
}


@pytest.mark.parametrize("case", CASES)
@on_ranks()
def test_the_layer_matches_the_stock_one(rank, device, case):
    from pymsccl.torch.megatron import use_msccl

    with on_bare_pytorch(device):
        layer = layer_on(device, **CASES[case])
        expected = step(layer, rank, device)
        use_msccl(layer, max_tokens=TOKENS)
        with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
            torch.testing.assert_close(step(layer, rank, device), expected, rtol=1e-4, atol=1e-4)


@on_ranks()
def test_groups_are_padded_for_quantised_products(rank, device):
    from pymsccl.torch import megatron

    with on_bare_pytorch(device):
        layer, counts = layer_on(device), []
        expected = step(layer, rank, device)
        # Megatron accepts this setting only with Transformer Engine.
        layer.config = copy.copy(layer.config)
        layer.config.moe_router_padding_for_quantization = True
        with mock.patch.object(megatron, "get_align_size_for_quantization", return_value=16):
            megatron.use_msccl(layer, max_tokens=TOKENS)
        layer.experts.register_forward_pre_hook(lambda _, it: counts.extend(it[1].tolist()))
        torch.testing.assert_close(step(layer, rank, device), expected, rtol=1e-4, atol=1e-4)
        assert any(counts) and all(it % 16 == 0 for it in counts)


@on_ranks()
def test_what_the_adapter_lacks_is_refused(rank, device):
    from pymsccl.torch.megatron import use_msccl

    with on_bare_pytorch(device):
        layer = layer_on(
            device, moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True
        )
        with pytest.raises(ValueError, match="needs moe_pad_expert_input_to_capacity=False"):
            use_msccl(layer, max_tokens=TOKENS)
        use_msccl(layer := layer_on(device), max_tokens=TOKENS, crossing="twice")
        with pytest.raises(ValueError, match="crossing is once_per_host"):
            step(layer, rank, device)
