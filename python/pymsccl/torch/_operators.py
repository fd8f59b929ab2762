"""`torch.ops.msccl.dispatch` and `combine`, with their shapes and their gradients.

An operator takes only tensors and plain values, so it finds its dispatcher by a name.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import _native
from ._call import DATA_TYPES, Call
from ._channel import Channel
from ._work import DONE, Work


@dataclass(eq=False)
class Exchange:
    """All that the operators need of a dispatcher."""

    native: _native.Dispatcher
    channel: Channel
    ranks: int
    experts: int
    top_k: int
    id_dtype: torch.dtype
    # `None` where every row is in use.
    zeroes_unused_rows: bool | None
    is_grouped: bool
    is_padded: bool
    # That of the latest operator that only started its call. An operator can return only tensors.
    started: Work = DONE


RESULTS = torch.float32, torch.float16, torch.bfloat16
EXCHANGES: weakref.WeakValueDictionary[str, Exchange] = weakref.WeakValueDictionary()

# The tokens, scales, ids and weights that arrived, their counts and offsets, the routes, the link.
Received = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _find(name: str) -> Exchange:
    if (exchange := EXCHANGES.get(name)) is None:
        raise ValueError("the dispatcher has ended with its process group")
    return exchange


def _fits(size: int, wanted: int | None) -> bool:
    return wanted is None or size == wanted


def _check(
    name: str, tensor: Tensor | None, shape: list[int | None], dtype: torch.dtype | None = None
) -> None:
    """A size of `None` in `shape` may be any."""
    if tensor is None:
        return
    sizes = tensor.shape
    if len(sizes) != len(shape) or not all(map(_fits, sizes, shape)):
        wanted = ", ".join("any" if it is None else str(it) for it in shape)
        raise ValueError(f"the {name} must have the shape [{wanted}], not {list(tensor.shape)}")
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


def _submit(exchange: Exchange, call: Call, outputs: list[Tensor], only_starts: bool) -> None:
    call.tensors += outputs
    work = exchange.channel.submit(call, only_starts)
    if only_starts:
        exchange.started = work
    else:
        work.wait()


def _check_routing(exchange: Exchange, ids: Tensor, slots: Tensor | None) -> None:
    _check("ids", ids, [ids.shape[0], exchange.top_k], exchange.id_dtype)
    _check("slots", slots, [exchange.experts], torch.int32)


def _new_routes(exchange: Exchange, like: Tensor) -> Tensor:
    return like.new_empty(-(-exchange.native.handle_bytes // 8), dtype=torch.int64)


def _allocate_received(
    tokens: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    slots: Tensor | None,
    rows: int,
    dispatcher: str,
    only_starts: bool = False,
) -> Received:
    exchange = _find(dispatcher)
    _check_routing(exchange, ids, slots)
    _check("tokens", tokens, [ids.shape[0], None])
    _check("scales", scales, [ids.shape[0], None])
    _check("weights", weights, [ids.shape[0], exchange.top_k], torch.float32)
    if not exchange.is_grouped and rows != exchange.native.capacity:
        raise ValueError(f"{exchange.native.capacity} rows arrive, not {rows}")

    def array(like: Tensor | None, is_one_number: bool = False) -> Tensor:
        if like is None:
            return tokens.new_empty(rows, 0, dtype=torch.float32)
        make = like.new_zeros if exchange.zeroes_unused_rows else like.new_empty
        return make((rows,) if is_one_number else (rows, like.shape[1]))

    groups = exchange.native.slots_per_rank if exchange.is_grouped else exchange.ranks
    return (
        array(tokens),
        array(scales),
        ids.new_empty(rows, exchange.top_k),
        array(weights, exchange.is_grouped),
        ids.new_empty(groups, dtype=torch.int64),
        ids.new_empty(groups + 1 if exchange.is_grouped else 0, dtype=torch.int64),
        _new_routes(exchange, ids),
        tokens.new_empty(0, dtype=torch.float32),
    )


def _row_bytes(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.shape[1] * rows.element_size()


def _add_dispatch(
    exchange: Exchange,
    call: Call,
    sent: tuple[Tensor | None, Tensor | None, Tensor, Tensor | None],
    slots: Tensor | None,
    outputs: Sequence[Tensor | None],
) -> None:
    """`outputs` are as `Received` up to the routes, with `None` for those that are not wanted."""
    tokens, scales, ids, weights = sent
    *arrays, counts, offsets, routes = (0 if it is None else it.data_ptr() for it in outputs)
    rows = outputs[0] if exchange.is_grouped else None
    described = SimpleNamespace(
        sent=[_address(call, it) for it in sent],
        tokens=ids.shape[0],
        row_bytes=_row_bytes(tokens),
        scale_bytes=_row_bytes(scales),
        has_weights=weights is not None,
        slots=None if slots is None else _address(call, slots),
        received=arrays,
        grouped_rows=None if rows is None else rows.shape[0],
        counts=counts,
        offsets=None if rows is None else offsets,
        handle=routes,
    )
    call.operations.append(exchange.native.dispatch(described))


@torch.library.custom_op("msccl::dispatch", mutates_args=())
def dispatch(
    tokens: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    slots: Tensor | None,
    rows: int,
    dispatcher: str,
    only_starts: bool = False,
) -> Received:
    exchange = _find(dispatcher)
    with _refusable(exchange.channel) as call:
        received = _allocate_received(tokens, scales, ids, weights, slots, rows, dispatcher)
        _add_dispatch(exchange, call, (tokens, scales, ids, weights), slots, received[:-1])
    _submit(exchange, call, list(received), only_starts)
    return received


@torch.library.custom_op("msccl::count_rows", mutates_args=())
def count_rows(ids: Tensor, slots: Tensor | None, dispatcher: str) -> Tensor:
    """The rows that each local expert would get. It is a dispatch of tokens that have no bytes."""
    exchange = _find(dispatcher)
    with _refusable(exchange.channel) as call:
        counts, routes = _allocate_counts(ids, slots, dispatcher), _new_routes(exchange, ids)
        outputs = None, None, None, None, counts, None, routes
        _add_dispatch(exchange, call, (None, None, ids, None), slots, outputs)
    _submit(exchange, call, [counts, routes], False)
    return counts


def _allocate_counts(ids: Tensor, slots: Tensor | None, dispatcher: str) -> Tensor:
    exchange = _find(dispatcher)
    _check_routing(exchange, ids, slots)
    if not exchange.is_grouped:
        raise ValueError("only a dispatcher that groups by expert counts its experts' rows")
    return ids.new_empty(exchange.native.slots_per_rank, dtype=torch.int64)


def _allocate_combined(
    results: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    slots: Tensor | None,
    routes: Tensor,
    link: Tensor | None,
    dispatcher: str,
    only_starts: bool = False,
) -> Tensor:
    exchange = _find(dispatcher)
    if exchange.is_grouped:
        _check("results", results, [None, None])
        _check("weights", weights, [results.shape[0]], torch.float32)
    else:
        _check("results", results, [exchange.native.capacity, None])
        _check("weights", weights, [ids.shape[0], exchange.top_k], torch.float32)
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
    slots: Tensor | None,
    routes: Tensor,
    link: Tensor | None,
    dispatcher: str,
    only_starts: bool = False,
) -> Tensor:
    """The link holds nothing. It makes autograd run the backward pass of the dispatch on every
    rank, even on one whose experts got no token and so did not read what arrived.
    """
    exchange = _find(dispatcher)
    with _refusable(exchange.channel) as call:
        output = _allocate_combined(results, weights, ids, slots, routes, link, dispatcher)
        operation = exchange.native.combine(
            (_address(call, results), results.shape[0] if exchange.is_grouped else None),
            None if weights is None else _address(call, weights),
            output.data_ptr(),
            (ids.shape[0], results.shape[1]),
            DATA_TYPES[results.dtype],
            _address(call, routes),
        )
    call.operations.append(operation)
    _submit(exchange, call, [output], only_starts)
    return output


class _Context(Protocol):
    dispatcher: str
    rows: int
    rows_shape: torch.Size
    rows_dtype: torch.dtype
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def _save_dispatch(
    ctx: _Context,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, str, bool],
    output: Received,
) -> None:
    _, _, ids, _, slots, _, ctx.dispatcher, _ = inputs
    rows, scales, local_ids, _, _, _, routes, _ = output
    ctx.rows_shape, ctx.rows_dtype = rows.shape, rows.dtype
    ctx.mark_non_differentiable(scales)
    # Autograd would otherwise fill a tensor of zeros for each output, the integer ones included.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(ids, slots, local_ids, routes)


def _dispatch_backward(ctx: _Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """A rank that did not read what arrived has no gradient for it, and sends zeros."""
    ids, slots, local_ids, routes = ctx.saved_tensors
    of_rows, _, _, of_row_weights, *_ = gradients
    of_tokens = of_weights = None
    if ctx.needs_input_grad[0]:
        if of_rows is None:
            of_rows = ids.new_zeros(ctx.rows_shape, dtype=ctx.rows_dtype)
        of_tokens = combine(of_rows, None, ids, slots, routes, None, ctx.dispatcher)
    if ctx.needs_input_grad[3]:
        if of_row_weights is None:
            own = torch.zeros_like(local_ids, dtype=torch.float32)
        else:
            # A grouped row has one weight, whose gradient belongs to each choice that it is for.
            by_choice = of_row_weights if of_row_weights.dim() == 2 else of_row_weights.unsqueeze(1)
            own = by_choice.where(local_ids >= 0, 0)
        of_weights = combine(own, None, ids, slots, routes, None, ctx.dispatcher)
    return of_tokens, None, None, of_weights, None, None, None, None


def _save_combine(
    ctx: _Context,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, str, bool],
    output: Tensor,
) -> None:
    results, weights, ids, slots, routes, link, ctx.dispatcher, _ = inputs
    ctx.rows = results.shape[0]
    saved_results = results if ctx.needs_input_grad[1] else None
    ctx.save_for_backward(saved_results, weights, ids, slots, routes, link)


def _combine_backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    results, weights, ids, slots, routes, link = ctx.saved_tensors
    exchange = _find(ctx.dispatcher)
    sent_weights = None if exchange.is_grouped else weights
    of_results, _, local_ids, local_weights, *_ = dispatch(
        gradient, None, ids, sent_weights, slots, ctx.rows, ctx.dispatcher
    )
    of_weights = None
    if ctx.needs_input_grad[1]:
        # Rows in float32 would double the traffic to memory. Only float16 lacks the range.
        factor = results.float() if results.dtype == torch.float16 else results
        products = (of_results * factor).sum(1, dtype=torch.float32)
        if not exchange.is_grouped:
            own = products.unsqueeze(1).where(local_ids >= 0, 0)
            of_weights = combine(own, None, ids, slots, routes, None, ctx.dispatcher)
        elif exchange.zeroes_unused_rows is None and not exchange.is_padded:
            of_weights = products
        else:
            of_weights = products.where((local_ids >= 0).any(1), 0)
    if weights is not None:
        factors = weights if exchange.is_grouped else local_weights.sum(1)
        # In place, the product is rounded as it is stored. A second derivative needs the old rows.
        of_results = of_results.clone() if torch.is_grad_enabled() else of_results
        of_results.mul_(factors.unsqueeze(1))
    if exchange.zeroes_unused_rows is False:
        of_results = of_results.where((local_ids >= 0).any(1, keepdim=True), 0)
    of_link = link if link is None else torch.zeros_like(link)
    return of_results, of_weights, None, None, None, of_link, None, None


dispatch.register_fake(_allocate_received)
dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
count_rows.register_fake(_allocate_counts)
combine.register_fake(_allocate_combined)
combine.register_autograd(_combine_backward, setup_context=_save_combine)
# All ranks must make the same calls, so a compiler may neither drop, repeat nor reorder them.
for _operator in dispatch, count_rows, combine:
    _operator.register_effect(EffectType.ORDERED)
