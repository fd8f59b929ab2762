"""Tells PyTorch of the back end "msccl".

`import torch` runs this, so it stands apart from `pymsccl`, and loads nothing of that until a group
is made.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pymsccl.torch import Options
    from torch._C._distributed_c10d import _DistributedBackendOptions


def _create(group: "_DistributedBackendOptions", options: "Options | None") -> object:
    from pymsccl.torch import ProcessGroup

    return ProcessGroup(
        group.store, group.group_rank, group.group_size, group.timeout, group.group_id, options
    )


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("msccl", _create, extended_api=True, devices=["cpu", "cuda"])
