"""What a call returns, to wait for."""

import concurrent.futures
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult  # type: ignore[attr-defined]

from .._native import Event
from ._call import Call
from ._dynamo import untraced

if TYPE_CHECKING:
    from ._channel import GpuChannel

_T = TypeVar("_T")
NO_TIMEOUT = timedelta(0)
_POLL_SECONDS = 50e-6


def _overdue(timeout: timedelta) -> Exception:
    return dist.DistBackendError(
        f"the call timed out: it has not ended within {timeout.total_seconds():g}s"
    )


def _settled(value: _T) -> torch.futures.Future[_T]:
    future: torch.futures.Future[_T] = torch.futures.Future()
    future.set_result(value)
    return future


class Work(dist.Work):
    """Work that needs no waiting for: it has ended, or it is on the caller's stream."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[Tensor]:
        return self._results

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return _settled(self._results)


DONE = Work([])


class EndedWork(Work):
    """A call that has ended well. The flight recorder notes an end only for work with a result."""

    _SUCCESS = _settled(WorkResult.SUCCESS.value)

    @untraced
    def get_future_result(self) -> torch.futures.Future[int]:
        return self._SUCCESS


ENDED = EndedWork([])


class ThreadWork(Work):
    """A call that another thread makes, and that gives work of its own."""

    def __init__(self, results: list[Tensor], outcome: concurrent.futures.Future[Work]) -> None:
        super().__init__(results)
        self._outcome = outcome

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        try:
            work = self._outcome.result(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise _overdue(timeout) from None
        return work.wait(timeout)

    @untraced
    def is_completed(self) -> bool:
        outcome = self._outcome
        return outcome.done() and (bool(outcome.exception()) or outcome.result().is_completed())

    def exception(self) -> BaseException | None:
        outcome = self._outcome
        return (outcome.exception() or outcome.result().exception()) if outcome.done() else None

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # A future on a GPU follows a stream, and the call is on none before its peer has come.
        return self._outcome.result().get_future()


class CpuWork(ThreadWork):
    """The thread that makes the call also runs its futures' callbacks, before the next call."""

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        def results() -> list[Tensor]:
            self.wait()
            return self._results

        return self._then(results)

    @untraced
    def get_future_result(self) -> torch.futures.Future[int]:
        return self._then(
            lambda: (WorkResult.COMM_ERROR if self.exception() else WorkResult.SUCCESS).value
        )

    def _then(self, value: Callable[[], _T]) -> torch.futures.Future[_T]:
        # C++ would take what `set_exception` stores for a result. It sees a callback's error.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(lambda _: value())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class BatchWork(Work):
    """The calls of a batch. PyTorch waits for a blocking one even while the batch is still open."""

    def __init__(self) -> None:
        super().__init__([])
        self.parts: list[Work] | None = None

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return all(part.wait(timeout) for part in self.parts or ())

    @untraced
    def is_completed(self) -> bool:
        return self.parts is not None and all(part.is_completed() for part in self.parts)

    def exception(self) -> BaseException | None:
        return next(filter(None, (part.exception() for part in self.parts or ())), None)

    def result(self) -> list[Tensor]:
        return [tensor for part in self.parts or () for tensor in part.result()]

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self.parts is None:
            raise RuntimeError("msccl: a call in a batch has no future before the batch has ended")
        futures = [part.get_future() for part in self.parts]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(
            lambda _: [tensor for future in futures for tensor in future.wait()]
        )


class StreamWork(Work):
    """A call on the channel's own stream. Only a wait with a timeout holds up the host."""

    def __init__(self, channel: "GpuChannel", call: Call, ended: Event, origin: int) -> None:
        super().__init__(call.results)
        self._channel, self._call, self._origin = channel, call, origin
        self.ended = ended

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if timeout:
            self._poll(timeout)
        stream = self._channel.current_stream()
        self.ended.hold(stream)
        # PyTorch may give freed memory to the next work on the stream that it was allocated for.
        if stream == self._origin:
            self._channel.release(self)
        self._channel.check()
        return True

    def _poll(self, timeout: timedelta) -> None:
        start = time.monotonic()
        while self.ended.is_pending():
            # A call that has failed does not end before its error is raised.
            self._channel.check()
            if timeout and time.monotonic() - start > timeout.total_seconds():
                raise _overdue(timeout)
            time.sleep(_POLL_SECONDS)

    @untraced
    def is_completed(self) -> bool:
        return not self.ended.is_pending() or self._channel.communicator.fault() is not None

    def exception(self) -> BaseException | None:
        try:
            self._channel.check()
        except dist.DistBackendError as error:
            return error
        return None

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[self._call.device]
        )
        # Whoever uses the result then waits for this stream.
        with torch.cuda.stream(self._channel.stream):
            future.set_result(self._results)
        return future


class BarrierWork(Work):
    """A barrier on a GPU, for which the host waits too."""

    def __init__(self, work: StreamWork) -> None:
        super().__init__([])
        self._work = work

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        self._work._poll(timeout)
        return self._work.wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def exception(self) -> BaseException | None:
        return self._work.exception()

    @untraced
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self.wait()
        return super().get_future()
