"""The back end of the groups that `init_process_group("msccl")` and `new_group` make."""

# The base class's stubs differ from release to release.
# mypy: disable-error-code="override"

import contextlib
import threading
import warnings
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as CppBackend
from torch._C._distributed_c10d import PrefixStore, Store

from . import _collectives, _memory
from ._batch import Batch
from ._call import Call
from ._channel import Channel, GpuChannel
from ._dynamo import untraced
from ._methods import SUM, CollectiveMethods, entry, only
from ._options import Options
from ._rendezvous import Membership
from ._work import DONE, NO_TIMEOUT, BarrierWork, Work

_CPU = torch.device("cpu")
_SHRINK_ABORT = 1


def indexed(device: torch.device | str) -> torch.device:
    """The device as its tensors name it, so "cuda" is the current GPU."""
    return torch.empty(0, device=device).device


class Backend(CollectiveMethods):
    """Has a communicator for each kind of device, and one for each direction of unbatched sends."""

    supports_coalescing = True
    supports_splitting = supports_shrinking = CollectiveMethods.IS_KNOWN_TO_CPP

    def __init__(
        self, store: Store, rank: int, size: int, timeout: timedelta, name: str, options: Options
    ) -> None:
        super().__init__(rank, size)
        self._schedules, self._mixed_splits = options._proved_for(size), options.mixed_splits
        self._store, self._timeout, self._name = store, timeout, name
        self._channels: dict[torch.device, Channel] = {}
        # By device, sender, receiver and tag.
        self._pairs: dict[tuple[torch.device, int, int, int], Channel] = {}
        self._lock = threading.Lock()
        self._end: str | None = None
        self._batch: Batch | None = None
        self._calls = 0

    def getBackendName(self) -> str:
        return "msccl"

    @property
    def options(self) -> Options:
        """What a split inherits. The schedules are for this group's size, so it gets none."""
        options = Options(mixed_splits=self._mixed_splits)
        options._timeout = self._timeout
        return options

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self._channels or self._pairs:
            warnings.warn("msccl: communicators that have started keep their timeout", stacklevel=2)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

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

    def _pair(self, device: torch.device, source: int, target: int, tag: int) -> Channel:
        """The sender is its rank 0, and the receiver its last."""
        # As in Gloo and NCCL, tags count only on the CPU.
        key = device, source, target, tag if device == _CPU else 0
        with self._lock:
            if key not in self._pairs:
                name = f" from {source} to {target}" + (f" with tag {key[3]}" if key[3] else "")
                rank, ranks = 0 if source == self._rank else 1, len({source, target})
                self._pairs[key] = self._open(device, name, rank, ranks)
            return self._pairs[key]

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

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._channel(indexed(device)).connect()

    # Collectives.

    def _call(self, tensor: Tensor) -> Call:
        if self._batch:
            return self._batch.call_on(self._channel(tensor.device))
        return Call(tensor.device)

    def _submit(self, call: Call, options: object) -> Work:
        self._calls += 1
        if self._batch:
            return self._batch.work
        return self._channel(call.device).submit(call, getattr(options, "asyncOp", True))

    def _refuse(self, tensor: Tensor | None, reason: Exception) -> None:
        # PyTorch does not end a batch that raises, and later calls must not vanish into it.
        self._batch = None
        if tensor is not None:
            # The refusal may be of this rank's first call, or of the tensor's device itself.
            with contextlib.suppress(ValueError, dist.DistBackendError):
                self._channel(tensor.device)
        for device, channel in tuple(self._channels.items()):
            if tensor is None or tensor.device.type == device.type:
                channel.refuse(reason)

    @entry("barrier")
    def barrier(self, opts: object = None) -> Work:
        self._calls += 1
        # A group that has used its GPU has done so on all ranks.
        gpus = [channel for channel in self._channels.values() if isinstance(channel, GpuChannel)]
        call = Call(gpus[0].device if gpus else _CPU)
        _collectives.all_reduce(call, torch.zeros(1, dtype=torch.float32, device=call.device), SUM)
        work = BarrierWork(gpus[0].fork(call)) if gpus else self._channel(_CPU).submit(call, True)
        if not getattr(opts, "asyncOp", True):
            work.wait(max(getattr(opts, "timeout", NO_TIMEOUT), NO_TIMEOUT))
        return work

    # Sends and receives.

    @entry("send", is_collective=False)
    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self._transfer(only(tensors), True, peer, tag)

    @entry("recv", is_collective=False)
    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self._transfer(only(tensors), False, peer, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        raise ValueError("msccl cannot receive from any rank; name the source")

    def _transfer(self, tensor: Tensor, sends: bool, peer: int, tag: int) -> Work:
        add, device = _collectives.send if sends else _collectives.receive, tensor.device
        batch, call = self._batch, None
        try:
            if batch and device != _CPU:
                channel = self._channel(device)
            elif not 0 <= peer < self._size or (peer == self._rank and not batch):
                raise ValueError(f"rank {self._rank} of {self._size} has no peer {peer}")
            else:
                ends = (self._rank, peer) if sends else (peer, self._rank)
                channel = self._pair(device, *ends, tag)
                peer = channel.membership.ranks - 1 if sends else 0
            call = batch.call_on(channel) if batch else Call(device)
            add(call, tensor, peer)
        except Exception as error:
            if batch:
                self._batch = None
                batch.refuse_transfers(error)
            elif call:
                channel.refuse(error, transfers=True)
            raise
        return batch.work if batch else channel.submit(call, True)

    def start_coalescing(self) -> None:
        self._batch = Batch()

    @untraced
    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch, None
        return batch.submit() if batch else DONE

    # Groups of some of the ranks. Each starts communicators of its own, so no rank waits here.

    def split(
        self, store: Store, ranks: Sequence[int], opts: CppBackend.Options
    ) -> "Backend | None":
        if self._rank not in ranks:
            return None
        # In a group of several back ends, the options may be another's.
        options = opts if isinstance(opts, Options) else self.options
        rank = ranks.index(self._rank)
        return Backend(store, rank, len(ranks), opts._timeout, opts.group_name, options)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """`new_group` calls this on the ranks that are left out, which only NCCL needs."""

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts: Options | None = None
    ) -> "Backend":
        remaining = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        name = f"{self._name} without {','.join(map(str, ranks_to_exclude))}"
        place = PrefixStore(name, self._store), remaining.index(self._rank), len(remaining)
        shrunk = Backend(*place, self._timeout, name, opts or self.options)
        if shrink_flags & _SHRINK_ABORT:
            self.abort()
        return shrunk

    # Memory, under the names that PyTorch's NCCL back end has for it.

    def supports_tensor_alloc(self, device: object) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _memory.empty(size, dtype=dtype, device=device)

    @property
    def mem_allocator(self) -> object:
        return _memory.allocator().allocator()

    def register_mem_pool(self, pool: torch.cuda.MemPool, symm: bool = False) -> None:
        """Called by all ranks. What the pool gets later turns direct by itself."""
        if pool.snapshot():
            self.register_memory("cuda")

    def deregister_mem_pool(self, pool: torch.cuda.MemPool) -> None:
        """A block's registration ends when the block is freed, so this has nothing to undo."""

    def register_memory(self, device: torch.device | str) -> None:
        channel = self._channel(indexed(device))
        channel.meet(channel.communicator.register_shared_memory)

    # The group's end.

    def abort(self) -> None:
        """Frees every call that waits for a peer, from any thread. All later calls fail."""
        for channel in self._mark_ended("aborted"):
            channel.abort()

    def shutdown(self) -> None:
        """Waits for the calls so far, but for receives that have not been answered."""
        channels, faults = self._mark_ended("destroyed"), []
        for (_, source, target, _), channel in self._pairs.items():
            if source != target == self._rank and channel.is_busy():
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
