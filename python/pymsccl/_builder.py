"""Schedules that are written as Python's loops and assignments."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, SupportsIndex

from . import _native
from ._arguments import Protocol, within
from ._diagnostics import checked
from ._lines import Lines
from ._schedule import Schedule, prove


class Sum:
    """Chunks that an assignment will add from left to right. `+` is the call's op."""

    def __init__(self, builder: "Builder", terms: list[_native.BufferView]) -> None:
        self._builder, self._terms = builder, terms

    def __add__(self, other: "Sum | Literal[0]") -> "Sum":
        if isinstance(other, Sum):
            return Sum(self._builder, self._terms + self._builder._terms_of(other))
        return self.__radd__(other)

    def __radd__(self, other: Literal[0]) -> "Sum":
        # Python's `sum` starts from 0. The result is new, so that `+=` on it writes no chunk.
        if isinstance(other, int) and other == 0:
            return Sum(self._builder, self._terms)
        return NotImplemented

    def __repr__(self) -> str:
        return " + ".join(map(self._builder._recorder.name, self._terms))


class Chunks(Sum):
    """A buffer, or chunks of it on one rank. The first index is the rank.

    It names a place, which is read when it is assigned. As with NumPy's views, `+=` writes there.
    """

    def __init__(self, builder: "Builder", place: _native.BufferView) -> None:
        super().__init__(builder, [place])
        self._place = place

    def __len__(self) -> int:
        return self._builder._recorder.length(self._place)

    def __iter__(self) -> Iterator["Chunks"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index: SupportsIndex | slice) -> "Chunks":
        if not isinstance(index, slice):
            start, end = self._position(index), None
        elif index.step in (None, 1):
            start = 0 if index.start is None else self._position(index.start)
            end = len(self) if index.stop is None else self._position(index.stop)
        else:
            raise ValueError(f"a slice of chunks has no step, and this one has {index.step}")
        builder = self._builder
        line = builder._lines.current()
        return Chunks(builder, checked(builder._recorder.index, self._place, start, end, line))

    def __setitem__(self, index: SupportsIndex | slice, value: Sum) -> None:
        self._builder._assign(self[index], value)

    def __iadd__(self, other: "Sum | Literal[0]") -> "Chunks":
        self._builder._assign(self, self + other)
        return self

    def _position(self, index: SupportsIndex) -> int:
        position = operator.index(index)
        return position + len(self) if position < 0 <= position + len(self) else position


class Builder:
    """Records assignments to chunks, whose result is that of reading them in order.

    The arguments are the settings of the schedule language, and `sizes` has the least and the
    greatest size to serve. A statement that is wrong raises `ScheduleError` at once.
    """

    def __init__(
        self,
        name: str,
        collective: str,
        ranks: int,
        *,
        chunks: int = 1,
        output_chunks: int | None = None,
        root: int | None = None,
        stages: int = 1,
        sizes: tuple[int, int | None] = (0, None),
    ) -> None:
        if not name.isidentifier():
            raise ValueError(f"a schedule's name is one word, and {name!r} is not")
        self.name, self.ranks = name, ranks
        self._lines = Lines()
        self._hints: tuple[int | None, int | None, int | None] = (None, None, None)
        shape, line = (ranks, chunks, output_chunks, root), self._lines.current()
        table = self._lines.table
        self._recorder = checked(_native.Recorder, table, collective, shape, stages, sizes, line)
        input, output = _native.Recorder.input_and_output()
        self.input, self.output = Chunks(self, input), Chunks(self, output)

    def scratch(self, *lengths: int, name: str = "scratch") -> Chunks:
        """A new buffer with these lengths on every rank. With none it is one chunk."""
        return Chunks(self, checked(self._recorder.scratch, name, lengths, self._lines.current()))

    def ensure(self, output: Chunks, value: Sum) -> None:
        """States which inputs some output of a custom collective must hold the sum of."""
        (place,) = self._terms_of(output)
        checked(self._recorder.ensure, place, self._terms_of(value), self._lines.current())

    @contextmanager
    def hints(
        self, *, channel: int | None = None, block: int | None = None, instances: int | None = None
    ) -> Iterator[None]:
        """Says where the assignments within the `with` run. Hints never change the result."""
        channel, block = within("channel", channel, 0), within("block", block, 0)
        instances = within("instances", instances, 1)
        outer = self._hints
        self._hints = (
            outer[0] if channel is None else channel,
            outer[1] if block is None else block,
            outer[2] if instances is None else instances,
        )
        try:
            yield
        finally:
            self._hints = outer

    def build(self, *, instances: int | None = None, protocol: Protocol | None = None) -> Schedule:
        """Compiles and proves what has been assigned so far."""
        source = checked(self._recorder.source, self.name)
        return prove(source, {}, None, None, instances, protocol)

    def _assign(self, destination: Chunks, value: Sum) -> None:
        terms, (line, callers) = self._terms_of(value), self._lines.with_callers()
        checked(self._recorder.assign, destination._place, terms, self._hints, line, callers)

    def _terms_of(self, value: Sum) -> list[_native.BufferView]:
        if not isinstance(value, Sum):
            raise TypeError(f"expected chunks or a sum of them, found {value!r}")
        if value._builder is not self:
            raise ValueError(f"`{value!r}` belongs to another schedule")
        return value._terms
