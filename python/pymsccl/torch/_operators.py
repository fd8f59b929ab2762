"""`torch.ops.msccl.dispatch` and `combine`, with their shapes and their gradients.

An operator takes only tensors and plain values, so it finds its dispatcher by a name.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import _native
from ._call import DATA_TYPES, Call
from ._channel import Channel


@dataclass(eq=False)
class Exchange:
    """All that the operators need of a dispatcher."""

    native: _native.Dispatcher
    channel: Channel
    ranks: int
    top_k: int
    id_dtype: torch.dtype
    zeroes_unused_rows: bool


RESULTS = torch.float32, torch.float16, torch.bfloat16
EXCHANGES: weakref.WeakValueDictionary[str, Exchange] = weakref.WeakValueDictionary()

# The tokens, scales, ids and weights that arrived, their counts, the routes, and the link.
Received = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _find(name: str) -> Exchange:
    if (exchange := EXCHANGES.get(name)) is None:
        raise ValueError("the dispatcher has ended with its process group")
    return exchange


def _check(
    name: str,
    tensor: Tensor | None,
    rows: int,
    width: int | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    if tensor is None:
        return
    if (
        tensor.dim() != 2
        or tensor.shape[0] != rows
        or (width is not None and tensor.shape[1] != width)
    ):
        wanted = f"[{rows}, {'any' if width is None else width}]"
        raise ValueError(f"the {name} must have the shape {wanted}, not {list(tensor.shape)}")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"the {name} must be {dtype}, not {tensor.dtype}")


@contextmanager
def _refusable(channel: Channel) -> Iterator[Call]:
    """Gives a new call, and counts it as refused if its arguments raise an error."""
    try:
        yield Call(channel.device)
    except Exception as error:
        channel.refuse(error)
        raise


def _address(call: Call, tensor: Tensor | None) -> int:
    return 0 if tensor is None else call.address(tensor, True, False)


def _allocate_received(
    tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor | None, dispatcher: str
) -> Received:
    exchange = _find(dispatcher)
    _check("ids", ids, ids.shape[0], exchange.top_k, exchange.id_dtype)
    _check("tokens", tokens, ids.shape[0])
    _check("scales", scales, ids.shape[0])
    _check("weights", weights, ids.shape[0], exchange.top_k, torch.float32)
    capacity = exchange.native.capacity

    def rows(like: Tensor | None) -> Tensor:
        if like is None:
            return tokens.new_empty(capacity, 0, dtype=torch.float32)
        make = like.new_zeros if exchange.zeroes_unused_rows else like.new_empty
        return make((capacity, like.shape[1]))

    return (
        rows(tokens),
        rows(scales),
        ids.new_empty(capacity, exchange.top_k),
        rows(weights),
        ids.new_empty(exchange.ranks, dtype=torch.int64),
        ids.new_zeros(-(-exchange.native.handle_bytes // 8), dtype=torch.int64),
        tokens.new_empty(0, dtype=torch.float32),
    )


@torch.library.custom_op("msccl::dispatch", mutates_args=())
def dispatch(
    tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor | None, dispatcher: str
) -> Received:
    exchange = _find(dispatcher)
    with _refusable(exchange.channel) as call:
        received = _allocate_received(tokens, scales, ids, weights, dispatcher)
        sent = [_address(call, it) for it in (tokens, scales, ids, weights)]
    row_bytes, scale_bytes = (it.shape[1] * it.element_size() for it in received[:2])
    *arrays, counts, routes, _ = (it.data_ptr() for it in received)
    widths = row_bytes, scale_bytes, weights is not None
    call.operations.append(exchange.native.dispatch(sent, len(ids), widths, arrays, counts, routes))
    exchange.channel.submit(call, False).wait()
    return received


def _allocate_combined(
    results: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    routes: Tensor,
    link: Tensor | None,
    dispatcher: str,
) -> Tensor:
    exchange = _find(dispatcher)
    _check("results", results, exchange.native.capacity)
    _check("weights", weights, ids.shape[0], exchange.top_k, torch.float32)
    if results.dtype not in RESULTS:
        raise TypeError(f"the results must be float32, float16 or bfloat16, not {results.dtype}")
    if routes.numel() * routes.element_size() < exchange.native.handle_bytes:
        raise ValueError("the handle is from another dispatcher")
    return results.new_empty(ids.shape[0], results.shape[1])


@torch.library.custom_op("msccl::combine", mutates_args=())
def combine(
    results: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    routes: Tensor,
    link: Tensor | None,
    dispatcher: str,
) -> Tensor:
    """The link holds nothing. It makes autograd run the backward pass of the dispatch on every
    rank, even on one whose experts got no token and so did not read what arrived.
    """
    exchange = _find(dispatcher)
    with _refusable(exchange.channel) as call:
        output = _allocate_combined(results, weights, ids, routes, link, dispatcher)
        operation = exchange.native.combine(
            _address(call, results),
            None if weights is None else _address(call, weights),
            output.data_ptr(),
            (len(ids), results.shape[1]),
            DATA_TYPES[results.dtype],
            _address(call, routes),
        )
    call.operations.append(operation)
    exchange.channel.submit(call, False).wait()
    return output


class _Context(Protocol):
    dispatcher: str
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


def _save_dispatch(
    ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, Tensor, str], output: Received
) -> None:
    _, _, ids, _, ctx.dispatcher = inputs
    _, scales, local_ids, _, _, routes, _ = output
    ctx.mark_non_differentiable(scales)
    ctx.save_for_backward(ids, local_ids, routes)


def _dispatch_backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    ids, local_ids, routes = ctx.saved_tensors
    of_tokens = of_weights = None
    if ctx.needs_input_grad[0]:
        of_tokens = combine(gradients[0], None, ids, routes, None, ctx.dispatcher)
    if ctx.needs_input_grad[3]:
        own = gradients[3].where(local_ids >= 0, 0)
        of_weights = combine(own, None, ids, routes, None, ctx.dispatcher)
    return of_tokens, None, None, of_weights, None


def _save_combine(
    ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, str], output: Tensor
) -> None:
    results, weights, ids, routes, link, ctx.dispatcher = inputs
    ctx.save_for_backward(results if ctx.needs_input_grad[1] else None, weights, ids, routes, link)


def _combine_backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    results, weights, ids, routes, link = ctx.saved_tensors
    of_results, _, local_ids, local_weights, *_ = dispatch(
        gradient, None, ids, weights, ctx.dispatcher
    )
    is_local, of_weights = local_ids >= 0, None
    if ctx.needs_input_grad[1]:
        products = (of_results.float() * results.float()).sum(1, keepdim=True)
        of_weights = combine(products.where(is_local, 0), None, ids, routes, None, ctx.dispatcher)
    if weights is not None:
        of_results = (of_results * local_weights.sum(1, keepdim=True)).to(gradient.dtype)
    if not _find(ctx.dispatcher).zeroes_unused_rows:
        of_results = of_results.where(is_local.any(1, keepdim=True), 0)
    return (
        of_results,
        of_weights,
        None,
        None,
        link if link is None else torch.zeros_like(link),
        None,
    )


dispatch.register_fake(_allocate_received)
dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
combine.register_fake(_allocate_combined)
combine.register_autograd(_combine_backward, setup_context=_save_combine)
# All ranks must make the same calls, so a compiler may neither drop, repeat nor reorder them.
dispatch.register_effect(EffectType.ORDERED)
combine.register_effect(EffectType.ORDERED)
