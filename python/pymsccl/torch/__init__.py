"""The back end "msccl" of torch.distributed, its shared memory, and dispatch and combine."""

import pymsccl_plugin
import torch

from .. import _native
from ._backend import Backend
from ._experts import Dispatched, Dispatcher, Grouped, GroupedDispatcher, Handle, Pending, Shape
from ._groups import Choice, last_choice, register_memory
from ._memory import empty, memory_pool
from ._options import Options

# PyTorch's own search for it can be turned off.
pymsccl_plugin.register()
if torch.version.hip:
    _native.use_hip()

__all__ = [
    "Backend",
    "Choice",
    "Dispatched",
    "Dispatcher",
    "Grouped",
    "GroupedDispatcher",
    "Handle",
    "Options",
    "Pending",
    "Shape",
    "empty",
    "last_choice",
    "memory_pool",
    "register_memory",
]
