"""What a call returns, to wait for."""

import concurrent.futures
import time
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Event
from ._call import Call

if TYPE_CHECKING:
    from ._channel import GpuChannel

NO_TIMEOUT = timedelta(0)
_POLL_SECONDS = 50e-6


def _overdue(timeout: timedelta) -> Exception:
    return dist.DistBackendError(
        f"the call timed out: it has not ended within {timeout.total_seconds():g}s"
    )


class Work(dist.Work):
    """Work that needs no waiting for: it has ended, or it is on the caller's stream."""

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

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

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._results)
        return future


DONE = Work([])


class ThreadWork(Work):
    """A call that another thread makes, and that gives work of its own."""

    def __init__(self, results: list[Tensor], outcome: concurrent.futures.Future[Work]) -> None:
        super().__init__(results)
        self._outcome = outcome

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        try:
            work = self._outcome.result(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise _overdue(timeout) from None
        return work.wait(timeout)

    def is_completed(self) -> bool:
        outcome = self._outcome
        return outcome.done() and (bool(outcome.exception()) or outcome.result().is_completed())

    def exception(self) -> BaseException | None:
        outcome = self._outcome
        return (outcome.exception() or outcome.result().exception()) if outcome.done() else None

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # Callbacks may make calls. Only the caller's thread gives those one order on all ranks.
        return self._outcome.result().get_future()


class StreamWork(Work):
    """A call on the channel's own stream. Only a wait with a timeout holds up the host."""

    def __init__(self, channel: "GpuChannel", call: Call, ended: Event, origin: int) -> None:
        super().__init__(call.results)
        self._channel, self._call, self._origin = channel, call, origin
        self.ended = ended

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

    def is_completed(self) -> bool:
        return not self.ended.is_pending() or self._channel.communicator.fault() is not None

    def exception(self) -> BaseException | None:
        try:
            self._channel.check()
        except dist.DistBackendError as error:
            return error
        return None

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

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        self._work._poll(timeout)
        return self._work.wait()

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def exception(self) -> BaseException | None:
        return self._work.exception()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self.wait()
        return super().get_future()
