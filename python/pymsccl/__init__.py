"""Custom collective schedules: build or load one, prove it, predict its time, see it and run it.

`pymsccl.torch` has the back end for torch.distributed. This module needs neither PyTorch nor a GPU.
"""

from ._advice import Advice, advise
from ._builder import Builder, Chunks, Sum
from ._diagnostics import Diagnostic, Label, ScheduleError, ScheduleWarning
from ._files import library_path
from ._machine import topology
from ._native import VERSION
from ._page import Page
from ._running import bench, run_uneven, tune
from ._schedule import Schedule, builtin_source, builtins, format_source, load, loads
from ._selection import select, simulate, view
from ._synthesis import Synthesis, synthesise

__version__ = VERSION

__all__ = [
    "Advice",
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
    "advise",
    "bench",
    "builtin_source",
    "builtins",
    "format_source",
    "library_path",
    "load",
    "loads",
    "run_uneven",
    "select",
    "simulate",
    "synthesise",
    "topology",
    "tune",
    "view",
]
