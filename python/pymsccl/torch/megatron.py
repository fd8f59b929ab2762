"""A token dispatcher for Megatron-Core's mixture-of-experts layers."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from ._experts import Crossing, Grouped, GroupedDispatcher
from ._trainers import dispatcher_for

# Each of these reaches into one of Megatron's own dispatchers, or needs its layout of the rows.
_UNSUPPORTED = {
    "moe_shared_expert_overlap": False,
    "moe_pad_expert_input_to_capacity": False,
    "overlap_moe_expert_parallel_comm": False,
    "cuda_graph_impl": "none",
}


def use_msccl(
    model: torch.nn.Module, *, max_tokens: int, crossing: Crossing = "once_per_host"
) -> None:
    """Gives every `MoELayer` of the model our dispatcher. All ranks call it alike.

    `max_tokens` is the most that a layer gets on one rank, such as a microbatch's. `crossing` is
    as for a `GroupedDispatcher`.
    """
    layers = [it for it in model.modules() if isinstance(it, MoELayer)]
    for layer in layers:
        for name, supported in _UNSUPPORTED.items():
            if (value := getattr(layer.config, name)) != supported:
                raise ValueError(f"msccl's dispatcher needs {name}={supported!r}, not {value!r}")
    for layer in layers:
        layer.token_dispatcher = TokenDispatcher(layer, max_tokens, crossing)


class TokenDispatcher(MoETokenDispatcher):
    """Megatron calls the six methods in turn. Its experts apply the weights themselves."""

    _dispatcher: GroupedDispatcher
    _arrived: Grouped

    def __init__(self, layer: MoELayer, max_tokens: int, crossing: Crossing) -> None:
        stock, groups = layer.token_dispatcher, ProcessGroupCollection()
        groups.ep, groups.expt_tp, groups.tp_ep = stock.ep_group, stock.tp_group, stock.tp_ep_group
        super().__init__(layer.config, groups)
        self._max_tokens, self._local_experts = max_tokens, layer.num_local_experts
        self._crossing = crossing
        pads = self.config.moe_router_padding_for_quantization
        self._alignment = max(get_align_size_for_quantization(self.config), 1) if pads else 1

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Turns a flag and a weight for every expert into those of the chosen ones."""
        self._shape = tokens.shape
        # `topk` takes no booleans, and a view of them as bytes needs no kernel.
        flags = routing_map.bool().view(torch.uint8)
        is_chosen, ids = flags.topk(self.config.moe_router_topk, sorted=False)
        weights = probs.gather(1, ids)
        if self.tp_size > 1:
            # Each rank that has a part of an expert gets the token, and the combine adds the parts.
            holder, local = ids // self._local_experts, ids % self._local_experts
            first = holder * self.tp_size * self._local_experts + local
            ids = torch.cat([first + it * self._local_experts for it in range(self.tp_size)], 1)
            is_chosen, weights = (it.repeat(1, self.tp_size) for it in (is_chosen, weights))
        # A token that was dropped has fewer experts.
        self._ids = ids.where(is_chosen.view(torch.bool), -1)
        return tokens.reshape(-1, tokens.shape[-1]), weights

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        self._dispatcher = dispatcher_for(
            self.tp_ep_group,
            tokens,
            experts=self.tp_size * self.config.num_moe_experts,
            top_k=self._ids.shape[1],
            max_tokens=self._max_tokens,
            crossing=self._crossing,
            alignment=self._alignment,
        )
        self._arrived = self._dispatcher.dispatch(tokens, self._ids, weights)
        assert self._arrived.weights is not None
        return self._arrived.tokens, self._arrived.weights.to(weights.dtype)

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self._arrived.host_counts is not None
        padded = [-(-it // self._alignment) * self._alignment for it in self._arrived.host_counts]
        return rows, torch.tensor(padded, device="cpu"), weights

    def combine_preprocess(self, results: Tensor) -> Tensor:
        return results

    def token_combine(self, results: Tensor) -> Tensor:
        handle = self._arrived.handle
        # The rows would otherwise stay until this layer's next call.
        del self._arrived
        return self._dispatcher.combine(results, handle)

    def combine_postprocess(self, output: Tensor) -> Tensor:
        return output.view(self._shape)
