"""Tensors that ranks in other processes can reach directly, as the direct form needs."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from .. import _native


@functools.cache
def allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    return torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "pymsccl_allocate", "pymsccl_free"
    )


def memory_pool() -> torch.cuda.MemPool:
    """A new pool of shared memory on the current GPU, for `torch.cuda.use_mem_pool`."""
    return torch.cuda.MemPool(allocator().allocator())


@functools.cache
def _own_pool(gpu: int) -> torch.cuda.MemPool:
    with torch.cuda.device(gpu):
        return memory_pool()


def empty(
    *size: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    """As `torch.empty`, in shared memory of the CPU or a GPU."""
    like = torch.empty(0, dtype=dtype, device=device)
    if like.is_cuda:
        with torch.cuda.use_mem_pool(_own_pool(like.device.index), like.device):
            return like.new_empty(size)
    if not like.is_cpu:
        raise ValueError(f"msccl has no memory on {like.device}")
    if min(size, default=1) <= 0:
        return like.new_empty(size)
    length = math.prod(size) * like.element_size()
    block = _native.HostBlock(length)
    memory = (ctypes.c_uint8 * length).from_address(block.address)
    memory.block = block  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=like.dtype).view(size)
