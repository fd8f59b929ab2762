#!/usr/bin/env python3
"""Runs PyTorch's collectives in processes that share GPU 0, with msccl's libnccl.so preloaded.

Each check prints ok or FAIL. The exit status is 1 if any failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
# A check's name, and what went wrong, if anything.
Outcome = tuple[str, str]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--library", type=Path, default=SCRIPTS.parent / "target/release/libnccl.so")
    add("--msccl", type=Path, help="the command that writes the XML (default: beside the library)")
    add("--ranks", type=int, choices=(2, 3, 4), default=4)
    add("--hosts", type=int, choices=(1, 2), default=1, help="pose as this many, over loopback")
    add("--backend", choices=("nccl", "gloo"), default="nccl", help="gloo tests only this script")
    add("--timeout", type=float, default=45, help="seconds for one check")
    add("--keep", type=Path, help="a new folder in which to leave the ranks' logs")
    args = parser.parse_args()
    args.msccl = args.msccl or args.library.with_name("msccl")
    if args.ranks % args.hosts:
        parser.error(f"{args.hosts} hosts cannot share {args.ranks} ranks evenly")
    for path in (args.library, args.msccl):
        if not path.is_file():
            parser.error(f"{path} is missing; `cargo build --release` makes it")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists already")
    return args


def write_schedule(args: argparse.Namespace, path: Path) -> None:
    if args.hosts == 1:
        source = ["alltoall_pivot", f"-Dranks={args.ranks}"]
    else:
        source = [
            "alltoall_two_step",
            f"-Dnodes={args.hosts}",
            f"-Dgpus={args.ranks // args.hosts}",
        ]
    command = [args.msccl.resolve(), "compile", *source, "--out-of-place", "-o", path]
    subprocess.run(command, check=True, timeout=args.timeout)


def start_rank(args: argparse.Namespace, rank: int, schedule: Path) -> subprocess.Popen[bytes]:
    folder = schedule.parent
    variables = {
        "MSCCL_TIMEOUT": "30",
        "OMP_NUM_THREADS": "1",
        # PyTorch would otherwise end the process at the first fault, and the later checks with it.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        **os.environ,
        "LD_PRELOAD": str(args.library.resolve()),
        "MSCCL_XML_FILES": str(schedule),
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(folder / f"{rank}.log"),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if args.hosts > 1:
        variables["NCCL_HOSTID"] = f"host{rank * args.hosts // args.ranks}"
        variables["MSCCL_ALGO"] = "allreduce:allreduce_hierarchical"
    words = [SCRIPTS / "pytorch_ranks.py", rank, args.ranks, args.backend, folder, args.timeout]
    with (folder / f"{rank}.out").open("wb") as out:
        command = [sys.executable, *map(str, words)]
        return subprocess.Popen(command, env=variables, stdout=out, stderr=out)


def run_ranks(args: argparse.Namespace, schedule: Path) -> Outcome:
    # A rank that is stuck in a check prints its stack and ends itself. This bounds the rest.
    deadline = time.monotonic() + 4 * args.timeout
    processes = [start_rank(args, rank, schedule) for rank in range(args.ranks)]
    try:
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if None not in statuses:
                break
            if any(statuses):
                deadline = min(deadline, time.monotonic() + 5)
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    endings = [process.wait() for process in processes]
    return "all ranks exit cleanly", f"exit statuses {endings}" if any(endings) else ""


def text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def rank_outcomes(args: argparse.Namespace, folder: Path) -> Iterator[Outcome]:
    reports = [json.loads(text(folder / f"{rank}.json") or "{}") for rank in range(args.ranks)]
    for name in max(reports, key=len):
        results = [it.get(name, {"problem": "did not start", "seconds": 0}) for it in reports]
        problems = [f"rank {r}: {it['problem']}" for r, it in enumerate(results) if it["problem"]]
        seconds = max(it["seconds"] for it in results)
        yield f"{name}, {seconds:.1f} s", next(iter(problems), "")


def log_outcomes(args: argparse.Namespace, schedule: Path) -> Iterator[Outcome]:
    logs = [text(schedule.with_name(f"{rank}.log")).splitlines() for rank in range(args.ranks)]
    wanted = {
        "msccl on the GPU": ("MSCCL INFO msccl", " on cuda "),
        "the custom all-to-all": ("MSCCL INFO alltoall of", f"({schedule})"),
    }
    if args.hosts > 1:
        wanted["allreduce_hierarchical"] = ("MSCCL INFO allreduce of", ": allreduce_hierarchical")
    else:
        wanted["a direct plan for registered buffers"] = ("MSCCL INFO allreduce of", ", direct,")
    for name, words in wanted.items():
        found = [[line for line in log if all(word in line for word in words)] for log in logs]
        if all(found):
            yield f"the log shows {name}\n       {found[0][0]}", ""
        else:
            yield f"the log shows {name}", f"not in the log of rank {found.index([])}"
    warnings = [line for log in logs for line in log if "MSCCL WARN" in line]
    # PyTorch asks for things that have no meaning here.
    warnings = [line for line in warnings if "no effect on msccl" not in line]
    yield "the log has no warning", next(iter(warnings), "")


def check(args: argparse.Namespace, folder: Path) -> bool:
    schedule = folder / "custom_alltoall.xml"
    write_schedule(args, schedule)
    ending = run_ranks(args, schedule)
    outcomes = [*rank_outcomes(args, folder), ending]
    if args.backend == "nccl":
        outcomes += log_outcomes(args, schedule)
    failed = sum(bool(problem) for _, problem in outcomes)
    for rank in range(args.ranks if failed else 0):
        print(f"-- rank {rank} printed\n{text(folder / f'{rank}.out')[-2000:]}")
    for name, problem in outcomes:
        print(f"FAIL {name}: {problem}" if problem else f"ok   {name}")
    print(f"{failed} of {len(outcomes)} checks failed")
    return not failed


def main() -> int:
    args = arguments()
    if args.keep:
        args.keep.mkdir(parents=True)
        return 0 if check(args, args.keep.resolve()) else 1
    with tempfile.TemporaryDirectory() as folder:
        return 0 if check(args, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
