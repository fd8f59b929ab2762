"""Runs a test's body on four processes, whose default group has the back end "msccl"."""

import datetime
import importlib
import importlib.metadata
import inspect
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings

import pytest

RANKS = 4
SECONDS = float(os.environ.get("PYMSCCL_TEST_SECONDS", "240"))
PRELOADED = ["pytest", "torch._inductor.compile_fx", "torch.distributed.fsdp"]


def serve(rank, folder, pipe):
    # Nothing here imports pymsccl, so PyTorch has to find the back end by itself.
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    timeout = datetime.timedelta(seconds=SECONDS / 2)
    dist.init_process_group("msccl", f"file://{folder}/store", timeout, RANKS, rank)
    while job := pipe.recv():
        module, name, kind, arguments = job
        try:
            if kind == "cuda":
                torch.cuda.set_device(rank % torch.cuda.device_count())
            device = torch.empty(0, device=kind).device
            getattr(importlib.import_module(module), name).body(rank, device, **arguments)
            pipe.send(None)
        except BaseException:  # noqa: BLE001 (pytest's own failures are no Exception)
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    def __init__(self):
        self.processes = []

    def start(self):
        # The ranks are forks of one process, so that PyTorch is imported once. But those imports
        # start CUDA where there is a GPU, and a fork could not use it then.
        has_gpu = importlib.import_module("torch").cuda.is_available()
        context = multiprocessing.get_context("spawn" if has_gpu else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(RANKS)), strict=True)
        for rank, pipe in enumerate(theirs):
            self.processes.append(
                context.Process(target=serve, args=(rank, self.folder.name, pipe))
            )
            self.processes[-1].start()
            pipe.close()

    def run(self, *job):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send(job)
        waiting, deadline = list(self.pipes), time.monotonic() + SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            try:
                failure = ready[0].recv() if ready else "the ranks did not finish in time"
            except (EOFError, ConnectionError):
                failure = f"rank {self.pipes.index(ready[0])} died"
            if failure:
                self.kill()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        for pipe in self.pipes if self.processes else ():
            pipe.send(None)
        for process in self.processes:
            process.join(SECONDS)
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        assert all(status == 0 for status in statuses), statuses

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def needs_newer_pytorch(test):
    release = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    return pytest.mark.skipif(release < (2, 16), reason="it needs PyTorch 2.16")(test)


def on_ranks(*devices):
    """Makes a test of `body(rank, device, ...)` for each kind of device, by default both."""

    def decorate(body):
        def test(ranks, device, **arguments):
            if device == "cuda" and not importlib.import_module("torch").cuda.is_available():
                pytest.skip("there is no GPU")
            ranks.run(body.__module__, body.__name__, device, arguments)

        rank, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([rank.replace(name="ranks"), *others])
        test.body = body
        return pytest.mark.parametrize("device", devices or ("cpu", "cuda"))(test)

    return decorate
