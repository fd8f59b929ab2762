"""What the compiler says of a schedule."""

import json
from dataclasses import dataclass, field


class ScheduleWarning(UserWarning):
    """A warning or a note that the command would print."""


@dataclass(frozen=True)
class Label:
    """A place in a file, or in the Python that built the schedule. Lines count from 1."""

    file: str
    line: int
    column: int
    text: str


@dataclass(frozen=True)
class Diagnostic:
    """As in `msccl check --json`. `str` gives it as the command shows it."""

    code: str
    severity: str
    message: str
    help: str | None
    labels: tuple[Label, ...]
    steps: tuple[tuple[int, int, int], ...]
    """The rank, block and step of each step that it names."""
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


Remark = Diagnostic | str


def read_remarks(encoded: str) -> list[Remark]:
    remarks: list[Remark] = []
    for remark in json.loads(encoded):
        text, found = remark["text"].rstrip(), remark["diagnostic"]
        if found is None:
            remarks.append(text)
            continue
        labels = tuple(Label(**label) for label in found["labels"])
        steps = tuple((step["rank"], step["block"], step["step"]) for step in found["steps"])
        heading = found["code"], found["severity"], found["message"], found["help"]
        remarks.append(Diagnostic(*heading, labels, steps, text))
    return remarks


def diagnostics_among(remarks: list[Remark]) -> list[Diagnostic]:
    return [remark for remark in remarks if isinstance(remark, Diagnostic)]
