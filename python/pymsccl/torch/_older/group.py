"""The process group that forwards to the back end."""

# The base class overloads these methods, and its stubs differ from release to release.
# mypy: disable-error-code="override, assignment, call-arg"

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as bindings
from torch.distributed import distributed_c10d as c10d

from .._backend import Backend
from .._call import PLAIN_TENSORS
from .._dynamo import untraced
from .._methods import tensors_in
from . import operators

_modes = torch._C._len_torch_dispatch_stack
_registers_work = bindings._allow_inflight_collective_as_graph_input

# What ends the arguments of a method's main overload, which is the one that the back end has.
_LAST_ARGUMENTS = {kind for name, kind in vars(bindings).items() if name.endswith("Options")}


def _caller(function: Callable[..., object]) -> FrameType | None:
    """The frame of the function of torch.distributed that led here, if it did."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals["__name__"].startswith(("pymsccl", c10d.__name__)):
        if frame.f_code is function.__code__:
            return frame
        frame = frame.f_back
    return None


def _forwarded(name: str, target: str = "", *, is_overloaded: bool = True) -> Callable[..., object]:
    """A method that calls the back end itself, unless PyTorch's dispatcher has a part to play.

    It has one for a trace or another mode, for a subclass of tensor, for a wait in compiled code,
    and for a device of another back end. PyTorch also resolves the other overloads on that way.
    """
    direct = getattr(Backend, target or name)

    @untraced
    def method(group: "ForwardingGroup", /, *arguments: object, **named: object) -> object:
        if not named and (not is_overloaded or type(arguments[-1]) in _LAST_ARGUMENTS):
            tensor = arguments[0]
            while type(tensor) is list:
                # A gather has no outputs on most ranks.
                tensor = tensor[0] if tensor else next(tensors_in(arguments), None)
            if (
                isinstance(tensor, Tensor)
                and type(tensor) in PLAIN_TENSORS
                and (group._has_cuda if tensor.is_cuda else group._has_cpu and tensor.is_cpu)
                and not _modes()
                and not _registers_work()
            ):
                return direct(group._backend, *arguments)
        return operators.dispatch(group._plain, name, arguments, named)

    return method


class ForwardingGroup(dist.ProcessGroup):
    """It takes the place of the plain group that PyTorch was making, and keeps that one inside.

    The plain group has the other back ends of a string like "cpu:gloo,cuda:msccl", and is the one
    that PyTorch's dispatcher sees.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.rank(), backend.size())
        # PyTorch tells a new back end neither of its group nor of its devices.
        making = _caller(c10d._new_process_group_helper)
        if making is None:
            raise RuntimeError(f"msccl does not know how PyTorch {torch.__version__} makes a group")
        self._backend, self._plain = backend, making.f_locals["pg"]
        names = making.f_locals["backend_config"].get_device_backend_map()
        self._kinds = [kind for kind, name in names.items() if name == "msccl"]
        if len(self._kinds) + len(self._plain._device_types) < len(names):
            raise ValueError(
                f"in PyTorch {torch.__version__}, msccl must be the last of a group's back ends, "
                'as in "cpu:gloo,cuda:msccl"'
            )
        self._has_cpu, self._has_cuda = "cpu" in self._kinds, "cuda" in self._kinds
        self._name = backend._name
        self._left_in_batch = 0
        operators.SERVED[self] = operators.SERVED[self._plain] = backend, self._kinds

    allreduce = _forwarded("allreduce")
    broadcast = _forwarded("broadcast")
    reduce = _forwarded("reduce")
    allgather = _forwarded("allgather")
    reduce_scatter = _forwarded("reduce_scatter")
    gather = _forwarded("gather")
    scatter = _forwarded("scatter")
    alltoall = _forwarded("alltoall")
    _allgather_base = _forwarded("_allgather_base", "all_gather_single")
    _reduce_scatter_base = _forwarded("_reduce_scatter_base", "reduce_scatter_single")
    alltoall_base = _forwarded("alltoall_base", "all_to_all_single")
    allreduce_coalesced = _forwarded("allreduce_coalesced", is_overloaded=False)
    allgather_coalesced = _forwarded("allgather_coalesced", is_overloaded=False)
    allgather_into_tensor_coalesced = _forwarded(
        "allgather_into_tensor_coalesced", "all_gather_single_coalesced", is_overloaded=False
    )
    reduce_scatter_tensor_coalesced = _forwarded(
        "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced", is_overloaded=False
    )
    # The names from PyTorch 2.13 on.
    all_gather_single = _forwarded("all_gather_single")
    reduce_scatter_single = _forwarded("reduce_scatter_single")
    all_to_all_single = _forwarded("all_to_all_single")
    gather_single = _forwarded("gather_single")
    all_gather_single_coalesced = _forwarded("all_gather_single_coalesced", is_overloaded=False)
    reduce_scatter_single_coalesced = _forwarded(
        "reduce_scatter_single_coalesced", is_overloaded=False
    )

    recv_anysource = _forwarded("recv_anysource", is_overloaded=False)
    _send = _forwarded("send", is_overloaded=False)
    _recv = _forwarded("recv", is_overloaded=False)

    @untraced
    def barrier(self, *arguments: object, **named: object) -> object:
        opts = named.get("opts", arguments[0] if arguments else None)
        is_ours = (getattr(opts, "device", None) or torch.device("cpu")).type in self._kinds
        if is_ours and type(opts) is bindings.BarrierOptions and not _modes():
            return self._backend.barrier(opts)
        return operators.dispatch(self._plain, "barrier", arguments, named)

    @untraced
    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> object:
        return self._transfer(self._send, tensors, peer, tag)

    @untraced
    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> object:
        return self._transfer(self._recv, tensors, peer, tag)

    def _transfer(
        self, start: Callable[..., object], tensors: Sequence[Tensor], *peer: int
    ) -> object:
        """`batch_isend_irecv` announces a batch only to a plain group, so this one counts along."""
        if not self._left_in_batch:
            device = tensors[0].device
            batch = _caller(c10d.batch_isend_irecv)
            if batch is None or device.type not in self._kinds or self._backend._batch:
                return start(tensors, *peer)
            self._left_in_batch = len(batch.f_locals["p2p_op_list"])
            self._backend.start_coalescing()
        left, self._left_in_batch = self._left_in_batch - 1, 0
        start(tensors, *peer)
        self._left_in_batch = left
        return None if left else self._backend.end_coalescing()

    def _start_coalescing(self, device: torch.device) -> None:
        if torch.device(device).type in self._kinds:
            return self._backend.start_coalescing()
        self._plain._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> object:
        if torch.device(device).type in self._kinds:
            return self._backend.end_coalescing()
        return self._plain._end_coalescing(device)

    def abort(self) -> None:
        self._backend.abort()
        self._plain.abort()

    def shutdown(self) -> None:
        self._plain.shutdown()
        self._backend.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        self._plain.set_timeout(timeout)
        self._backend.set_timeout(timeout)

    def _get_backend(self, device: torch.device) -> object:
        is_ours = torch.device(device).type in self._kinds
        return self._backend if is_ours else self._plain._get_backend(device)

    @property
    def _device_types(self) -> list[torch.device]:
        # To a new group that names devices, PyTorch attaches hooks that need a back end in C++.
        if self not in c10d._world.pg_map:
            return []
        return [*self._plain._device_types, *map(torch.device, self._kinds)]

    def get_group_store(self) -> object:
        return self._plain.get_group_store()

    # PyTorch keeps a group's names in its C++ back ends.

    def getBackendName(self) -> str:
        return "msccl"

    def _get_backend_name(self) -> str:
        return "msccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._plain._set_group_name(name)
