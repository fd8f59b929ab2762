"""What would run for a collective under this process's variables, and how long it would take."""

import json
from collections.abc import Iterable
from typing import Any

from . import _arguments, _native
from ._arguments import Counts, Form, Protocol, Size, Sizes, within
from ._diagnostics import checked, tell
from ._files import StrPath
from ._machine import draw, find_machine, narrowed, predict, selection
from ._page import Page
from ._schedule import Schedule


def _call(collective: str, ranks: int | None, root: int | None) -> _native.Call:
    return _native.Call.collective(collective, within("ranks", ranks, 1), within("root", root, 0))


def select(
    collective: str,
    topology: StrPath | None,
    size: Size,
    *,
    ranks: int | None = None,
    root: int | None = None,
    in_place: bool = False,
    form: Form | None = None,
    protocol: Protocol | None = None,
    nodes: int = 1,
    shared_gpu: bool = False,
    cpu: bool = False,
    direct: bool = True,
    ll128: bool = True,
    group: Iterable[int] | None = None,
) -> dict[str, Any]:
    """What would run, and why nothing else would, as in `msccl select --json`.

    Without a topology it is MSCCL_TOPOLOGY's machine, or else `ranks` on `nodes` equal hosts.
    """
    is_assumed = nodes != 1 or shared_gpu or cpu
    if topology is not None and is_assumed:
        raise ValueError("`nodes`, `shared_gpu` and `cpu` stand in place of a topology")
    machine = None if topology is None else find_machine(topology)
    machine = machine or (None if is_assumed else _native.Machine.named_by_environment())
    if machine is None and ranks is None:
        raise ValueError("give `ranks` or a topology")
    machine = machine or _native.Machine.assumed(within("nodes", nodes, 1) or 1, shared_gpu, cpu)
    call = _call(collective, ranks, root)
    selected = selection(
        narrowed(machine, group).limited(direct, ll128), call, in_place, form, protocol
    )
    tell(selected.notes())
    return dict(json.loads(checked(selected.explain, _arguments.size(size))))


def simulate(
    collective: str | Schedule | Iterable[str | Schedule],
    topology: StrPath,
    size: Sizes | None = None,
    *,
    ranks: int | None = None,
    root: int | None = None,
    in_place: bool = False,
    form: Form | None = None,
    protocol: Protocol | None = None,
    timeline: bool = False,
    counts: Counts | None = None,
    dtype: str | None = None,
    group: Iterable[int] | None = None,
) -> dict[str, Any]:
    """As `Schedule.simulate`, for whatever selection would run for a collective on that machine.

    A list compares schedules with each other, or with a collective's name. `ranks` and `root` are
    those of the collective.
    """
    machine = narrowed(find_machine(topology), group)

    def call(subject: str | Schedule) -> _native.Call:
        if isinstance(subject, Schedule):
            return _native.Call.of(subject._filling(machine))
        if counts is not None and subject.lower() in ("alltoall", "alltoallv"):
            return _native.Call.uneven(within("ranks", ranks, 1))
        return _call(subject, ranks, root)

    subjects = [collective] if isinstance(collective, str | Schedule) else collective
    calls = [call(subject) for subject in subjects]
    return predict(machine, calls, size, form, protocol, in_place, timeline, counts, dtype)


def view(
    collective: str,
    topology: StrPath | None = None,
    size: Size | None = None,
    *,
    ranks: int | None = None,
    root: int | None = None,
    in_place: bool = False,
    form: Form | None = None,
    protocol: Protocol | None = None,
) -> Page:
    """As `Schedule.view`, for whatever selection would run for a collective."""
    call = _call(collective, ranks, root)
    machine = (
        _native.Machine.default_for(ranks or 1) if topology is None else find_machine(topology)
    )
    return draw(selection(machine, call, in_place, form, protocol), size)
