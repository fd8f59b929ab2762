"""Dispatch and combine, for a mixture of experts."""

from itertools import count
from types import SimpleNamespace
from typing import Generic, Literal, NamedTuple, Required, TypedDict, TypeVar, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from . import _operators
from ._backend import indexed
from ._call import DATA_TYPES
from ._groups import backend_of
from ._work import DONE, Work

_T = TypeVar("_T")
_SERIALS = count()
Crossing = Literal["once_per_host", "summed_per_host", "once_per_rank"]


class Handle(NamedTuple):
    """What `combine` needs of a dispatch."""

    ids: Tensor
    routes: Tensor
    link: Tensor
    slots: Tensor | None = None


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


class Grouped(NamedTuple):
    """What arrived, in a row for each token and local expert: by expert, sender and token."""

    tokens: Tensor
    weights: Tensor | None
    """One float32 for each row."""
    scales: Tensor | None
    counts: Tensor
    """The rows of each local expert, without its padding."""
    offsets: Tensor
    """Each local expert's first row, and then the end of the last one's padding."""
    host_counts: list[int] | None
    """The counts again, if the host has read them to size the tensors."""
    handle: Handle


class Pending(Generic[_T]):
    """The first half of a call. Its inputs must be left alone until `wait` gives its outputs."""

    def __init__(self, outputs: _T, work: Work | None) -> None:
        self._outputs, self._work = outputs, work

    def wait(self) -> _T:
        """On a GPU the current stream waits, and the host does not."""
        if self._work is not None:
            self._work.wait()
        return self._outputs


class Shape(TypedDict, total=False):
    """What a dispatcher is made for.

    A row has at most `hidden` elements of `dtype` or of `result_dtype`, or as many bytes, and
    `scale_bytes` of scales. `result_dtype` is by default `dtype`, or bfloat16 where results cannot
    have that. `capacity` is the tokens that a rank can receive, by default all that can come.
    Unused rows are zero, unless `zero_unused` is off.

    Each rank has `slots_per_rank` places for experts, by default `ceil(experts / ranks)`. Slot `s`
    is local expert `s % slots_per_rank` of rank `s // slots_per_rank`. Expert `e` has slot `e`,
    unless a dispatch is given `slots`.
    """

    experts: Required[int]
    top_k: Required[int]
    hidden: Required[int]
    max_tokens: Required[int]
    dtype: Required[torch.dtype]
    device: Required[torch.device | str]
    result_dtype: torch.dtype | None
    capacity: int | None
    scale_bytes: int
    id_dtype: torch.dtype
    zero_unused: bool
    slots_per_rank: int | None
    crossing: Crossing


class _AnyDispatcher(Generic[_T]):
    """What the two layouts have in common. `_T` is what a dispatch gives."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        shape: Shape,
        alignment: int | None = None,
        has_unused_rows: bool = True,
    ) -> None:
        if amiss := (shape.keys() - Shape.__annotations__) | (
            Shape.__required_keys__ - shape.keys()
        ):
            raise TypeError(f"these arguments are unknown or missing: {', '.join(sorted(amiss))}")
        backend, dtype = backend_of(group or dist.group.WORLD), shape["dtype"]
        result_dtype = shape.get("result_dtype") or (
            dtype if dtype in _operators.RESULTS else torch.bfloat16
        )
        if result_dtype not in _operators.RESULTS:
            raise TypeError(f"results are float32, float16 or bfloat16, not {result_dtype}")
        id_dtype = shape.get("id_dtype", torch.int64)
        if id_dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids are int32 or int64, not {id_dtype}")
        experts, top_k = shape["experts"], shape["top_k"]
        row_bytes = shape["hidden"] * max(dtype.itemsize, result_dtype.itemsize)
        config = SimpleNamespace(
            max_tokens=shape["max_tokens"],
            capacity=shape.get("capacity"),
            # The weights' gradients travel as rows too.
            max_row_bytes=max(row_bytes, top_k * torch.float32.itemsize),
            max_scale_bytes=shape.get("scale_bytes", 0),
            experts=experts,
            top_k=top_k,
            id_type=DATA_TYPES[id_dtype],
            slots_per_rank=shape.get("slots_per_rank"),
            alignment=alignment,
            crossing=shape.get("crossing", "once_per_host"),
        )
        channel = backend._channel(indexed(shape["device"]))
        native = channel.meet(lambda: _native.Dispatcher(channel.communicator, config))
        zeroes = shape.get("zero_unused", True) if has_unused_rows else None
        exchange = _operators.Exchange(
            native,
            channel,
            backend.size(),
            experts,
            top_k,
            id_dtype,
            zeroes,
            is_grouped=alignment is not None,
            is_padded=alignment not in (None, 1),
        )
        channel.dependants.append(exchange)
        self.capacity, self.slots_per_rank = native.capacity, native.slots_per_rank
        self._id_dtype, self._most_grouped_rows = id_dtype, native.most_grouped_rows
        # torch.compile keeps its results on disk, so the name has all that they depend on.
        sizes = native.capacity, native.handle_bytes, native.slots_per_rank, backend.size()
        self._name = f"dispatcher {next(_SERIALS)} {(*sizes, zeroes, alignment)}"
        _operators.EXCHANGES[self._name] = exchange

    def _rows(self, ids: Tensor, slots: Tensor | None) -> tuple[int, list[int] | None]:
        """The rows of the tensors that arrive, and the counts if the host had to read them."""
        raise NotImplementedError

    def _lay_out(self, arrived: Dispatched, offsets: Tensor, host_counts: list[int] | None) -> _T:
        raise NotImplementedError

    def _dispatch(
        self,
        arrays: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
        only_starts: bool,
    ) -> _T:
        tokens, ids, weights, scales, slots = arrays
        ids = ids.to(self._id_dtype)
        # The backward pass needs the table as it is now, though the caller may change it meanwhile.
        slots = None if slots is None else slots.to(torch.int32, copy=True)
        rows, host_counts = self._rows(ids, slots)
        weights = None if weights is None else weights.float()
        their_tokens, their_scales, local_ids, their_weights, counts, offsets, routes, link = (
            _operators.dispatch(tokens, scales, ids, weights, slots, rows, self._name, only_starts)
        )
        arrived = Dispatched(
            their_tokens,
            local_ids,
            None if weights is None else their_weights,
            None if scales is None else their_scales,
            counts,
            Handle(ids, routes, link, slots),
        )
        return self._lay_out(arrived, offsets, host_counts)

    def _combine(
        self, results: Tensor, handle: Handle, weights: Tensor | None, only_starts: bool
    ) -> Tensor:
        weights = None if weights is None else weights.float()
        output: Tensor = _operators.combine(
            results,
            weights,
            handle.ids,
            handle.slots,
            handle.routes,
            handle.link,
            self._name,
            only_starts,
        )
        return output

    def _take_started(self) -> Work:
        exchange = _operators.EXCHANGES[self._name]
        work, exchange.started = exchange.started, DONE
        return work

    def dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        *,
        slots: Tensor | None = None,
    ) -> _T:
        """Sends each token once to every rank that holds one of its experts.

        `tokens` and `scales` have a row of any type for each token. `ids` and `weights` have
        `top_k` columns, and an id of -1 is no expert. `slots` has each expert's slot. It may change
        between calls, and differ between ranks, which then use different copies of an expert.
        """
        return self._dispatch((tokens, ids, weights, scales, slots), False)

    def combine(self, results: Tensor, handle: Handle, weights: Tensor | None = None) -> Tensor:
        """Brings a result for each received row home, and adds up those of each token in float32.

        Each result is first multiplied by its weight, if there are any. For grouped rows, `weights`
        has one for each row. Otherwise it has this rank's own, and a result's weight is the sum of
        the token's for the experts of the rank that it comes from.
        """
        return self._combine(results, handle, weights, False)

    def start_dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        *,
        slots: Tensor | None = None,
    ) -> Pending[_T]:
        """The first half of `dispatch`. A compiler could move a read of the outputs before the
        wait, so under `torch.compile` this makes the whole call.
        """
        only_starts = not torch.compiler.is_compiling()
        arrived = self._dispatch((tokens, ids, weights, scales, slots), only_starts)
        return Pending(arrived, self._take_started() if only_starts else None)

    def start_combine(
        self, results: Tensor, handle: Handle, weights: Tensor | None = None
    ) -> Pending[Tensor]:
        """The first half of `combine`, as `start_dispatch` is of `dispatch`."""
        only_starts = not torch.compiler.is_compiling()
        output = self._combine(results, handle, weights, only_starts)
        return Pending(output, self._take_started() if only_starts else None)


class Dispatcher(_AnyDispatcher[Dispatched]):
    """Gives a rank one row for each token that has an expert there. `Shape` has its arguments.

    All ranks of a group of any back end make it alike. One serves all layers, and lives as long as
    the group.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, **shape: Unpack[Shape]) -> None:
        super().__init__(group, shape)

    def _rows(self, ids: Tensor, slots: Tensor | None) -> tuple[int, list[int] | None]:
        return self.capacity, None

    def _lay_out(
        self, arrived: Dispatched, offsets: Tensor, host_counts: list[int] | None
    ) -> Dispatched:
        return arrived


class GroupedDispatcher(_AnyDispatcher[Grouped]):
    """As `Dispatcher`, with the rows grouped by expert, for a grouped matrix product.

    Each expert's first row is at a multiple of `alignment`, with rows of zeros between the groups.
    What arrives has `rows` rows, or with "most" as many as any routing needs. With "exact", each
    dispatch first counts the rows and makes the host wait for that, which no graph can capture.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        alignment: int = 1,
        rows: int | Literal["exact", "most"] = "exact",
        **shape: Unpack[Shape],
    ) -> None:
        if rows not in ("exact", "most") and not (isinstance(rows, int) and rows >= 0):
            raise ValueError(f'rows is a number, "exact" or "most", not {rows!r}')
        super().__init__(group, shape, alignment, has_unused_rows=rows != "exact")
        self.alignment = alignment
        self._fixed_rows = (
            rows if isinstance(rows, int) else {"most": self._most_grouped_rows}.get(rows)
        )

    def _rows(self, ids: Tensor, slots: Tensor | None) -> tuple[int, list[int] | None]:
        if self._fixed_rows is not None:
            return self._fixed_rows, None
        counts: list[int] = _operators.count_rows(ids, slots, self._name).tolist()
        return sum(-(-it // self.alignment) * self.alignment for it in counts), counts

    def _lay_out(
        self, arrived: Dispatched, offsets: Tensor, host_counts: list[int] | None
    ) -> Grouped:
        tokens, _, weights, scales, counts, handle = arrived
        return Grouped(tokens, weights, scales, counts, offsets, host_counts, handle)
