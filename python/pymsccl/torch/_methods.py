"""The methods by which PyTorch calls a back end's collectives."""

# The base class overloads these methods, and its stubs differ from release to release.
# mypy: disable-error-code="override"

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as CppBackend

from . import _collectives
from ._call import Call
from ._dynamo import untraced
from ._work import Work

_T = TypeVar("_T")
_Method = TypeVar("_Method", bound=Callable[..., Work])
SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_is_profiled = torch._C._autograd._profiler_enabled


def only(tensors: Sequence[_T]) -> _T:
    if len(tensors) != 1:
        raise ValueError(f"a rank has one tensor in a call, not {len(tensors)}")
    return tensors[0]


def _op(options: object) -> dist.ReduceOp:
    return getattr(options, "reduceOp", SUM)


def _root(options: object) -> int:
    return getattr(options, "rootRank", 0)


def tensors_in(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for part in argument:
            yield from tensors_in(part)


def entry(title: str, *, is_collective: bool = True) -> Callable[[_Method], _Method]:
    """Names a method for the profiler, and counts a collective whose arguments it refuses.

    The executor counts the calls that it refuses itself.
    """

    def decorate(method: _Method) -> _Method:
        @untraced
        @functools.wraps(method)
        def call(backend: "CollectiveMethods", /, *arguments: object, **named: object) -> Work:
            try:
                if not _is_profiled():
                    return method(backend, *arguments, **named)
                inputs = list(tensors_in(arguments))
                with torch._C._profiler._RecordFunctionFast(f"msccl:{title}", inputs):
                    return method(backend, *arguments, **named)
            except dist.DistBackendError:
                raise
            except Exception as error:
                if is_collective:
                    backend._refuse(next(tensors_in([arguments, *named.values()]), None), error)
                raise

        return cast(_Method, call)

    return decorate


class _PythonBackend:
    """Stands in for PyTorch's class, in the releases that cannot derive from that in Python."""

    def __init__(self, rank: int, size: int) -> None:
        self._place = rank, size

    def rank(self) -> int:
        return self._place[0]

    def size(self) -> int:
        return self._place[1]

    def name(self) -> str:
        return "msccl"


# 2.14 and 2.15 can derive from the class too, but there a call's `is_completed` is never true.
_CAN_DERIVE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 16)
if TYPE_CHECKING:
    _Base = CppBackend
else:
    _Base = CppBackend if _CAN_DERIVE else _PythonBackend


class CollectiveMethods(_Base):
    IS_KNOWN_TO_CPP = _CAN_DERIVE
    _mixed_splits: bool

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._rank, self._size = rank, size

    def _call(self, tensor: Tensor) -> Call:
        """The call that the next operations join."""
        raise NotImplementedError

    def _submit(self, call: Call, options: object) -> Work:
        raise NotImplementedError

    def _refuse(self, tensor: Tensor | None, reason: Exception) -> None:
        """Counts a refused collective on the device of `tensor`, or on all if it had none."""
        raise NotImplementedError

    @entry("all_reduce")
    def allreduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        tensor = only(tensors)
        call = self._call(tensor)
        _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    allreduce_sparse = allreduce

    @entry("all_reduce")
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensors[0])
        for tensor in tensors:
            _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    @entry("broadcast")
    def broadcast(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := only(tensors))
        _collectives.broadcast(call, tensor, _root(opts), self._rank)
        return self._submit(call, opts)

    @entry("reduce")
    def reduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := only(tensors))
        _collectives.reduce(call, tensor, _op(opts), _root(opts))
        return self._submit(call, opts)

    @entry("all_gather")
    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        parts, input = only(outputs), only(inputs)
        call = self._call(input)
        _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    @entry("all_gather")
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for input, parts in zip(inputs, zip(*outputs, strict=True), strict=True):
            _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    @entry("all_gather")
    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    @entry("all_gather")
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    @entry("reduce_scatter")
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        output, parts = only(outputs), only(inputs)
        call = self._call(output)
        _collectives.reduce_scatter_list(call, output, parts, _op(opts), self._rank, self._size)
        return self._submit(call, opts)

    @entry("reduce_scatter")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    @entry("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    @entry("gather")
    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call, root = self._call(input := only(inputs)), _root(opts)
        parts = only(outputs) if root == self._rank else None
        _collectives.gather(call, parts, input, root, self._size)
        return self._submit(call, opts)

    @entry("gather")
    def gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call, root = self._call(input), _root(opts)
        _collectives.gather(call, output if root == self._rank else None, input, root, self._size)
        return self._submit(call, opts)

    @entry("scatter")
    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        call, root = self._call(output := only(outputs)), _root(opts)
        parts = only(inputs) if root == self._rank else None
        _collectives.scatter(call, output, parts, root, self._size)
        return self._submit(call, opts)

    @entry("all_to_all")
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
        if len(output_splits) or len(input_splits) or self._mixed_splits:
            _collectives.all_to_all_uneven(
                call, output, input, (output_splits, input_splits), self._size
            )
        else:
            _collectives.all_to_all(call, output, input, self._size)
        return self._submit(call, opts)

    @entry("all_to_all")
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        _collectives.all_to_all_list(call, outputs, inputs, self._size)
        return self._submit(call, opts)
