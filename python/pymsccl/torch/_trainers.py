"""What the adapters for training frameworks share."""

import weakref

import torch.distributed as dist
from torch import Tensor

from ._experts import Crossing, GroupedDispatcher

_DISPATCHERS: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, GroupedDispatcher]]
_DISPATCHERS = weakref.WeakKeyDictionary()


def dispatcher_for(
    group: dist.ProcessGroup,
    tokens: Tensor,
    *,
    experts: int,
    top_k: int,
    max_tokens: int,
    crossing: Crossing,
    alignment: int = 1,
) -> GroupedDispatcher:
    """The group's dispatcher for such tokens, which all ranks make at their first such call.

    Layers of one shape share it, since its workspace is larger than a layer's activations.
    """
    known = _DISPATCHERS.setdefault(group, {})
    rows = tokens.shape[1], tokens.dtype, tokens.device
    key = experts, top_k, max_tokens, crossing, alignment, rows
    if key not in known:
        known[key] = GroupedDispatcher(
            group,
            alignment=alignment,
            experts=experts,
            top_k=top_k,
            hidden=tokens.shape[1],
            max_tokens=max_tokens,
            dtype=tokens.dtype,
            device=tokens.device,
            crossing=crossing,
        )
    return known[key]
