"""Tells PyTorch of the back end "msccl".

`import torch` runs this, so it stands apart from `pymsccl`, and loads nothing of that until a group
is made.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pymsccl.torch import Options
    from torch._C._distributed_c10d import _DistributedBackendOptions


def _create(group: "_DistributedBackendOptions", options: "Options | None") -> object:
    from pymsccl.torch._groups import create

    return create(group, options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("msccl", _create, extended_api=True, devices=["cpu", "cuda"])
