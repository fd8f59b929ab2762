"""The package under a PyTorch for ROCm, over the stand-in HIP runtime that ROCM_PATH names.

No such PyTorch runs without a GPU, so an ordinary one poses as it, and the test plays its
streams, pools and graphs. The stand-in's memory is the host's, so tensors of the CPU can lie in it.
"""

import ctypes
import datetime
import multiprocessing
import os
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

import pytest

RANKS = 2
ELEMENTS = 1 << 12
NON_BLOCKING = 1


@pytest.mark.skipif("STAND_IN_ARCH" not in os.environ, reason="it needs the stand-in HIP runtime")
def test_pools_and_graphs_run_on_hip(tmp_path):
    machine = tmp_path / "machine.txt"
    describe = [sys.executable, "-m", "pymsccl", "topology", "mi300x"]
    machine.write_bytes(subprocess.check_output(describe))
    variables = {
        "STAND_IN_MACHINE": str(machine),
        "MSCCL_ALGO": "allreduce_allpairs",
        "MSCCL_MAX_BLOCKS": "2",
        "NCCL_PROTO": "Simple",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    job = [sys.executable, __file__, tmp_path / "store"]
    subprocess.run(job, env=os.environ | variables, check=True, timeout=600)


def pool_functions():
    """The two functions that a pool of ours would hand to PyTorch's allocator."""
    with mock.patch("torch.cuda.memory.CUDAPluggableAllocator") as made:
        with mock.patch("torch.cuda.MemPool"):
            pymsccl.torch.memory_pool()
        library, *names = made.call_args.args
    allocate, free = (ctypes.CDLL(library)[name] for name in names)
    allocate.restype = c_void_p
    return allocate, free


def run_rank(rank, store):
    runtime = ctypes.CDLL(Path(os.environ["ROCM_PATH"], "lib/libamdhip64.so.7"))

    def hip(name, *arguments):
        assert runtime[name](*arguments) == 0, name

    hip("hipSetDevice", rank)
    hip("hipStreamCreateWithPriority", byref(stream := c_void_p()), NON_BLOCKING, 0)
    torch._C._cuda_getCurrentRawStream = lambda _: stream.value
    torch.cuda.ExternalStream = mock.Mock()
    timeout = datetime.timedelta(seconds=240)
    membership = Membership(torch.distributed.FileStore(store), "job", rank, RANKS, timeout, [])
    channel = GpuChannel(membership, torch.device("cuda", rank), starts_unseen=False)

    allocate, free = pool_functions()
    address = allocate(c_size_t(ELEMENTS), rank, None)
    hip("hipMemGetAddressRange", byref(base := c_void_p()), byref(c_size_t()), c_void_p(address))
    assert base.value == address
    memory = (ctypes.c_uint8 * ELEMENTS).from_address(address)
    channel.meet(channel.communicator.register_shared_memory)

    def start_sum(tensor, asynchronous):
        call = Call(tensor.device)
        call.reduce(Collective("allreduce"), address, address, tensor, ReduceOp(ReduceOp.SUM))
        channel.submit(call, asynchronous).wait()

    def assert_sums(tensor, enqueue):
        # The sum saturates, and each format has other bits for its largest value.
        largest = torch.finfo(tensor.dtype).max
        tensor.copy_(torch.full([ELEMENTS], largest * 0.75).to(tensor.dtype))
        enqueue()
        hip("hipStreamSynchronize", stream)
        assert tensor.float().eq(largest).all(), tensor

    # The first is the GPU's own format.
    for dtype in (torch.float8_e4m3fnuz, torch.float8_e4m3fn):
        tensor = torch.frombuffer(memory, dtype=dtype)
        assert_sums(tensor, lambda it=tensor: start_sum(it, asynchronous=False))

    # An asynchronous call takes the channel's own stream into the capture.
    hip("hipStreamBeginCapture", stream, 0)
    start_sum(tensor, asynchronous=True)
    hip("hipStreamEndCapture", stream, byref(graph := c_void_p()))
    hip("hipGraphInstantiate", byref(replay := c_void_p()), graph, None, None, c_size_t(0))
    for _ in range(2):
        assert_sums(tensor, lambda: hip("hipGraphLaunch", replay, stream))
    hip("hipGraphExecDestroy", replay)
    hip("hipGraphDestroy", graph)

    channel.close()
    # Memory must not be freed while a peer still has it open.
    membership.store.set(f"closed {rank}", "yes")
    membership.store.wait([f"closed {peer}" for peer in range(RANKS)])
    free(c_void_p(address), c_size_t(ELEMENTS), rank, None)
    assert runtime.hipMemGetAddressRange(byref(base), byref(c_size_t()), c_void_p(address)) != 0


if __name__ == "__main__":
    import torch
    from torch.distributed import ReduceOp

    torch.version.hip = "7.0.51831"

    import pymsccl.torch
    from pymsccl._native import Collective
    from pymsccl.torch._call import Call
    from pymsccl.torch._channel import GpuChannel
    from pymsccl.torch._rendezvous import Membership

    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run_rank, args=(rank, sys.argv[1]), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
