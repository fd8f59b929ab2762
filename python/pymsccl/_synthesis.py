"""Schedules that are derived for a machine."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from . import _arguments
from ._arguments import Sizes, within
from ._diagnostics import checked, tell
from ._files import StrPath, write_all
from ._machine import find_machine, narrowed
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
        write_all(folder, self.sources)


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
    group: Iterable[int] | None = None,
) -> Synthesis:
    """Derives the best schedules for `topology`, or for this machine if that is None."""
    limits = within("max_chunks", max_chunks, 1), within("max_hops", max_hops, 0), time_limit
    goal = collective, _arguments.sizes(size), within("root", root, 0), in_place, limits
    predictions, files, notes = checked(narrowed(find_machine(topology), group).synthesise, *goal)
    tell(notes)
    return Synthesis(
        [loads(text, name) for name, text in files], dict(files), json.loads(predictions)
    )
