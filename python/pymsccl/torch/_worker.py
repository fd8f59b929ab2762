"""A thread that runs jobs in order, and lives only while there are some."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self.thread: threading.Thread | None = None

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        outcome: Future[_T] = Future()
        with self._lock:
            self._jobs.append((job, outcome))
            if self.thread is None:
                # A receive that nobody answers must not keep the process from ending.
                self.thread = threading.Thread(target=self._work, name="msccl", daemon=True)
                self.thread.start()
        return outcome

    def drain(self) -> None:
        if thread := self.thread:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.thread = None
                    return
                job, outcome = self._jobs.popleft()
            try:
                outcome.set_result(job())
            except Exception as error:  # noqa: BLE001 (whoever waits for the job gets it)
                outcome.set_exception(error)
