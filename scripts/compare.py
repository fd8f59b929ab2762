#!/usr/bin/env python3
"""Times msccl's libnccl.so beside NCCL and model servers' kernels, and plots the result.

Ranks are threads with a stream each. A time is the median, over 7 rounds, of the slowest rank's
time per call; a round is 200 calls up to 1 MiB and a tenth of that above.
A size is a rank's larger buffer.
Every element of a call before the rounds, and of one after them, is checked.
In the chained mode an empty kernel comes before each call of the graph, and counts for it.
In the mode `beside`, each eager call runs beside a matrix product, and its time is what it adds.
"""

import argparse
import csv
import importlib.util
import itertools
import queue
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
OURS = "msccl"
TITLES = {
    "allreduce": "All-reduce",
    "alltoall": "All-to-all",
    "allgather": "All-gather",
    "reducescatter": "Reduce-scatter",
}
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# Beyond this many ranks, bf16 cannot hold the sums that the check uses.
MOST_RANKS = 128
# Loading a library and connecting its ranks take longer than any case.
START_SECONDS = 60


class Kernel(NamedTuple):
    """A model server's all-reduce, which compare/serving.cu takes from flashinfer-python."""

    name: str
    # For a larger call its server uses another.
    most_bytes: int


KERNELS = {"vllm": Kernel("vLLM", 32 << 20), "trtllm": Kernel("TensorRT-LLM", 512 << 10)}


class Case(NamedTuple):
    """In the order in which compare/bench.cc reads it."""

    collective: str
    dtype: str
    mode: str
    buffers: str
    placement: str
    bytes: int


COLUMNS = [
    "library",
    "device",
    "devices",
    "ranks",
    *Case._fields,
    "microseconds",
    "wrong",
    "status",
]
Row = dict[str, str]


class Stopped(Exception):
    """The benchmark program ended or hung before it answered."""


class Bench:
    """One process of the benchmark program."""

    def __init__(self, command: Sequence[str], cases: Iterable[Case]) -> None:
        with tempfile.TemporaryFile("w+") as listing:
            listing.writelines(" ".join(map(str, case)) + "\n" for case in cases)
            listing.seek(0)
            self.process = subprocess.Popen(
                command, stdin=listing, stdout=subprocess.PIPE, text=True, errors="replace"
            )
        self.answers: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self.listen, args=[self.process.stdout], daemon=True).start()

    def listen(self, output: IO[str]) -> None:
        for line in output:
            if line.startswith("= "):
                self.answers.put(line[2:].strip())
            else:
                sys.stderr.write(line)
        self.answers.put(None)

    def answer(self, seconds: float) -> str:
        try:
            line = self.answers.get(timeout=seconds)
        except queue.Empty:
            raise Stopped("timeout") from None
        if line is None:
            raise Stopped("failed")
        return line

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def build(args: argparse.Namespace, folder: Path) -> None:
    """Compiles the benchmark program, and a library for each of the servers' kernels."""
    common = ["-std=c++20", "-O3", f"-I{ROOT}/executor/nccl/include"]
    compiler = ["c++", "-DON_CPU"] if args.cpu else ["nvcc", "-x", "cu", f"-arch={args.arch}"]
    libraries = ["-ldl", "-lpthread", *([] if args.cpu else ["-lcublas"])]
    commands = {"bench": [*compiler, f"{ROOT}/scripts/compare/bench.cc", *libraries]}
    for kernel in args.kernels:
        data = flashinfer_data()
        commands[kernel] = [
            *compiler,
            *("-shared", "-Xcompiler=-fPIC", f"-I{data}/include", f"-I{data}/spdlog/include"),
            *(f"-D{kernel.upper()}", f"-DMOST_BYTES={KERNELS[kernel].most_bytes}ul"),
            f"{ROOT}/scripts/compare/serving.cu",
        ]
    for name, command in commands.items():
        subprocess.run([*command, *common, "-o", str(folder / name)], check=True)


def flashinfer_data() -> Path:
    # The package is not imported, so it needs none of its dependencies.
    package = importlib.util.find_spec("flashinfer")
    if not package or not package.origin:
        sys.exit("--kernels needs headers: pip install --no-deps flashinfer-python==0.7.8")
    return Path(package.origin).parent / "data"


def plan(args: argparse.Namespace, buffers: Sequence[str]) -> list[Case]:
    # Eager calls come first, because NCCL's are slower once a graph holds its communicator.
    modes = sorted(args.modes, key=lambda mode: mode not in ("eager", "beside"))
    axes = (modes, buffers, args.dtypes, args.collectives, args.placements)
    return [
        Case(collective, dtype, mode, kind, placement, size)
        for mode, kind, dtype, collective, placement in itertools.product(*axes)
        for size in sorted(args.sizes)
        # NCCL has no all-to-all in place.
        if (collective, placement) != ("alltoall", "in")
    ]


def serves(kernel: Kernel, ranks: int, case: Case) -> bool:
    fits = case.bytes % 16 == 0 and case.bytes <= kernel.most_bytes and ranks in (2, 4, 8)
    return fits and (case.collective, case.placement) == ("allreduce", "out")


def contenders(
    args: argparse.Namespace, folder: Path, ranks: int
) -> Iterator[tuple[str, Path, list[Case]]]:
    """Each library's name, file and cases."""
    yield OURS, args.library, plan(args, ["plain"])
    if args.peer:
        yield "NCCL", args.peer, plan(args, args.peer_buffers)
    for key in args.kernels:
        cases = [case for case in plan(args, ["plain"]) if serves(KERNELS[key], ranks, case)]
        yield KERNELS[key].name, folder / key, cases


def measure(command: list[str], name: str, cases: list[Case], timeout: float) -> Iterator[Row]:
    """One process runs all cases. If one stops it, the next goes on after that case's series."""
    while cases:
        bench, row = Bench(command, cases), {"library": name, "device": "", "devices": ""}
        try:
            version, row["devices"], row["device"] = bench.answer(START_SECONDS).split(" ", 2)
            if name == "NCCL":
                row["library"] += f" {version[:-4]}.{int(version[-4:-2])}.{int(version[-2:])}"
            while cases:
                microseconds, wrong = bench.answer(timeout).split()
                found = {"microseconds": microseconds, "wrong": wrong}
                yield row | fields(cases.pop(0), "ok" if wrong == "0" else "wrong") | found
        except Stopped as stop:
            first, *rest = cases
            started = bool(row["device"])
            cases = [case for case in rest if started and case[:-1] != first[:-1]]
            yield row | fields(first, str(stop))
            yield from (row | fields(case, "skipped") for case in rest if case not in cases)
        finally:
            bench.stop()


def fields(case: Case, status: str) -> Row:
    return {name: str(value) for name, value in case._asdict().items()} | {"status": status}


def run(args: argparse.Namespace) -> int:
    rows = []
    with tempfile.TemporaryDirectory() as folder, args.output.open("w", buffering=1) as out:
        build(args, Path(folder))
        writer = csv.DictWriter(out, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for ranks in args.ranks:
            for name, path, cases in contenders(args, Path(folder), ranks):
                command = [f"{folder}/bench", *map(str, (path, ranks, args.gpus, args.calls))]
                print(f"timing {name} on {ranks} ranks: {len(cases)} cases", file=sys.stderr)
                for row in measure(command, name, cases, args.timeout):
                    rows.append(row | {"ranks": str(ranks)})
                    writer.writerow(rows[-1])
    print_tables(rows)
    return int(any(row["status"] != "ok" for row in rows))


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def setting(row: Row) -> str:
    placement = ", in place" if row["placement"] == "in" else ""
    return f"{row['ranks']} ranks, {row['dtype']}, {row['mode']}{placement}"


def contender(row: Row) -> str:
    return row["library"] + (", symmetric windows" if row["buffers"] == "windows" else "")


def times(rows: Iterable[Row]) -> dict[int, float]:
    return {int(row["bytes"]): float(row["microseconds"]) for row in rows if row["status"] == "ok"}


def size_text(size: int) -> str:
    unit = max((unit for unit in UNITS if size % UNITS[unit] == 0), key=UNITS.__getitem__)
    return f"{size // UNITS[unit]}{unit}"


def print_tables(rows: list[Row]) -> None:
    for title, table in grouped(rows, lambda row: f"{row['collective']}, {setting(row)}").items():
        lines = grouped(table, contender)
        ours = times(lines[OURS])
        sizes = "".join(f"{size_text(int(row['bytes'])):>9}" for row in lines[OURS])
        print(f"\n{title + ' (us)':<44}{sizes}")
        for name, line in lines.items():
            cells = [
                f"{float(row['microseconds']):.2f}" if row["status"] == "ok" else row["status"]
                for row in line
            ]
            ratios = [time / ours[size] for size, time in times(line).items() if size in ours]
            summary = ""
            if name != OURS and ratios:
                mean = statistics.geometric_mean(ratios)
                summary = f"  {mean:.2f}x ours (geometric mean), least {min(ratios):.2f}x"
            print(f"  {name:<42}{''.join(f'{cell:>9}' for cell in cells)}{summary}")


def plot(args: argparse.Namespace) -> int:
    # Only this step needs matplotlib, and it may run on another machine.
    import matplotlib.figure
    import matplotlib.ticker

    wanted = {name: str(getattr(args, name)) for name in ("ranks", "dtype", "mode", "placement")}
    with args.table.open(encoding="utf-8-sig", newline="") as table:
        everything = list(csv.DictReader(table))
    rows = [row for row in everything if (wanted | {"status": "ok"}).items() <= row.items()]
    if not rows:
        sys.exit(f"{args.table} has no times for {wanted}")

    panels = grouped(rows, lambda row: row["collective"])
    columns = min(len(panels), 2)
    lines = -(-len(panels) // columns)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9})
    figure = matplotlib.figure.Figure((4.6 * columns, 3.1 * lines + 0.7), layout="constrained")
    names = list(grouped(rows, contender))
    looks = dict(zip(names, itertools.cycle(["o-C3", "s--C7", "^--C0", "d--C2", "v--C1"])))
    legend = {}
    for index, (collective, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, index + 1)
        for name, line in grouped(panel, contender).items():
            sizes, values = zip(*sorted(times(line).items()), strict=True)
            (legend[name],) = axes.loglog(sizes, values, looks[name], markersize=4)
        ticks = sorted(times(panel))
        ticks = ticks[:: -(-len(ticks) // 8)]
        axes.set_xticks(ticks, map(size_text, ticks))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([], minor=True)
        axes.set(title=TITLES[collective], xlabel="Bytes per rank", ylabel="Microseconds per call")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{setting(rows[0])}, on {rows[0]['devices']} x {rows[0]['device']}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.output, metadata={"Date": None, "Creator": None})
    return 0


def size(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*)([KMG]?)", text.upper())
    if not found:
        raise argparse.ArgumentTypeError(f"`{text}` is not a size such as 1000, 64K or 32M")
    return int(found[1]) * UNITS[found[2]]


def rank_count(text: str) -> int:
    if not 1 <= int(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 to {MOST_RANKS}")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    dtypes, modes, placements = (
        ("f32", "bf16"),
        ("graph", "chained", "eager", "beside"),
        ("out", "in"),
    )

    timing = commands.add_parser("run", help="time every combination, and write a CSV table")
    timing.set_defaults(command=run)
    add = timing.add_argument
    add("-o", "--output", type=Path, required=True, help="the table, written row by row")
    add("--library", type=file, default=f"{ROOT}/target/release/libnccl.so", help="ours")
    add("--peer", type=file, help="NCCL 2.28 or later; 2.30.3 or later if ranks share a GPU")
    add("--peer-buffers", nargs="+", choices=("plain", "windows"), default=["plain", "windows"])
    add("--kernels", nargs="+", choices=KERNELS, default=[], help="from flashinfer-python")
    add("--arch", default="native", help="what nvcc compiles for")
    add("--collectives", nargs="+", choices=TITLES, default=list(TITLES))
    add("--ranks", nargs="+", type=rank_count, default=[8])
    add("--gpus", type=rank_count, default=MOST_RANKS, help="the most GPUs to deal the ranks to")
    add("--dtypes", nargs="+", choices=dtypes, default=["f32"])
    add("--modes", nargs="+", choices=modes, default=["graph"])
    add("--placements", nargs="+", choices=placements, default=["out"])
    add("--sizes", nargs="+", type=size, default=[1024 * 8**step for step in range(6)])
    add("--calls", type=positive, default=200, help="in a round of a size up to 1 MiB")
    add("--timeout", type=float, default=30, help="seconds for one case")
    add("--cpu", action="store_true", help="on msccl's CPU back end, with --modes eager")

    drawing = commands.add_parser("plot", help="draw one setting of a table")
    drawing.set_defaults(command=plot)
    add = drawing.add_argument
    add("table", type=file)
    add("-o", "--output", type=Path, required=True, help="an SVG file")
    add("--ranks", type=rank_count, default=8)
    add("--dtype", choices=dtypes, default="f32")
    add("--mode", choices=modes, default="graph")
    add("--placement", choices=placements, default="out")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    try:
        return int(args.command(args))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
