"""Finds the lines of Python that a statement stems from, so that diagnostics can show them."""

import linecache
import sys
from itertools import accumulate
from types import CodeType, FrameType

from . import _native

# The page shows the calls that led to a statement, up to this many.
_MOST_CALLERS = 8


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


class Lines:
    """Gives each line a number, which the recorder takes."""

    def __init__(self) -> None:
        self.table = _native.Lines()
        self._numbers: dict[tuple[str, int], int] = {}
        self._files: dict[str, tuple[int, list[bytes], list[int]]] = {}
        # Calls are followed up to a function that was under way when the builder was made.
        self._outer: set[CodeType] = set()
        frame: FrameType | None = _caller()
        while frame:
            self._outer.add(frame.f_code)
            frame = frame.f_back

    def current(self) -> int:
        return self._number(_caller())

    def with_callers(self) -> tuple[int, list[int]]:
        """The current line, and those of the calls that led to it, outermost first."""
        frame = _caller()
        line, callers = self._number(frame), list[int]()
        while frame.f_code not in self._outer and frame.f_back and len(callers) < _MOST_CALLERS:
            frame = frame.f_back
            callers.insert(0, self._number(frame))
        return line, callers

    def _number(self, frame: FrameType) -> int:
        key = frame.f_code.co_filename, frame.f_lineno
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = self._add(frame)
        return number

    def _add(self, frame: FrameType) -> int:
        name, index = frame.f_code.co_filename, frame.f_lineno - 1
        if name not in self._files:
            linecache.checkcache(name)
            self._files[name] = self._add_file(name, linecache.getlines(name, frame.f_globals))
        file, lines, starts = self._files[name]
        if index >= len(lines):
            # Python keeps no text of what `exec` or its prompt ran.
            file, lines, starts = self._add_file(name, ["\n"] * index + ["...\n"])
        line = lines[index]
        indent = len(line) - len(line.lstrip())
        return self.table.add_line(file, starts[index] + indent, starts[index] + len(line.rstrip()))

    def _add_file(self, name: str, lines: list[str]) -> tuple[int, list[bytes], list[int]]:
        encoded = [line.encode() for line in lines]
        starts = [0, *accumulate(map(len, encoded))]
        return self.table.add_file(name, "".join(lines)), encoded, starts
