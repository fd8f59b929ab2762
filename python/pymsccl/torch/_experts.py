"""Dispatch and combine, for a mixture of experts."""

from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from . import _operators
from ._backend import indexed
from ._call import DATA_TYPES
from ._groups import backend_of

_SERIALS = count()


class Handle(NamedTuple):
    """What `combine` needs of a dispatch."""

    ids: Tensor
    routes: Tensor
    link: Tensor


class Dispatched(NamedTuple):
    """What arrived. Each tensor has `capacity` rows, packed by sender and then by token."""

    tokens: Tensor
    ids: Tensor
    """From this rank's first expert on. -1 is an expert elsewhere, and fills unused rows."""
    weights: Tensor | None
    """In float32, and zero for an expert elsewhere."""
    scales: Tensor | None
    counts: Tensor
    """The rows from each rank."""
    handle: Handle


class Dispatcher:
    """Made by all ranks of a group alike. One serves all layers, and lives as long as the group.

    The group may have any back end. Expert `e` lives on rank `e // ceil(experts / ranks)`. A row
    has at most `hidden` elements of `dtype` or of `result_dtype`, or as many bytes, and
    `scale_bytes` of scales. `result_dtype` is by default `dtype`, or bfloat16 where results cannot
    have that. `capacity` is the rows that a rank can receive, by default all that can come. Unused
    rows are zero, unless `zero_unused` is off.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype,
        device: torch.device | str,
        result_dtype: torch.dtype | None = None,
        capacity: int | None = None,
        scale_bytes: int = 0,
        id_dtype: torch.dtype = torch.int64,
        zero_unused: bool = True,
    ) -> None:
        backend = backend_of(group or dist.group.WORLD)
        result_dtype = result_dtype or (dtype if dtype in _operators.RESULTS else torch.bfloat16)
        if result_dtype not in _operators.RESULTS:
            raise TypeError(f"results are float32, float16 or bfloat16, not {result_dtype}")
        if id_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids are int32 or int64, not {id_dtype}")
        config = SimpleNamespace(
            max_tokens=max_tokens,
            capacity=capacity,
            # The weights' gradients travel as rows too.
            max_row_bytes=max(
                hidden * max(dtype.itemsize, result_dtype.itemsize), top_k * torch.float32.itemsize
            ),
            max_scale_bytes=scale_bytes,
            experts=experts,
            top_k=top_k,
            id_type=DATA_TYPES[id_dtype],
        )
        channel = backend._channel(indexed(device))
        native = channel.meet(lambda: _native.Dispatcher(channel.communicator, config))
        exchange = _operators.Exchange(
            native, channel, backend.size(), top_k, id_dtype, zero_unused
        )
        channel.dependants.append(exchange)
        self.capacity, self._id_dtype = native.capacity, id_dtype
        # torch.compile keeps its results on disk, so the name has all that they depend on.
        shapes = native.capacity, native.handle_bytes, backend.size(), zero_unused
        self._name = f"dispatcher {next(_SERIALS)} {shapes}"
        _operators.EXCHANGES[self._name] = exchange

    def dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Dispatched:
        """Sends each token once to every rank that holds one of its experts.

        `tokens` and `scales` have a row of any type for each token. `ids` and `weights` have
        `top_k` columns, and an id of -1 is no expert.
        """
        ids = ids.to(self._id_dtype)
        rows, their_scales, local_ids, their_weights, counts, routes, link = _operators.dispatch(
            tokens, scales, ids, None if weights is None else weights.float(), self._name
        )
        return Dispatched(
            rows,
            local_ids,
            None if weights is None else their_weights,
            None if scales is None else their_scales,
            counts,
            Handle(ids, routes, link),
        )

    def combine(self, results: Tensor, handle: Handle, weights: Tensor | None = None) -> Tensor:
        """Brings a result for each received row home, and adds up those of each token in float32.

        With this rank's `weights`, each result is first multiplied by the sum of the token's
        weights for the experts of the rank that it comes from.
        """
        weights = None if weights is None else weights.float()
        output: Tensor = _operators.combine(
            results, weights, handle.ids, handle.routes, handle.link, self._name
        )
        return output
