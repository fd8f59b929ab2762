"""Proved schedules, and all that the command can do with one."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _command, _native
from ._command import Argument, ScheduleError, Size, Sizes, defines, flags
from ._diagnostics import Diagnostic, diagnostics_among, read_remarks
from ._files import StrPath, write
from ._page import Page

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

Form = Literal["written", "staged", "direct"]
Format = Literal["plan", "json", "xml"]
Protocol = Literal["LL", "LL128", "Simple"]
Target = Literal["native", "rccl", "azure", "msccl"]

_FORMATS: dict[str, Format] = {".plan": "plan", ".json": "json", ".xml": "xml"}


class Schedule:
    """A proved schedule, from `load`, `loads`, `Builder.build` or `synthesise`.

    Each method does what the command of its name does. Sizes are bytes of a rank's larger buffer,
    as a number or as text such as "64M".
    """

    def __init__(self, label: str, source: _native.Source, options: list[str]) -> None:
        self._label, self._source, self._options = label, source, options
        self._warnings: list[Diagnostic] = []
        try:
            transcript = self._run("check", "--json")
        except ScheduleError as error:
            error._subject = options, {label: source}
            raise error from None
        assert transcript.proved is not None
        self._proved = transcript.proved
        self._warnings = diagnostics_among(read_remarks(transcript.remarks))
        (verdict,) = json.loads(transcript.output)
        self.name: str = verdict["name"]
        self.collective: str = verdict["collective"]
        self.ranks: int = verdict["ranks"]
        self.root: int | None = verdict["root"]
        self.protocol: Protocol = verdict["protocol"]
        self.min_bytes: int = verdict["min_bytes"]
        self.max_bytes: int | None = verdict["max_bytes"]
        self.result_checked: bool = verdict["result_checked"]
        self.programs: list[dict[str, Any]] = verdict["programs"]
        """The figures of each placement's program, as in `msccl check --json`."""

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: {self.collective} on {self.ranks} ranks>"

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        """Another process gets the plan, and proves it again."""
        return loads, (self.emit("json"), self.name)

    def _run(self, command: str, *arguments: str) -> _native.Transcript:
        words = [command, *self._options, *arguments, "--", self._label]
        return _command.run(words, {self._label: self._source}, self._warnings)

    def check(self, topology: StrPath | None = None, *, strict: bool = False) -> list[Diagnostic]:
        """Gives the warnings, with those of transfers that have no direct path on `topology`.

        With `strict`, such a transfer raises `ScheduleError`.
        """
        transcript = self._run("check", *flags(topology=topology, strict=strict))
        return diagnostics_among(read_remarks(transcript.remarks))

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
        """The schedule as MSCCL XML for the runtime `target`, as a JSON plan, or as a listing."""
        placement = flags(in_place=in_place is True, out_of_place=in_place is False)
        return self._run(
            "compile", *flags(emit=format, target=target, form=form), *placement
        ).output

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
        size: Sizes,
        *,
        form: Form | None = None,
        in_place: bool = False,
        timeline: bool = False,
    ) -> dict[str, Any]:
        """The prediction of `msccl simulate --json`, whose `time_us` is the time of one call."""
        options = flags(topology=topology, bytes=size, form=form, in_place=in_place)
        transcript = self._run("simulate", *options, *flags(json=True, timeline=timeline))
        return dict(json.loads(transcript.output))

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
        options = flags(topology=topology, bytes=size, form=form, in_place=in_place, trace=trace)
        return Page(self._run("view", *options).output)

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

        options = flags(op=op, backend=backend, form=form, in_place=in_place, dtype=dtype)
        binding = [option for option in self._options if option.startswith("--protocol=")]
        return _arrays.run(self.emit("json"), inputs, options + binding)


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
    name = os.fspath(source)
    options = flags(collective=collective, root=root, instances=instances, protocol=protocol)
    return Schedule(name, _native.Source.open(name), options + defines(parameters))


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
    options = flags(collective=collective, root=root, instances=instances, protocol=protocol)
    return Schedule(name, _native.Source.of_text(name, text), options + defines(parameters))


def builtins(collective: str | None = None) -> list[dict[str, Any]]:
    """The built-ins, as in `msccl list --json`."""
    arguments = ["list", "--json", *(["--", collective] if collective else [])]
    listed = json.loads(_command.run(arguments).output)
    return [entry for entry in listed if entry["source"] == "built-in"]


def simulate(
    collective: str,
    topology: StrPath,
    size: Sizes,
    *,
    ranks: int | None = None,
    root: int | None = None,
    in_place: bool = False,
) -> dict[str, Any]:
    """As `Schedule.simulate`, for whatever selection would run for a collective on that machine."""
    options = flags(topology=topology, bytes=size, root=root, in_place=in_place, json=True)
    options += defines({} if ranks is None else {"ranks": ranks})
    return dict(json.loads(_command.run(["simulate", *options, "--", collective]).output))
