"""Runs the code of the `msccl` command in this process, with exceptions for its faults."""

import operator
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import SupportsIndex, TypeAlias

from . import _native
from ._diagnostics import Diagnostic, Remark, ScheduleWarning, diagnostics_among, read_remarks
from ._page import Page

Argument: TypeAlias = "SupportsIndex | Iterable[Argument]"
Size = int | str
Sizes = Size | Iterable[Size]

_WRONG_USAGE = 2


class ScheduleError(Exception):
    """A schedule was rejected. The message shows each fault at its line."""

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = diagnostics
        self._subject: tuple[list[str], dict[str, _native.Source]] | None = None

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))

    def __reduce__(self) -> tuple[type, tuple[list[Diagnostic]]]:
        return type(self), (self.diagnostics,)

    def view(self) -> Page:
        """The page that shows why a load or a build failed."""
        if self._subject is None:
            raise ValueError("only the fault of a load or a build has a page")
        options, sources = self._subject
        return Page(_native.run(["view", *options, "--", *sources], sources).output)


def flags(**options: object) -> list[str]:
    """`in_place=True` gives `--in-place`, and `form="direct"` gives `--form=direct`."""
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={_word(value)}")
        for name, value in options.items()
        if value is not None and value is not False
    ]


def _word(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    return ",".join(map(str, value)) if isinstance(value, Iterable) else str(value)


def defines(parameters: Mapping[str, Argument]) -> list[str]:
    def spell(name: str, value: Argument) -> str:
        if isinstance(value, Iterable) and not isinstance(value, str):
            return "[" + ",".join(spell(name, item) for item in value) + "]"
        if isinstance(value, SupportsIndex):
            return str(operator.index(value))
        raise TypeError(f"`{name}` must be a whole number or a list of them, not {value!r}")

    return [f"--define={name}={spell(name, value)}" for name, value in parameters.items()]


def run(
    arguments: list[str],
    sources: dict[str, _native.Source] | None = None,
    known: Collection[Remark] = (),
) -> _native.Transcript:
    """Raises if the command fails. Otherwise it passes on the remarks that are not `known`."""
    transcript = _native.run(arguments, sources or {})
    remarks = read_remarks(transcript.remarks)
    diagnostics = diagnostics_among(remarks)
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        raise ScheduleError(diagnostics)
    if transcript.status != 0:
        raise failure(transcript.status, str(remarks[-1]))
    for remark in remarks:
        if remark in known:
            continue
        if isinstance(remark, Diagnostic) and remark.severity == "note":
            print(remark, file=sys.stderr)
        else:
            warnings.warn(str(remark), ScheduleWarning, stacklevel=_depth_of_caller())
    return transcript


def failure(status: int, message: str) -> Exception:
    kind = ValueError if status == _WRONG_USAGE else RuntimeError
    return kind(message.strip().removeprefix("error: "))


def _depth_of_caller() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        depth, frame = depth + 1, frame.f_back
    return depth
