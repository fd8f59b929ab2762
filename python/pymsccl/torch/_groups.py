"""From PyTorch's process groups to our back ends, and what msccl adds to a group."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType, PrefixStore, _DistributedBackendOptions
from torch.nn.parallel import DistributedDataParallel

from ._backend import Backend, indexed
from ._options import Options
from ._outcome import ask_futures

# The back ends that serve a `Dispatcher` on groups of NCCL or Gloo.
_GUESTS: weakref.WeakKeyDictionary[dist.ProcessGroup, Backend] = weakref.WeakKeyDictionary()


class Choice(NamedTuple):
    """What a call ran."""

    algorithm: str
    form: str
    protocol: str


def create(group: _DistributedBackendOptions, options: object) -> Backend | dist.ProcessGroup:
    if not isinstance(options, Options | None):
        raise TypeError(f"`pg_options` must be pymsccl.torch.Options, not {type(options).__name__}")
    place = group.store, group.group_rank, group.group_size
    backend = Backend(*place, group.timeout, group.group_id, options or Options())
    if Backend.IS_KNOWN_TO_CPP:
        ask_futures()
        return backend
    from ._older.group import ForwardingGroup

    return ForwardingGroup(backend)


def _backends(group: dist.ProcessGroup) -> list[object]:
    found = [group._get_backend(device) for device in group._device_types]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each.
    return [getattr(backend, "wrapped_pg", backend) for backend in found]


def _own_backend(group: dist.ProcessGroup) -> Backend | None:
    return next((it for it in _backends(group) if isinstance(it, Backend)), None)


def backend_of(group: dist.ProcessGroup | None) -> Backend:
    """The group's back end of msccl. A group that has none gets one, which ends with the group."""
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not in the group, or there is no default group yet")
    backend = _own_backend(group) or _GUESTS.get(group)
    if backend is None:
        theirs = getattr(next(iter(_backends(group)), None), "options", None)
        timeout = getattr(theirs, "_timeout", dist.default_pg_timeout)
        place = PrefixStore("msccl", group.get_group_store()), group.rank(), group.size()
        backend = _GUESTS[group] = Backend(*place, timeout, group.group_name, Options())
        weakref.finalize(group, backend.shutdown).atexit = False
    return backend


def last_choice(group: dist.ProcessGroup, device: torch.device | str) -> Choice | None:
    """The schedule, form and protocol of the latest even collective on that device."""
    channel = backend_of(group)._channels.get(indexed(device))
    choice = channel and channel.communicator.last_choice()
    return Choice(*choice) if choice else None


def register_memory(group: dist.ProcessGroup, device: torch.device | str) -> None:
    """Called by all ranks. Their shared memory so far then serves the next call directly."""
    backend_of(group).register_memory(device)


_register_cpp_hook: Callable[..., None] = DistributedDataParallel._register_builtin_comm_hook


@functools.wraps(_register_cpp_hook)
def _register_builtin_hook(model: DistributedDataParallel, kind: BuiltinCommHookType) -> None:
    """DDP's fp16 hook in C++ asserts a type of future that Python code cannot make.

    A group of msccl therefore gets PyTorch's Python version of that hook.
    """
    if kind == BuiltinCommHookType.FP16_COMPRESS and _own_backend(model.process_group):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)
    else:
        _register_cpp_hook(model, kind)


# PyTorch makes every group from its own class, so a back end can add methods only there.
dist.ProcessGroup.last_choice = last_choice  # type: ignore[attr-defined]
dist.ProcessGroup.register_memory = register_memory  # type: ignore[attr-defined]
DistributedDataParallel._register_builtin_comm_hook = _register_builtin_hook  # type: ignore[method-assign]
