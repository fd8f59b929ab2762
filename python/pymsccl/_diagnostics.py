"""What the compiler says of a schedule."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

from . import _native
from ._page import Page

_P = ParamSpec("_P")
_T = TypeVar("_T")


class ScheduleWarning(UserWarning):
    """A warning or a note that the command would print."""


@dataclass(frozen=True)
class Label:
    """A place in a file, or in the Python that built the schedule. Lines count from 1."""

    file: str
    line: int
    column: int
    text: str


@dataclass(frozen=True)
class Diagnostic:
    """As in `msccl check --json`. `str` gives it as the command shows it."""

    code: str
    severity: str
    message: str
    help: str | None
    labels: tuple[Label, ...]
    steps: tuple[tuple[int, int, int], ...]
    """The rank, block and step of each step that it names."""
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


class ScheduleError(Exception):
    """A schedule was rejected. The message shows each fault at its line."""

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = diagnostics
        self._rejection: _native.Rejection | None = None

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))

    def __reduce__(self) -> tuple[type, tuple[list[Diagnostic]]]:
        return type(self), (self.diagnostics,)

    def view(self) -> Page:
        """The page that shows the faults at their lines and steps."""
        if self._rejection is None:
            raise ValueError("a fault has a page only in the process that found it")
        return Page(self._rejection.view())


def checked(call: Callable[_P, _T], *arguments: _P.args, **named: _P.kwargs) -> _T:
    """Calls the extension, and raises `ScheduleError` if that rejects a schedule."""
    try:
        return call(*arguments, **named)
    except _native.Fault as fault:
        (rejection,) = fault.args
        error = ScheduleError(read_diagnostics(rejection.diagnostics()))
        error._rejection = rejection
        raise error from None


def read_diagnostics(encoded: str) -> list[Diagnostic]:
    diagnostics = []
    for found, text in json.loads(encoded):
        labels = tuple(Label(**label) for label in found["labels"])
        steps = tuple((step["rank"], step["block"], step["step"]) for step in found["steps"])
        heading = found["code"], found["severity"], found["message"], found["help"]
        diagnostics.append(Diagnostic(*heading, labels, steps, text.rstrip()))
    return diagnostics


def tell(remarks: Iterable[Diagnostic | str]) -> None:
    """Warns of each, at the caller's line. What a source printed goes to standard error."""
    for remark in remarks:
        if isinstance(remark, Diagnostic) and remark.severity == "note":
            print(remark, file=sys.stderr)
        else:
            warnings.warn(str(remark), ScheduleWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        depth, frame = depth + 1, frame.f_back
    return depth
