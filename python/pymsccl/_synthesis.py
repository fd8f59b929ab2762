"""Schedules that are derived for a machine."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _command
from ._command import Sizes, flags
from ._files import StrPath, write
from ._schedule import Schedule, loads


@dataclass(frozen=True)
class Synthesis:
    """A schedule for each stretch of the sizes that were asked for."""

    schedules: list[Schedule]
    sources: dict[str, str] = field(repr=False)
    """The text of each, by its file's name."""
    predictions: list[dict[str, Any]] = field(repr=False)
    """For each size, as in `msccl synth --json`."""

    def save(self, folder: StrPath) -> None:
        """Writes the sources to a folder, ready for MSCCL_ALGO_DIR."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self.sources.items():
            write(Path(folder, name), text)


def synthesise(
    collective: str,
    topology: StrPath | None,
    size: Sizes,
    *,
    root: int | None = None,
    in_place: bool = False,
    max_chunks: int | None = None,
    max_hops: int | None = None,
    time_limit: float | None = None,
) -> Synthesis:
    """Derives the best schedules for `topology`, or for this machine if that is None."""
    options = flags(topology=topology, bytes=size, root=root, in_place=in_place, json=True)
    options += flags(max_chunks=max_chunks, max_hops=max_hops, time_limit=time_limit)
    with tempfile.TemporaryDirectory(prefix="msccl-") as folder:
        transcript = _command.run(["synth", *options, f"--output={folder}", "--", collective])
    report = json.loads(transcript.output)
    predictions = [
        {**row, "file": Path(row["file"]).name} for row in report.get("results", [report])
    ]
    sources = {Path(path).name: text for path, text in transcript.files}
    return Synthesis([loads(text, name) for name, text in sources.items()], sources, predictions)
