"""Where a job's communication time goes, and the schedules that would shorten it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._arguments import within
from ._diagnostics import checked, tell
from ._files import StrPath, write_all
from ._machine import find_machine


@dataclass(frozen=True)
class Advice:
    """`print` shows it as `msccl advise` does."""

    report: dict[str, Any] = field(repr=False)
    """As in `msccl advise --json`."""
    sources: dict[str, str] = field(repr=False)
    """The text of each faster schedule, by its file's name."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text

    def save(self, folder: StrPath) -> None:
        """Writes the sources to a folder, ready for MSCCL_ALGO_DIR."""
        write_all(folder, self.sources)


def advise(
    paths: StrPath | Iterable[StrPath],
    topology: StrPath | None = None,
    *,
    top: int | None = None,
    time_limit: float | None = None,
) -> Advice:
    """Reads a folder from MSCCL_RECORD, PyTorch profiler traces or NCCL logs."""
    names = [os.fspath(it) for it in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    machine = None if topology is None else find_machine(topology)
    encoded, text, files = checked(
        _native.advise, names, machine, within("top", top, 0), time_limit
    )
    report = json.loads(encoded)
    tell(report["notes"])
    return Advice(report, dict(files), text)
