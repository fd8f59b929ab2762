"""Custom collective schedules: build or load one, prove it, predict its time, see it and run it.

`pymsccl.torch` has the back end for torch.distributed. This module needs neither PyTorch nor a GPU.
"""

from ._builder import Builder, Chunks, Sum
from ._command import ScheduleError
from ._diagnostics import Diagnostic, Label, ScheduleWarning
from ._files import library_path
from ._native import VERSION
from ._page import Page
from ._schedule import Schedule, builtins, load, loads, simulate
from ._synthesis import Synthesis, synthesise

__version__ = VERSION

__all__ = [
    "Builder",
    "Chunks",
    "Diagnostic",
    "Label",
    "Page",
    "Schedule",
    "ScheduleError",
    "ScheduleWarning",
    "Sum",
    "Synthesis",
    "builtins",
    "library_path",
    "load",
    "loads",
    "simulate",
    "synthesise",
]
