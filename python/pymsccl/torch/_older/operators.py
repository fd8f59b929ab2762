"""Kernels for the operators `c10d::*`, by which a call that went through the dispatcher reaches us.

PyTorch's own kernels look for a back end in C++. These stand just before them, and pass the calls
of other groups on. That costs those calls time, so they are registered only once they are needed.
"""

# The stubs lack the constructor without a store, and differ from release to release.
# mypy: disable-error-code="override, call-arg"

import functools
import threading
import weakref
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.distributed_c10d import GroupName

from .._backend import Backend
from .._dynamo import untraced
from .._methods import tensors_in
from .._work import NO_TIMEOUT, BatchWork, Work

# Each group's back end of msccl, and the kinds of device that it serves there.
SERVED: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Backend, list[str]]] = (
    weakref.WeakKeyDictionary()
)

_METHODS = {
    "_allgather_base_": "all_gather_single",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "scatter_": "scatter",
    "send": "send",
}
# The operators' arguments that a method takes within its options, or not at all.
_OPTIONS = {"reduce_op", "root_rank", "async_op", "timeout"}
_OPTIONS |= {"process_group", "root_tensor", "sparse_indices", "tensor", "device_ids", "config"}
_KEY = torch._C.DispatchKey.BackendSelect
_latest = threading.local()


class _Holder(dist.ProcessGroup):
    """C++ does not keep a Python `Work` alive, but for one that a group's method has returned."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, *_: object) -> Work:
        return self._work


class _DispatchedWork(BatchWork):
    """The caller's work. C++ has `held`, which forwards too few of the methods."""

    def __init__(self, work: Work, held: dist.Work) -> None:
        super().__init__()
        self.parts, self._held = [work], held

    @untraced
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        super().wait(timeout)
        # This takes it off the list of work that compiled code has yet to wait for.
        self._held.synchronize()
        return True


def dispatch(
    plain: dist.ProcessGroup, method: str, arguments: tuple[object, ...], named: dict[str, object]
) -> object:
    _register_kernels()
    _latest.work, _latest.arguments = None, (*arguments, *named.values())
    try:
        returned = getattr(plain, method)(*arguments, **named)
        return _latest.work or returned
    finally:
        _latest.work, _latest.arguments = None, ()


def _unboxed(op: torch.ScriptObject) -> dist.ReduceOp:
    kind = dist.ReduceOp.RedOpType(op.op())  # type: ignore[attr-defined]
    if kind != dist.ReduceOp.PREMUL_SUM:
        return dist.ReduceOp(kind)
    # The operator's argument does not show its factor, so that comes from the method's.
    for argument in getattr(_latest, "arguments", ()):
        if isinstance(original := getattr(argument, "reduceOp", argument), dist.ReduceOp):
            return original
    raise ValueError(f"PyTorch {torch.__version__} hides the factor of a replayed PREMUL_SUM")


@functools.cache
def _register_kernels() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, method in _METHODS.items():
        if operator := getattr(torch.ops.c10d, name, None):
            kernel = functools.partial(_kernel, operator.default, method)
            library.impl(name, kernel, _KEY.name, with_keyset=True)
    return library


@untraced
def _gather_into(keys: torch._C.DispatchKeySet, *arguments: object, **named: object) -> object:
    """Inductor emits this operator. Its C++ goes past a group's Python method."""
    group: Any = arguments[2]
    if (_resolve_process_group(GroupName(group)) if isinstance(group, str) else group) in SERVED:
        _register_kernels()
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default
    return operator.redispatch(keys.remove(_KEY), *arguments, **named)


_FUNCTIONAL = torch.library.Library("_c10d_functional", "IMPL")
_FUNCTIONAL.impl("all_gather_into_tensor_out", _gather_into, _KEY.name, with_keyset=True)


@untraced
def _kernel(
    operator: "torch._ops.OpOverload[..., object]",
    method: str,
    keys: torch._C.DispatchKeySet,
    *arguments: object,
) -> object:
    schema = operator._schema
    given: dict[str, Any] = dict(zip((it.name for it in schema.arguments), arguments, strict=False))
    backend, kinds = SERVED.get(dist.ProcessGroup.unbox(given["process_group"])) or (None, [])
    tensor: Tensor | None = next(tensors_in(arguments), None)
    if tensor is None or tensor.device.type not in kinds:
        return operator.redispatch(keys.remove(_KEY), *arguments)
    passed = [value for name, value in given.items() if name not in _OPTIONS]
    if "tag" not in given:
        options = SimpleNamespace(
            reduceOp=_unboxed(given["reduce_op"]) if "reduce_op" in given else None,
            rootRank=given.get("root_rank"),
            asyncOp=given.get("async_op", True),
            timeout=timedelta(milliseconds=given.get("timeout", -1)),
        )
        passed.append(options)
    work = getattr(backend, method)(*passed)
    held = dist.ProcessGroup.barrier(_Holder(work))
    _latest.work = _DispatchedWork(work, held)
    return (arguments[0], held.boxed()) if len(schema.returns) == 2 else held.boxed()
