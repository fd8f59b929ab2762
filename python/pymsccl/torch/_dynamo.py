"""Keeps torch.compile out of the back end's own Python code."""

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame

_F = TypeVar("_F", bound=Callable[..., object])
_SKIP = eval_frame._FrameAction.SKIP


def untraced(function: _F) -> _F:
    """Marks a function that PyTorch calls, so that Dynamo compiles neither it nor what it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and costs time at every call.
    """
    eval_frame.set_code_exec_strategy(
        function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    )
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
