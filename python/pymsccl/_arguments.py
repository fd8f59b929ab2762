"""Checks the arguments that many calls share, and brings them into the extension's form."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Literal, SupportsFloat, SupportsIndex, TypeAlias

from . import _native
from ._files import StrPath

Argument: TypeAlias = "SupportsIndex | Iterable[Argument]"
Size = int | str
Sizes = Size | Iterable[Size]
Counts = StrPath | Iterable[Iterable[SupportsFloat]]
Form = Literal["written", "staged", "direct"]
Protocol = Literal["LL", "LL128", "Simple"]


def parameters(given: Mapping[str, Argument]) -> list[tuple[str, object]]:
    def plain(name: str, value: Argument) -> object:
        if isinstance(value, Iterable) and not isinstance(value, str):
            return [plain(name, item) for item in value]
        if not isinstance(value, SupportsIndex):
            raise TypeError(f"`{name}` must be a whole number or a list of them, not {value!r}")
        return within(name, value, -(2**63), 2**63 - 1)

    return [(name, plain(name, value)) for name, value in given.items()]


def within(name: str, value: SupportsIndex | None, least: int, most: int = 65535) -> int | None:
    if value is not None and not least <= operator.index(value) <= most:
        raise ValueError(f"`{name}` must be from {least} to {most}, not {value}")
    return None if value is None else operator.index(value)


def sizes(given: Sizes) -> list[int]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    items = given if isinstance(given, Iterable) and is_several else [given]
    return _native.parse_sizes(",".join(map(str, items)))


def size(given: Size) -> int:
    first, *others = sizes(given)
    if others:
        raise ValueError(f"this call takes one size, not {given!r}")
    return first


def counts(given: Counts) -> str | list[list[float]]:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    try:
        return [[float(count) for count in row] for row in given]
    except TypeError as error:
        raise TypeError(f"`counts` needs a row of numbers for each rank: {error}") from None
