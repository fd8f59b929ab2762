"""The process group that `init_process_group("msccl")` and `new_group` make."""

# The base class overloads these methods, and its stubs differ from release to release.
# mypy: disable-error-code="override, assignment, call-arg"

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d as c10d

from .. import _native
from .._schedule import Schedule
from . import _collectives, _memory
from ._call import Call
from ._channel import Channel, GpuChannel, Membership
from ._work import DONE, NO_TIMEOUT, BarrierWork, Work

_CPU = torch.device("cpu")
_SUM = c10d.AllreduceOptions().reduceOp
_T = TypeVar("_T")
_BATCH = c10d.batch_isend_irecv.__code__


@dataclass
class Options:
    """What `pg_options` takes. All ranks must give equal ones."""

    schedules: Sequence[Schedule] = ()
    """The group's own. Each serves the calls that it would as the first loaded file."""


class Choice(NamedTuple):
    """What a call ran."""

    algorithm: str
    form: str
    protocol: str


class _Backend:
    """Answers what PyTorch asks of the back end behind a group."""

    supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(self, device: torch.device) -> None:
        self.supports_coalescing = device.type == "cuda"

    def name(self) -> str:
        return "msccl"

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _memory.empty(size, dtype=dtype, device=device)


def _only(tensors: Sequence[_T]) -> _T:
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
    return dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else _SUM


def _root(options: object) -> int:
    return options if isinstance(options, int) else getattr(options, "rootRank", 0)


class ProcessGroup(dist.ProcessGroup):
    """Has a communicator for each kind of device, and one for each direction of unbatched sends."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        name: str,
        options: Options | None,
    ) -> None:
        super().__init__(rank, size)
        if not isinstance(options, Options | None):
            raise TypeError(
                f"`pg_options` must be pymsccl.torch.Options, not {type(options).__name__}"
            )
        schedules = list(options.schedules) if options else []
        for schedule in schedules:
            if not isinstance(schedule, Schedule):
                raise TypeError(f"a group takes what `pymsccl.load` gives, not {schedule!r}")
            if schedule.ranks != size:
                raise ValueError(
                    f"`{schedule.name}` is for {schedule.ranks} ranks, and the group has {size}"
                )
            if schedule.collective == "custom":
                raise ValueError(
                    f"`{schedule.name}` is a custom collective, which no call of PyTorch's makes"
                )
        self._schedules = [schedule._proved for schedule in schedules]
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._name, self._description = name, ""
        self._channels: dict[torch.device, Channel] = {}
        # By device, sender, receiver and tag.
        self._pairs: dict[tuple[torch.device, int, int, int], Channel] = {}
        self._lock = threading.Lock()
        self._end: str | None = None
        self._batch: Call | None = None
        self._left_in_batch = 0

    # What msccl adds.

    def last_choice(self, device: torch.device | str) -> Choice | None:
        """The schedule, form and protocol of the latest collective on that device."""
        channel = self._channels.get(torch.empty(0, device=device).device)
        choice = channel and channel.communicator.last_choice()
        return Choice(*choice) if choice else None

    def register_memory(self, device: torch.device | str) -> None:
        """Called by all ranks. Their shared memory so far then serves the next call directly."""
        channel = self._channel(torch.empty(0, device=device).device)
        channel.settle()
        try:
            channel.communicator.register_shared_memory()
        except _native.Failure as error:
            raise channel.failed(error) from None

    # Channels.

    def _channel(self, device: torch.device) -> Channel:
        channel = self._channels.get(device)
        if channel is None:
            with self._lock:
                for other in self._channels:
                    if other != device and other.type == device.type:
                        raise ValueError(f"this rank of the group works on {other}, not {device}")
                if device not in self._channels:
                    self._channels[device] = self._open(device, "", self._rank, self._size)
                channel = self._channels[device]
        return channel

    def _open(self, device: torch.device, pair: str, rank: int, ranks: int) -> Channel:
        if self._end:
            raise dist.DistBackendError(f"msccl: the process group was {self._end}")
        name, schedules = (
            f"group {self._name} on {device.type}{pair}",
            [] if pair else self._schedules,
        )
        membership = Membership(self._store, name, rank, ranks, self._timeout, schedules)
        if device.type == "cuda":
            return GpuChannel(membership, device, starts_unseen=bool(pair))
        if device.type == "cpu":
            return Channel(membership, device)
        raise ValueError(f"msccl takes tensors on the CPU and on CUDA, not on {device}")

    def _call(self, tensor: Tensor) -> Call:
        return self._batch or Call(tensor.device)

    def _submit(self, call: Call, options: object) -> Work:
        if call is self._batch:
            return DONE
        return self._channel(call.device).submit(call, getattr(options, "asyncOp", True))

    # Collectives. The names are those that PyTorch calls.

    def allreduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        tensor = _only(tensors)
        call = self._call(tensor)
        _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensors[0])
        for tensor in tensors:
            _collectives.all_reduce(call, tensor, _op(opts))
        return self._submit(call, opts)

    def broadcast(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := _only(tensors))
        _collectives.broadcast(call, tensor, _root(opts), self._rank)
        return self._submit(call, opts)

    def reduce(self, tensors: Sequence[Tensor], opts: object = None) -> Work:
        call = self._call(tensor := _only(tensors))
        _collectives.reduce(call, tensor, _op(opts), _root(opts))
        return self._submit(call, opts)

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        parts, input = outputs if isinstance(inputs, Tensor) else _only(outputs), _only(inputs)
        call = self._call(input)
        _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for input, parts in zip(inputs, zip(*outputs, strict=True), strict=True):
            _collectives.all_gather_list(call, parts, input, self._rank, self._size)
        return self._submit(call, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.all_gather(call, output, input, self._size)
        return self._submit(call, opts)

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        output, parts = _only(outputs), inputs if isinstance(outputs, Tensor) else _only(inputs)
        call = self._call(output)
        _collectives.reduce_scatter_list(call, output, parts, _op(opts), self._rank, self._size)
        return self._submit(call, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call = self._call(input)
        _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call = self._call(inputs[0])
        for output, input in zip(outputs, inputs, strict=True):
            _collectives.reduce_scatter(call, output, input, _op(opts), self._size)
        return self._submit(call, opts)

    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: object = None
    ) -> Work:
        call, root = self._call(input := _only(inputs)), _root(opts)
        parts = (
            None
            if root != self._rank
            else outputs
            if isinstance(inputs, Tensor)
            else _only(outputs)
        )
        _collectives.gather(call, parts, input, root, self._size)
        return self._submit(call, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        call, root = self._call(input), _root(opts)
        _collectives.gather(call, output if root == self._rank else None, input, root, self._size)
        return self._submit(call, opts)

    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: object = None
    ) -> Work:
        call, root = self._call(output := _only(outputs)), _root(opts)
        parts = (
            None if root != self._rank else inputs if isinstance(outputs, Tensor) else _only(inputs)
        )
        _collectives.scatter(call, output, parts, root, self._size)
        return self._submit(call, opts)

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

    def barrier(self, opts: object = None) -> Work:
        # A group that has used its GPU has done so on all ranks.
        gpus = [channel for channel in self._channels.values() if isinstance(channel, GpuChannel)]
        call = Call(gpus[0].device if gpus else _CPU)
        _collectives.all_reduce(call, torch.zeros(1, dtype=torch.float32, device=call.device), _SUM)
        work = BarrierWork(gpus[0].fork(call)) if gpus else self._channel(_CPU).submit(call, True)
        if not getattr(opts, "asyncOp", True):
            work.wait(max(getattr(opts, "timeout", NO_TIMEOUT), NO_TIMEOUT))
        return work

    # Sends and receives.

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_only(tensors), True, peer, tag)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        return self._transfer(_only(tensors), False, peer, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        raise ValueError("msccl cannot receive from any rank; name the source")

    def _transfer(self, tensor: Tensor, sends: bool, peer: int, tag: int) -> Work | None:
        add, device = _collectives.send if sends else _collectives.receive, tensor.device
        if self._batch is None and _Backend(device).supports_coalescing:
            self._left_in_batch = _length_of_batch()
            self._batch = Call(device) if self._left_in_batch else None
        if self._batch is not None:
            return self._add_to_batch(self._batch, add, tensor, peer)
        if peer == self._rank or not 0 <= peer < self._size:
            raise ValueError(f"rank {self._rank} of {self._size} has no peer {peer}")
        source, target = (self._rank, peer) if sends else (peer, self._rank)
        # As in Gloo and NCCL, tags count only on the CPU.
        key = device, source, target, tag if device == _CPU else 0
        with self._lock:
            if key not in self._pairs:
                name = f" from {source} to {target}" + (f" with tag {key[3]}" if key[3] else "")
                self._pairs[key] = self._open(device, name, 0 if sends else 1, 2)
        add(call := Call(device), tensor, 1 if sends else 0)
        return self._pairs[key].submit(call, True)

    def _add_to_batch(
        self, batch: Call, add: Callable[[Call, Tensor, int], None], tensor: Tensor, peer: int
    ) -> Work | None:
        try:
            add(batch, tensor, peer)
        except BaseException:
            self._batch, self._left_in_batch = None, 0
            raise
        if not self._left_in_batch:
            return None
        self._left_in_batch -= 1
        return None if self._left_in_batch else self._end_coalescing(tensor.device)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Call(torch.empty(0, device=device).device)

    def _end_coalescing(self, device: torch.device) -> Work:
        call, self._batch = self._batch, None
        return self._submit(call, None) if call and call.operations else DONE

    # The group's life.

    def abort(self) -> None:
        """Frees every call that waits for a peer, from any thread. All later calls fail."""
        for channel in self._mark_ended("aborted"):
            channel.abort()

    def shutdown(self) -> None:
        """Waits for the calls so far, but for receives that have not been answered."""
        channels, faults = self._mark_ended("destroyed"), []
        for (_, _, target, _), channel in self._pairs.items():
            if target == self._rank and channel.is_busy():
                channel.abort()
        for channel in channels:
            try:
                channel.close()
            except dist.DistBackendError as fault:
                faults.append(fault)
        if faults:
            raise faults[0]

    def _mark_ended(self, how: str) -> list[Channel]:
        with self._lock:
            self._end = self._end or how
            return [*self._pairs.values(), *self._channels.values()]

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self._channels or self._pairs:
            warnings.warn("msccl: communicators that have started keep their timeout", stacklevel=2)

    # PyTorch keeps these in the back ends of a group, and one that is written in Python has none.

    def getBackendName(self) -> str:
        return "msccl"

    def _get_backend_name(self) -> str:
        return "msccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> _Backend:
        return _Backend(device)

    @property
    def _device_types(self) -> list[torch.device]:
        # To a new group that names devices, PyTorch attaches hooks that need a back end in C++.
        return [_CPU, torch.device("cuda")] if self in c10d._world.pg_map else []


def _length_of_batch() -> int:
    """How many transfers the `batch_isend_irecv` has that led here, or 0 if none did.

    PyTorch 2.11 announces a batch only to its own class of group, and the transfers must still
    start together.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"] in (__name__, c10d.__name__):
        if frame.f_code is _BATCH:
            return len(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return 0
