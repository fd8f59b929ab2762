"""Makes `is_success` and `exception` tell of a failed call, from PyTorch 2.16 on.

There the caller gets our work inside an object of PyTorch's, which passes most questions on but
answers these two from state that only C++ can set. A program that polls would then take the output
of a failed call for a result. The work's future is passed on, and has the error.
"""

import functools
from collections.abc import Callable

import torch.distributed as dist

_cpp_is_success: Callable[[dist.Work], bool] = dist.Work.is_success
_cpp_exception: Callable[[dist.Work], object] = dist.Work.exception


def _error_of_future(work: dist.Work) -> Exception | None:
    try:
        future = work.get_future() if work.is_completed() else None
    except RuntimeError:
        # Not all work of other back ends has a future.
        return None
    try:
        if future is not None and future.done():
            future.value()
    except RuntimeError as error:
        return error
    return None


@functools.wraps(_cpp_is_success)
def _is_success(work: dist.Work) -> bool:
    return _cpp_is_success(work) and _error_of_future(work) is None


@functools.wraps(_cpp_exception)
def _exception(work: dist.Work) -> object:
    return _cpp_exception(work) or _error_of_future(work)


def ask_futures() -> None:
    for name, method in [("is_success", _is_success), ("exception", _exception)]:
        setattr(dist.Work, name, method)
