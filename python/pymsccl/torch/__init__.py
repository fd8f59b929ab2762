"""The back end "msccl" of torch.distributed, its shared memory, and dispatch and combine."""

import pymsccl_plugin

from ._experts import Dispatched, Dispatcher, Handle
from ._group import Choice, Options, ProcessGroup
from ._memory import empty, memory_pool

# PyTorch's own search for it can be turned off.
pymsccl_plugin.register()

__all__ = [
    "Choice",
    "Dispatched",
    "Dispatcher",
    "Handle",
    "Options",
    "ProcessGroup",
    "empty",
    "memory_pool",
]
