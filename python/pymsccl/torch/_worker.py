"""A thread that runs jobs in order, and lives only while there are some."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


def _settle(outcome: Future[_T], job: Callable[[], _T]) -> None:
    try:
        outcome.set_result(job())
    except Exception as error:  # noqa: BLE001 (whoever waits for the job gets it)
        outcome.set_exception(error)


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.thread: threading.Thread | None = None

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        outcome: Future[_T] = Future()
        if self._is_current():
            # A callback of a job's outcome makes this one, and may wait for it. Running it now also
            # gives it the same place among the others on every rank.
            _settle(outcome, job)
            return outcome
        with self._lock:
            self._jobs.append((job, outcome))
            if self.thread is None:
                # A receive that nobody answers must not keep the process from ending.
                self.thread = threading.Thread(target=self._work, name="msccl", daemon=True)
                self.thread.start()
        return outcome

    def drain(self) -> None:
        if (thread := self.thread) and not self._is_current():
            thread.join()

    def _is_current(self) -> bool:
        return self.thread is threading.current_thread()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.thread = None
                    return
                job, outcome = self._jobs.popleft()
            _settle(outcome, job)
