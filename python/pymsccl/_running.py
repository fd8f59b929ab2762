"""Times and checks calls on this machine. Each function starts the command, and gives its JSON."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from . import _arguments
from ._arguments import Counts, Form, Size
from ._command import start
from ._files import StrPath
from ._schedule import Schedule

Backend = Literal["auto", "cpu", "cuda"]


def _report(
    verb: str, subject: str | Schedule, counts: Counts | None, **options: object
) -> dict[str, Any]:
    word, plan = ("-", subject.emit("json")) if isinstance(subject, Schedule) else (subject, None)
    protocol = subject._bound_protocol if isinstance(subject, Schedule) else None
    named = None if counts is None else _arguments.counts(counts)
    if isinstance(named, list) and isinstance(subject, Schedule) and len(named) != subject.ranks:
        raise ValueError(f"`counts` has {len(named)} rows, and the schedule {subject.ranks} ranks")
    with tempfile.TemporaryDirectory(prefix="msccl-") as folder:
        if isinstance(named, list):
            table = Path(folder, "counts.csv")
            table.write_text("".join(",".join(f"{it:.17g}" for it in row) + "\n" for row in named))
            named = str(table)
        try:
            text = start(verb, [word], plan, counts=named, protocol=protocol, json=True, **options)
        except ValueError as error:
            raise ValueError(str(error).replace(f"{folder}/counts.csv", "counts")) from None
    return dict(json.loads(text.replace(f"{folder}/counts.csv", "counts")))


def run_uneven(
    subject: str | Schedule,
    counts: Counts,
    size: Size | None = None,
    *,
    dtype: str | None = None,
    host_counts: bool = False,
    backend: Backend = "auto",
) -> dict[str, Any]:
    """Runs one uneven all-to-all and checks every element, as `msccl run --counts` does.

    `subject` is a schedule, or "alltoallv" for what selection picks. A wrong element raises.
    """
    options = {"bytes": size, "dtype": dtype, "host_counts": host_counts, "backend": backend}
    return _report("run", subject, counts, **options)


def bench(
    subject: str | Schedule,
    min_size: Size | None = None,
    max_size: Size | None = None,
    *,
    factor: int = 2,
    ranks: int | None = None,
    dtype: str | None = None,
    counts: Counts | None = None,
    backend: Backend = "auto",
    form: Form | None = None,
    **options: int | str | bool,
) -> dict[str, Any]:
    """Times a schedule, a collective or "dispatch" from one size to another, as `msccl bench` does.

    Other keywords are the command's long options, as in `iters=100, cudagraph=5, chained=True`.
    """
    last = min_size if max_size is None else max_size
    sizes = {"minbytes": min_size, "maxbytes": last, "stepfactor": factor}
    ranks_args = {"ranks": ranks, "backend": backend, "form": form}
    return _report("bench", subject, counts, datatype=dtype, **sizes, **ranks_args, **options)


def tune(
    table: StrPath,
    collectives: str | Iterable[str] = (),
    min_size: Size | None = None,
    max_size: Size | None = None,
    *,
    factor: int = 2,
    ranks: int | Iterable[int] | None = None,
    measurements: StrPath | None = None,
    backend: Backend = "auto",
    form: Form | None = None,
) -> list[dict[str, Any]]:
    """Times every candidate, and writes `table` for MSCCL_TUNING_FILE, as `msccl tune` does."""
    text = start(
        "tune",
        [collectives] if isinstance(collectives, str) else list(collectives),
        output=os.fspath(table),
        minbytes=min_size,
        maxbytes=max_size,
        stepfactor=factor,
        ranks=",".join(map(str, ranks)) if isinstance(ranks, Iterable) else ranks,
        measurements=None if measurements is None else os.fspath(measurements),
        backend=backend,
        form=form,
        json=True,
    )
    return list(json.loads(text))
