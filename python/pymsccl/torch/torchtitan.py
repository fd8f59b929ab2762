"""A token dispatcher for torchtitan's mixture-of-experts layers."""

from dataclasses import dataclass

import torch_remat as remat
from torch import Tensor
from torchtitan.models.common.moe.token_dispatcher import (
    BaseEPTokenDispatcher,
    LocalDispatchMetadata,
    LocalTokenDispatcher,
)

from ._experts import Crossing, GroupedDispatcher, Handle
from ._trainers import dispatcher_for

# What a combine needs of its dispatch: the dispatcher, the rows' weights, and the handle's tensors.
Routing = tuple[GroupedDispatcher, Tensor, Tensor, Tensor, Tensor]


class TokenDispatcher(BaseEPTokenDispatcher):
    """For `TokenDispatcherTransform`. Its remat regions are those of the stock dispatcher."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        num_max_tokens_per_rank: int
        crossing: Crossing = "once_per_host"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.max_tokens, self.crossing = config.num_max_tokens_per_rank, config.crossing

    def dispatch(
        self, tokens: Tensor, scores: Tensor, ids: Tensor, own_counts: Tensor
    ) -> tuple[Tensor, Tensor, object]:
        """Gives the rows by expert, each local expert's count, and what `combine` needs."""
        # Each read of this property slices torchtitan's mesh anew, so there is only one.
        if (mesh := self.ep_mesh) is None:
            rows, counts, routing = LocalTokenDispatcher.dispatch(
                self, tokens, scores, ids, own_counts
            )
            return rows, counts, routing
        dispatcher = dispatcher_for(
            mesh.get_group(),
            tokens,
            experts=self.num_experts,
            top_k=self.top_k,
            max_tokens=self.max_tokens,
            crossing=self.crossing,
        )

        def exchange(tokens: Tensor, scores: Tensor, ids: Tensor) -> tuple[Tensor | None, ...]:
            arrived = dispatcher.dispatch(tokens, ids, scores)
            return arrived.tokens, arrived.counts, arrived.weights, *arrived.handle[:3]

        region = remat.region(
            exchange,
            self.remat_region_name("dispatch"),
            recompute=self.remat_should_recompute("dispatch"),
        )
        rows, counts, *routing = region(tokens, scores, ids)
        # The layer adds the counts up outside any region.
        remat.recompute_needs_tensor(counts)
        return rows, counts, (dispatcher, *routing)

    def combine(
        self, results: Tensor, routing: Routing | LocalDispatchMetadata, tokens: Tensor
    ) -> Tensor:
        if isinstance(routing, LocalDispatchMetadata):
            output: Tensor = LocalTokenDispatcher.combine(self, results, routing, tokens)
            return output
        dispatcher, *tensors = routing

        def exchange(results: Tensor, weights: Tensor, *handle: Tensor) -> Tensor:
            return dispatcher.combine(results, Handle(*handle), weights)

        region = remat.region(
            exchange,
            self.remat_region_name("combine"),
            recompute=self.remat_should_recompute("combine"),
        )
        output = region(results, *tensors)
        return output
