"""The methods by which PyTorch calls a group's collectives, under the names of all its releases."""

# The base class overloads these methods, and its stubs differ from release to release.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor

from . import _collectives
from ._call import Call
from ._work import Work

_T = TypeVar("_T")
_P = ParamSpec("_P")
SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def only(tensors: Sequence[_T]) -> _T:
    """A group's methods take a list of one, or the tensor itself."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"a rank has one tensor in a call, not {len(tensors)}")
    return tensors[0]


def _op(options: object) -> dist.ReduceOp:
    """A group's methods also take an op or a root, or nothing, in place of their options."""
    op = getattr(options, "reduceOp", options)
    if type(op) is dist.ReduceOp:
        return op
    return dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else SUM


def _root(options: object) -> int:
    return options if isinstance(options, int) else getattr(options, "rootRank", 0)


def _tensors_in(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for part in argument:
            yield from _tensors_in(part)


def _refusable(
    method: Callable[Concatenate["CollectiveMethods", _P], Work],
) -> Callable[Concatenate["CollectiveMethods", _P], Work]:
    """Tells the group of a call whose arguments are refused here. The executor counts its own."""

    @functools.wraps(method)
    def call(group: "CollectiveMethods", /, *arguments: _P.args, **named: _P.kwargs) -> Work:
        try:
            return method(group, *arguments, **named)
        except dist.DistBackendError:
            raise
        except Exception as error:
            group._refuse(next(_tensors_in([arguments, *named.values()]), None), error)
            raise

    return call


class CollectiveMethods(dist.ProcessGroup):
    _rank: int
    _size: int

    def _call(self, tensor: Tensor) -> Call:
        """The call that the next operations join."""
        raise NotImplementedError

    def _submit(self, call: Call, options: object) -> Work:
        raise NotImplementedError

    def _refuse(self, tensor: Tensor | None, reason: Exception) -> None:
        """Counts a refused collective on the device of `tensor`, or on all if it had none."""
        raise NotImplementedError

    @_refusable
    def allreduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        tensor = only(tensors)
        call = self._call(tensor)
        _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    @_refusable
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensors[0])
        for tensor in tensors:
            _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    @_refusable
    def broadcast(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := only(tensors))
        _collectives.broadcast(call, tensor, _root(opts), self._rank)
        return self._submit(call, opts)

    @_refusable
    def reduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := only(tensors))
        _collectives.reduce(call, tensor, _op(opts), _root(opts))
        return self._submit(call, opts)

    @_refusable
    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        parts, input = outputs if isinstance(inputs, Tensor) else only(outputs), only(inputs)
        call = self._call(input)
        _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    @_refusable
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for input, parts in zip(inputs, zip(*outputs, strict=True), strict=True):
            _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    @_refusable
    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    @_refusable
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    @_refusable
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        output, parts = only(outputs), inputs if isinstance(outputs, Tensor) else only(inputs)
        call = self._call(output)
        _collectives.reduce_scatter_list(call, output, parts, _op(opts), self._rank, self._size)
        return self._submit(call, opts)

    @_refusable
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    @_refusable
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    @_refusable
    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call, root = self._call(input := only(inputs)), _root(opts)
        parts = (
            None if root != self._rank else outputs if isinstance(inputs, Tensor) else only(outputs)
        )
        _collectives.gather(call, parts, input, root, self._size)
        return self._submit(call, opts)

    @_refusable
    def gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call, root = self._call(input), _root(opts)
        _collectives.gather(call, output if root == self._rank else None, input, root, self._size)
        return self._submit(call, opts)

    @_refusable
    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        call, root = self._call(output := only(outputs)), _root(opts)
        parts = (
            None if root != self._rank else inputs if isinstance(outputs, Tensor) else only(inputs)
        )
        _collectives.scatter(call, output, parts, root, self._size)
        return self._submit(call, opts)

    @_refusable
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: object = None,
    ) -> Work:
        call = self._call(input)
        # Splits that are even here may not be so on the other ranks.
        if output_splits or input_splits:
            _collectives.all_to_all_uneven(
                call, output, input, (output_splits, input_splits), self._size
            )
        else:
            _collectives.all_to_all(call, output, input, self._size)
        return self._submit(call, opts)

    @_refusable
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        _collectives.all_to_all_list(call, outputs, inputs, self._size)
        return self._submit(call, opts)

    # The names before PyTorch 2.14.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
