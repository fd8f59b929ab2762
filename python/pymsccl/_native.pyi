from collections.abc import Sequence
from datetime import timedelta
from typing import ClassVar, final

__all__ = [
    "VERSION",
    "BufferView",
    "Call",
    "Collective",
    "Communicator",
    "DataType",
    "Device",
    "Dispatcher",
    "Event",
    "Failure",
    "Fault",
    "HostBlock",
    "Lines",
    "Machine",
    "Operation",
    "Proved",
    "Recorder",
    "Reduction",
    "Rejection",
    "Selection",
    "Source",
    "Stream",
    "advise",
    "builtin_source",
    "builtins",
    "compare",
    "compare_uneven",
    "format_source",
    "parse_sizes",
    "unique_id",
    "use_hip",
]

VERSION: str

class Failure(RuntimeError): ...
class Fault(ValueError): ...

# A `str` that stands for a report or for diagnostics is JSON.

@final
class Rejection:
    def diagnostics(self) -> str: ...
    def view(self) -> str: ...

@final
class Source:
    @staticmethod
    def open(name: str) -> Source: ...
    @staticmethod
    def from_text(name: str, text: str) -> Source: ...
    def load(
        self,
        parameters: Sequence[tuple[str, object]],
        collective: str | None,
        root: int | None,
        instances: int | None,
        protocol: str | None,
    ) -> Proved: ...

@final
class Proved:
    def summary(self) -> str: ...
    def warnings(self) -> str: ...
    def filling(self, machine: Machine) -> Proved: ...
    def check_paths(self, machine: Machine, strict: bool) -> str: ...
    def emit(
        self, format: str, target: str | None, form: str | None, in_place: bool | None
    ) -> tuple[str, str]: ...
    def view_trace(self, path: str, machine: Machine | None) -> str: ...

@final
class Machine:
    @staticmethod
    def find(name: str | None) -> Machine: ...
    @staticmethod
    def named_by_environment() -> Machine | None: ...
    @staticmethod
    def default_for(ranks: int) -> Machine: ...
    @staticmethod
    def assumed(nodes: int, shared_gpu: bool, cpu: bool) -> Machine: ...
    @staticmethod
    def describe(machine: Machine | None) -> str: ...
    def only_gpus(self, gpus: Sequence[int]) -> Machine: ...
    def limited(self, direct: bool, ll128: bool) -> Machine: ...
    def notes(self) -> list[str]: ...
    def select(
        self, call: Call, in_place: bool, form: str | None, protocol: str | None
    ) -> Selection: ...
    def synthesise(
        self,
        collective: str,
        sizes: Sequence[int],
        root: int | None,
        in_place: bool,
        limits: tuple[int | None, int | None, float | None],
    ) -> tuple[str, list[tuple[str, str]], list[str]]: ...

@final
class Call:
    @staticmethod
    def of(schedule: Proved) -> Call: ...
    @staticmethod
    def uneven(ranks: int | None) -> Call: ...
    @staticmethod
    def collective(name: str, ranks: int | None, root: int | None) -> Call: ...

@final
class Selection:
    def warnings(self) -> list[str]: ...
    def notes(self) -> list[str]: ...
    def explain(self, bytes: int) -> str: ...
    def simulate(self, bytes: int, timeline: bool) -> str: ...
    def view(self, bytes: int | None) -> str: ...

def advise(
    paths: Sequence[str], machine: Machine | None, top: int | None, seconds: float | None
) -> tuple[str, str, list[tuple[str, str]]]: ...
def compare(rivals: Sequence[Selection], sizes: Sequence[int]) -> str: ...
def compare_uneven(
    rivals: Sequence[Selection],
    counts: str | Sequence[Sequence[float]],
    dtype: str,
    sizes: Sequence[int],
) -> str: ...
def builtins(collective: str | None) -> str: ...
def builtin_source(name: str) -> str: ...
def format_source(name: str, text: str) -> str: ...
def parse_sizes(text: str) -> list[int]: ...

@final
class BufferView: ...

@final
class Lines:
    def add_file(self, name: str, text: str) -> int: ...
    def add_line(self, file: int, start: int, end: int) -> int: ...

@final
class Recorder:
    def __new__(
        cls,
        lines: Lines,
        collective: str,
        shape: tuple[int, int, int | None, int | None],
        stages: int,
        sizes: tuple[int, int | None],
        line: int,
    ) -> Recorder: ...
    @staticmethod
    def input_and_output() -> tuple[BufferView, BufferView]: ...
    def scratch(self, name: str, lengths: Sequence[int], line: int) -> BufferView: ...
    def length(self, place: BufferView) -> int: ...
    def name(self, place: BufferView) -> str: ...
    def index(self, place: BufferView, start: int, end: int | None, line: int) -> BufferView: ...
    def assign(
        self,
        destination: BufferView,
        terms: Sequence[BufferView],
        hints: tuple[int | None, int | None, int | None],
        line: int,
        callers: Sequence[int],
    ) -> None: ...
    def ensure(self, output: BufferView, terms: Sequence[BufferView], line: int) -> None: ...
    def source(self, name: str) -> Source: ...

@final
class Collective:
    def __new__(cls, name: str) -> Collective: ...

@final
class DataType:
    def __new__(cls, name: str) -> DataType: ...

@final
class Reduction:
    SUM: ClassVar[Reduction]
    PROD: ClassVar[Reduction]
    MAX: ClassVar[Reduction]
    MIN: ClassVar[Reduction]
    AVG: ClassVar[Reduction]
    @staticmethod
    def scaled_by_bits(bits: int) -> Reduction: ...
    @staticmethod
    def scaled_by_element_at(address: int) -> Reduction: ...

@final
class Operation:
    @staticmethod
    def collective(
        kind: Collective,
        input: int,
        output: int,
        count: int,
        dtype: DataType,
        op: Reduction,
        root: int,
    ) -> Operation: ...
    @staticmethod
    def all_to_all_v(
        input: int,
        sent: Sequence[tuple[int, int]],
        output: int,
        received: Sequence[tuple[int, int]],
        dtype: DataType,
    ) -> Operation: ...
    @staticmethod
    def send(buffer: int, bytes: int, peer: int) -> Operation: ...
    @staticmethod
    def receive(buffer: int, bytes: int, peer: int) -> Operation: ...

@final
class Stream:
    @property
    def raw(self) -> int: ...

@final
class Event:
    def hold(self, raw: int) -> None: ...
    def is_pending(self) -> bool: ...

@final
class Device:
    def __new__(cls, gpu: int | None) -> Device: ...
    def create_stream(self) -> Stream: ...
    def is_capturing(self, raw: int) -> bool: ...
    def record(self, raw: int) -> Event: ...

@final
class HostBlock:
    def __new__(cls, bytes: int) -> HostBlock: ...
    @property
    def address(self) -> int: ...

def unique_id() -> bytes: ...
def use_hip() -> None: ...

@final
class Communicator:
    def join(
        self,
        id: bytes,
        rank_of: tuple[int, int],
        device: Device,
        name: str,
        timeout: timedelta,
        schedules: Sequence[Proved],
    ) -> None: ...
    def enqueue(self, operations: Sequence[Operation], raw: int) -> None: ...
    def refuse_collective(self, raw: int, reason: str) -> None: ...
    def refuse_transfers(self, raw: int, reason: str) -> None: ...
    def check(self) -> None: ...
    def fault(self) -> str | None: ...
    def synchronize(self) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def register_shared_memory(self) -> None: ...
    def last_choice(self) -> tuple[str, str, str] | None: ...

@final
class Dispatcher:
    def __new__(cls, communicator: Communicator, config: object) -> Dispatcher: ...
    @property
    def capacity(self) -> int: ...
    @property
    def handle_bytes(self) -> int: ...
    def dispatch(
        self,
        sent: Sequence[int],
        count: int,
        widths: tuple[int, int, bool],
        received: Sequence[int],
        received_counts: int,
        handle: int,
    ) -> Operation: ...
    def combine(
        self,
        results: int,
        weights: int | None,
        output: int,
        shape: tuple[int, int],
        dtype: DataType,
        handle: int,
    ) -> Operation: ...
