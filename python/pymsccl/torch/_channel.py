"""One communicator of a process group. It starts at its first call, and orders its calls."""

import atexit
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from .. import _native
from ._call import Call, copy, native_device
from ._rendezvous import Membership, share_id
from ._work import DONE, ENDED, CpuWork, StreamWork, ThreadWork, Work
from ._worker import Worker

_T = TypeVar("_T")


class Channel:
    """On the CPU a call ends before it returns, so asynchronous ones go to a thread."""

    def __init__(self, membership: Membership, device: torch.device) -> None:
        self.membership, self.device = membership, device
        self.communicator = _native.Communicator()
        self.native_device = native_device(device)
        # What a graph may still use lives as long as the communicator.
        self.dependants: list[object] = []
        self._worker = Worker()
        self._is_connected = False
        self._failure: str | None = None
        # What has been refused before there was a communicator to count it.
        self._early_refusals: list[Callable[[], None]] = []
        _CHANNELS.add(self)

    def submit(self, call: Call, asynchronous: bool) -> Work:
        if asynchronous:
            call.keep_memory()
            return CpuWork(call.results, self._worker.submit(lambda: self._run_whole(call)))
        self._worker.drain()
        return self._run_whole(call)

    def _run_whole(self, call: Call) -> Work:
        self.connect()
        self._run(call, 0)
        return ENDED

    def _run(self, call: Call, stream: int) -> None:
        if call.before:
            copy(call.before)
        try:
            self.communicator.enqueue(call.operations, stream)
        except _native.Failure as error:
            raise self.failed(error) from None
        if call.after:
            copy(call.after)

    def current_stream(self) -> int:
        return 0

    def refuse(self, reason: BaseException, *, transfers: bool = False) -> None:
        """Counts a collective, or else sends and receives, that this rank will not make after all.

        Its peers would otherwise take this rank's next call for the one that they wait in.
        """
        native = self.communicator
        count = native.refuse_transfers if transfers else native.refuse_collective
        refusal = functools.partial(count, self.current_stream(), str(reason))
        if self._worker.thread:
            self._worker.submit(lambda: self._count(refusal))
        else:
            self._count(refusal)

    def _count(self, refusal: Callable[[], None]) -> None:
        if not self._is_connected:
            self._early_refusals.append(refusal)
            return
        # A communicator that has ended has no next call.
        with contextlib.suppress(_native.Failure):
            refusal()

    def failed(self, cause: object) -> Exception:
        self._failure = str(cause)
        return dist.DistBackendError(f"msccl: {cause}")

    def check(self) -> None:
        try:
            self.communicator.check()
        except _native.Failure as error:
            raise self.failed(error) from None

    def meet(self, meeting: Callable[[], _T]) -> _T:
        """Runs something that waits for all ranks on the host, after the earlier calls."""
        self._worker.drain()
        self.connect()
        try:
            return meeting()
        except _native.Failure as error:
            raise self.failed(error) from None

    def connect(self) -> None:
        if self._is_connected:
            return
        self._raise_failure()
        it = self.membership
        try:
            arguments = (it.rank, it.ranks), self.native_device, it.name, it.timeout, it.schedules
            self.communicator.join(share_id(it, self._raise_failure), *arguments)
        except _native.Failure as error:
            raise self.failed(error) from None
        self._is_connected = True
        for refusal in self._early_refusals:
            self._count(refusal)
        # An abort may have come too late to stop the meeting, and too early to find its result.
        if self._failure is not None:
            self.communicator.abort()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self.failed(self._failure)

    def is_busy(self) -> bool:
        return self._worker.thread is not None

    def abort(self) -> None:
        self._failure = self._failure or "the process group was aborted"
        self.communicator.abort()

    def close(self) -> None:
        """Waits for the calls so far. It raises a fault that no call has raised yet."""
        self._worker.drain()
        try:
            with contextlib.closing(self.communicator):
                if self._is_connected and self._failure is None:
                    self.communicator.synchronize()
        except _native.Failure as error:
            raise self.failed(error) from None
        finally:
            self._failure = self._failure or "the process group was destroyed"
            self.dependants.clear()


class GpuChannel(Channel):
    """A call goes on the current stream, or if it is asynchronous on the channel's own."""

    def __init__(self, membership: Membership, device: torch.device, starts_unseen: bool) -> None:
        """With `starts_unseen`, another thread waits for the peers to make their first call."""
        super().__init__(membership, device)
        self._index, self._starts_unseen = device.index, starts_unseen
        self._own_stream = self.native_device.create_stream()
        self._raw_stream = self._own_stream.raw
        self.stream = torch.cuda.ExternalStream(self._raw_stream, device=device)
        # Work whose tensors must not be freed yet, oldest first, and whether it is in a graph.
        self._unfinished: dict[StreamWork, bool] = {}

    def current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def submit(self, call: Call, asynchronous: bool) -> Work:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if self._worker.thread or (self._starts_unseen and not self._is_connected):
            call.keep_memory()
            ready = self.native_device.record(stream)
            return ThreadWork(
                call.results, self._worker.submit(lambda: self._fork(call, ready, stream))
            )
        if asynchronous:
            return self.fork(call)
        if not self._is_connected:
            self.connect()
        if self._unfinished:
            self._follow_own_stream(stream)
        self._run(call, stream)
        return DONE

    def _follow_own_stream(self, stream: int) -> None:
        """The executor orders its launches, but not the copies around them."""
        is_captured = self.native_device.is_capturing(stream)
        if is_captured == self.native_device.is_capturing(self._raw_stream):
            self.native_device.record(self._raw_stream).hold(stream)
        if not is_captured:
            self._release_finished()

    def fork(self, call: Call) -> StreamWork:
        call.keep_memory()
        stream = self.current_stream()
        return self._fork(call, self.native_device.record(stream), stream)

    def _fork(self, call: Call, ready: _native.Event, origin: int) -> StreamWork:
        self.connect()
        ready.hold(self._raw_stream)
        is_captured = self.native_device.is_capturing(self._raw_stream)
        if not is_captured:
            self._release_finished()
        if call.before or call.after:
            with torch.cuda.stream(self.stream):
                self._run(call, self._raw_stream)
        else:
            self._run(call, self._raw_stream)
        work = StreamWork(self, call, self.native_device.record(self._raw_stream), origin)
        self._unfinished[work] = is_captured
        return work

    def release(self, work: StreamWork) -> None:
        self._unfinished.pop(work, None)

    def _release_finished(self) -> None:
        for work, was_captured in tuple(self._unfinished.items()):
            if not was_captured and work.ended.is_pending():
                return
            self.release(work)

    def close(self) -> None:
        super().close()
        self.stream.synchronize()
        self._unfinished.clear()


_CHANNELS: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_CHANNELS.clear)


@atexit.register
def _stop_calls() -> None:
    """A thread that is still within PyTorch when Python ends would bring the process down.

    After an exception, the end must not wait for calls on a GPU either.
    """
    has_raised = hasattr(sys, "last_value")
    busy = [channel for channel in _CHANNELS if has_raised or channel.is_busy()]
    for channel in busy:
        channel.abort()
    for channel in busy:
        channel._worker.drain()
