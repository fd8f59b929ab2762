"""Machines, and the steps that all predictions and pages share."""

import json
import os
from collections.abc import Iterable
from typing import Any

from . import _arguments, _native
from ._arguments import Counts, Form, Protocol, Size, Sizes
from ._diagnostics import checked, tell
from ._files import StrPath
from ._page import Page


def find_machine(topology: StrPath | None) -> _native.Machine:
    machine = _native.Machine.find(None if topology is None else os.fspath(topology))
    tell(machine.notes())
    return machine


def narrowed(machine: _native.Machine, group: Iterable[int] | None) -> _native.Machine:
    if group is None:
        return machine
    return machine.only_gpus([_arguments.within("group", gpu, 0) or 0 for gpu in group])


def topology(topology: StrPath | None = None) -> dict[str, Any]:
    """A machine's parts, links and paths, as in `msccl topology --json`. By default, this one's."""
    machine = None if topology is None else find_machine(topology)
    return dict(json.loads(_native.Machine.describe(machine)))


def selection(
    machine: _native.Machine,
    call: _native.Call,
    in_place: bool,
    form: Form | None,
    protocol: Protocol | None,
) -> _native.Selection:
    selected = checked(machine.select, call, in_place, form, protocol)
    tell(selected.warnings())
    return selected


def draw(selected: _native.Selection, size: Size | None) -> Page:
    return Page(checked(selected.view, None if size is None else _arguments.size(size)))


def predict(
    machine: _native.Machine,
    calls: list[_native.Call],
    size: Sizes | None,
    form: Form | None,
    protocol: Protocol | None,
    in_place: bool,
    timeline: bool,
    counts: Counts | None,
    dtype: str | None,
) -> dict[str, Any]:
    """The report of `msccl simulate`: for uneven counts, for one call, or a comparison."""
    sizes = [] if size is None else _arguments.sizes(size)
    is_one_call = counts is None and len(calls) == len(sizes) == 1
    if counts is None and (dtype or not sizes):
        raise ValueError("`dtype` is that of `counts`" if dtype else "give a size, or `counts`")
    if counts is not None and (form or protocol or in_place):
        raise ValueError("an uneven call has no form, protocol or placement to choose")
    if timeline and not is_one_call:
        raise ValueError("a timeline is of one even call, at one size")
    rivals = [selection(machine, call, in_place, form, protocol) for call in calls]
    if counts is not None:
        rows = _arguments.counts(counts)
        report = checked(_native.compare_uneven, rivals, rows, dtype or "f32", sizes)
    elif is_one_call:
        report = checked(rivals[0].simulate, sizes[0], timeline)
    else:
        report = checked(_native.compare, rivals, sizes)
    return dict(json.loads(report))
