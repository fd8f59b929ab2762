"""The process group that `init_process_group("msccl")` and `new_group` make."""

# The base class overloads these methods, and its stubs differ from release to release.
# mypy: disable-error-code="override, call-arg"

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d as c10d

from .._schedule import Schedule
from . import _collectives, _memory
from ._call import Call
from ._channel import Channel, GpuChannel, Membership
from ._methods import SUM, CollectiveMethods, only
from ._work import DONE, NO_TIMEOUT, BarrierWork, Work

_CPU = torch.device("cpu")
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


class ProcessGroup(CollectiveMethods):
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
        """The schedule, form and protocol of the latest even collective on that device."""
        channel = self._channels.get(torch.empty(0, device=device).device)
        choice = channel and channel.communicator.last_choice()
        return Choice(*choice) if choice else None

    def register_memory(self, device: torch.device | str) -> None:
        """Called by all ranks. Their shared memory so far then serves the next call directly."""
        channel = self._channel(torch.empty(0, device=device).device)
        channel.meet(channel.communicator.register_shared_memory)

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

    def _refuse(
        self, tensor: Tensor | None, reason: BaseException, *, transfers: bool = False
    ) -> None:
        if tensor is not None:
            # The refusal may be of this rank's first call, or of the tensor's device itself.
            with contextlib.suppress(ValueError, dist.DistBackendError):
                self._channel(tensor.device)
        for device, channel in tuple(self._channels.items()):
            if tensor is None or tensor.device.type == device.type:
                channel.refuse(reason, transfers=transfers)

    def barrier(self, opts: object = None) -> Work:
        # A group that has used its GPU has done so on all ranks.
        gpus = [channel for channel in self._channels.values() if isinstance(channel, GpuChannel)]
        call = Call(gpus[0].device if gpus else _CPU)
        _collectives.all_reduce(call, torch.zeros(1, dtype=torch.float32, device=call.device), SUM)
        work = BarrierWork(gpus[0].fork(call)) if gpus else self._channel(_CPU).submit(call, True)
        if not getattr(opts, "asyncOp", True):
            work.wait(max(getattr(opts, "timeout", NO_TIMEOUT), NO_TIMEOUT))
        return work

    # Sends and receives.

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        return self._transfer(only(tensors), True, peer, tag)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        return self._transfer(only(tensors), False, peer, tag)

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
        try:
            add(call := Call(device), tensor, 1 if sends else 0)
        except Exception as error:
            self._pairs[key].refuse(error, transfers=True)
            raise
        return self._pairs[key].submit(call, True)

    def _add_to_batch(
        self, batch: Call, add: Callable[[Call, Tensor, int], None], tensor: Tensor, peer: int
    ) -> Work | None:
        try:
            add(batch, tensor, peer)
        except BaseException as error:
            self._batch, self._left_in_batch = None, 0
            self._refuse((batch.tensors or [tensor])[0], error, transfers=True)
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
