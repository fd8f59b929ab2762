"""Proved schedules, and all that the command can do with one."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _arguments, _native
from ._arguments import Argument, Counts, Form, Protocol, Size, Sizes, within
from ._diagnostics import Diagnostic, checked, read_diagnostics, tell
from ._files import StrPath, write
from ._machine import draw, find_machine, narrowed, predict, selection
from ._page import Page

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Format = Literal["plan", "short", "json", "xml"]
Target = Literal["native", "rccl", "azure", "msccl"]

_FORMATS: dict[str, Format] = {".plan": "plan", ".json": "json", ".xml": "xml"}


class Schedule:
    """A proved schedule, from `load`, `loads`, `Builder.build` or `synthesise`. It never changes.

    Each method does what the command of its name does. Sizes are bytes of a rank's larger buffer,
    as a number or as text such as "64M".
    """

    def __init__(self, proved: _native.Proved, bound_protocol: Protocol | None) -> None:
        self._proved, self._bound_protocol = proved, bound_protocol
        verdict = json.loads(proved.summary())
        self.name: str = verdict["name"]
        self.collective: str = verdict["collective"]
        self.ranks: int = verdict["ranks"]
        self.root: int | None = verdict["root"]
        self.protocol: Protocol = verdict["protocol"]
        self.min_bytes: int = verdict["min_bytes"]
        self.max_bytes: int | None = verdict["max_bytes"]
        self.result_checked: bool = verdict["result_checked"]
        self.invariant: bool | None = verdict["invariant"]
        """For an all-reduce or reduce-scatter, whether it is batch-invariant."""
        self.programs: list[dict[str, Any]] = verdict["programs"]
        """The figures of each placement's program, as in `msccl check --json`."""

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.collective} on {self.ranks} ranks>"

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        """Another process gets the plan, and proves it again."""
        return loads, (self.emit("json"), self.name)

    def _filling(self, machine: _native.Machine) -> _native.Proved:
        return checked(self._proved.filling, machine)

    def check(self, topology: StrPath | None = None, *, strict: bool = False) -> list[Diagnostic]:
        """Gives the warnings, with those of transfers that have no direct path on `topology`.

        With `strict`, such a transfer raises `ScheduleError`.
        """
        if topology is None and strict:
            raise ValueError("`strict` needs a topology")
        if topology is None:
            return read_diagnostics(self._proved.warnings())
        machine = find_machine(topology)
        proved = self._filling(machine)
        relayed = read_diagnostics(checked(proved.check_paths, machine, strict))
        tell(relayed)
        return read_diagnostics(proved.warnings()) + relayed

    def compile(self, *, form: Form | None = None, in_place: bool | None = None) -> str:
        """The plan's listing, to read and to diff. `in_place` keeps one placement's program."""
        return self.emit("plan", form=form, in_place=in_place)

    def emit(
        self,
        format: Format = "xml",
        *,
        target: Target | None = None,
        form: Form | None = None,
        in_place: bool | None = None,
    ) -> str:
        """MSCCL XML for the runtime `target`, a JSON plan, or a listing or short listing."""
        text, warnings = checked(self._proved.emit, format, target, form, in_place)
        tell(read_diagnostics(warnings))
        return text

    def save(
        self,
        path: StrPath,
        *,
        target: Target | None = None,
        form: Form | None = None,
        in_place: bool | None = None,
    ) -> None:
        """Writes what `emit` gives, in the format of the extension: .xml, .json or .plan."""
        format = _FORMATS.get(Path(path).suffix.lower())
        if format is None:
            raise ValueError(f"`{path}` must end in one of {', '.join(_FORMATS)}")
        write(path, self.emit(format, target=target, form=form, in_place=in_place))

    def simulate(
        self,
        topology: StrPath,
        size: Sizes | None = None,
        *,
        form: Form | None = None,
        in_place: bool = False,
        timeline: bool = False,
        counts: Counts | None = None,
        dtype: str | None = None,
        group: Iterable[int] | None = None,
    ) -> dict[str, Any]:
        """The prediction of `msccl simulate --json`, whose `time_us` is the time of one call.

        `counts` makes an all-to-all uneven: a skew's name, a file, or a row for each sender.
        """
        machine = narrowed(find_machine(topology), group)
        call = _native.Call.of(self._filling(machine))
        return predict(machine, [call], size, form, None, in_place, timeline, counts, dtype)

    def view(
        self,
        topology: StrPath | None = None,
        size: Size | None = None,
        *,
        form: Form | None = None,
        in_place: bool = False,
        trace: StrPath | None = None,
    ) -> Page:
        """The timeline, traffic and routes, beside the lines that they stem from."""
        machine = None if topology is None else find_machine(topology)
        if trace is not None and (size is not None or form or in_place):
            raise ValueError("a trace has a size, form and placement of its own")
        if trace is not None:
            return Page(checked(self._proved.view_trace, os.fspath(trace), machine))
        call = _native.Call.of(self._filling(machine) if machine else self._proved)
        machine = machine or _native.Machine.default_for(self.ranks)
        return draw(selection(machine, call, in_place, form, None), size)

    def run(
        self,
        inputs: "ArrayLike",
        *,
        op: str = "sum",
        backend: Literal["auto", "cpu", "cuda"] = "auto",
        form: Form | None = None,
        in_place: bool = False,
        dtype: str | None = None,
    ) -> "NDArray[Any]":
        """Runs once on an array with a row for each rank, and gives the outputs' rows.

        For a type that NumPy lacks, pass its bits as unsigned integers and name it in `dtype`.
        """
        from . import _arrays

        return _arrays.run(
            self.emit("json"),
            inputs,
            op=op,
            backend=backend,
            form=form,
            in_place=in_place,
            dtype=dtype,
            protocol=self._bound_protocol,
        )


def prove(
    source: _native.Source,
    parameters: Mapping[str, Argument],
    collective: str | None,
    root: int | None,
    instances: int | None,
    protocol: Protocol | None,
) -> Schedule:
    options = collective, within("root", root, 0), within("instances", instances, 1), protocol
    proved = checked(source.load, _arguments.parameters(parameters), *options)
    tell(read_diagnostics(proved.warnings()))
    return Schedule(proved, protocol)


def load(
    source: StrPath,
    /,
    *,
    collective: str | None = None,
    root: int | None = None,
    instances: int | None = None,
    protocol: Protocol | None = None,
    **parameters: Argument,
) -> Schedule:
    """Proves a .msccl source, MSCCL XML, a JSON plan or a built-in.

    Other keywords set its parameters, as in `load("allreduce_ring", ranks=4)`.
    """
    opened = checked(_native.Source.open, os.fspath(source))
    return prove(opened, parameters, collective, root, instances, protocol)


def loads(
    text: str,
    name: str = "<text>",
    /,
    *,
    collective: str | None = None,
    root: int | None = None,
    instances: int | None = None,
    protocol: Protocol | None = None,
    **parameters: Argument,
) -> Schedule:
    """As `load`, for a file's text. `name` is its path for diagnostics and imports."""
    source = _native.Source.from_text(name, text)
    return prove(source, parameters, collective, root, instances, protocol)


def builtins(collective: str | None = None) -> list[dict[str, Any]]:
    """The built-ins, as in `msccl list --json`."""
    return list(json.loads(_native.builtins(collective)))


def builtin_source(name: str) -> str:
    """A built-in's text, to read or to start from."""
    return _native.builtin_source(name)


def format_source(text: str, name: str = "<text>") -> str:
    """A .msccl source in the standard layout, as by `msccl fmt`."""
    return checked(_native.format_source, name, text)
