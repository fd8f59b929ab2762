#!/usr/bin/env python3
"""Checks that today's clients can load msccl's libnccl.so. It needs no GPU.

It installs the newest release of each client named into a folder of its own. The exit status is 1
if any check failed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMPORT_PYTORCH = """
import torch, torch.distributed
assert torch.distributed.is_nccl_available()
print(torch.__version__)
"""
# A line of the loader's log: which file asks for a function of NCCL, and which gives it.
BINDING = re.compile(r"binding file (\S+) \[0\] to (\S+) \[0\]: normal symbol `(nccl\w+)'")


def output_of(*command: object, **variables: str) -> str:
    words, environment = [str(word) for word in command], {**os.environ, **variables}
    return subprocess.run(
        words, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def exported(library: Path) -> set[str]:
    listing = output_of("nm", "--dynamic", "--defined-only", library)
    return set(re.findall(r" [TW] (\w+)$", listing, re.MULTILINE))


def newest_wheel(package: str, folder: Path) -> zipfile.ZipFile:
    folder /= package
    output_of(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
        "--only-binary=:all:",
        "--dest",
        folder,
        package,
    )
    return zipfile.ZipFile(max(folder.glob("*.whl"), key=lambda path: path.stat().st_mtime))


def lacking(wheel: zipfile.ZipFile, wanted: set[str], library: Path) -> tuple[str, str]:
    name = " ".join(Path(str(wheel.filename)).name.split("-")[:2])
    missing = " ".join(sorted(wanted - exported(library)))
    return f"{name}: {len(wanted)} functions", missing if wanted else "it names no function"


def nccl(library: Path, folder: Path) -> tuple[str, str]:
    wheel = newest_wheel("nvidia-nccl-cu13", folder)
    theirs = wheel.extract("nvidia/nccl/lib/libnccl.so.2", folder)
    return lacking(wheel, exported(Path(theirs)), library)


def server(package: str, library: Path, folder: Path) -> tuple[str, str]:
    """A server opens the library by its path, and raises if a function that it lists is missing."""
    wheel = newest_wheel(package, folder)
    wrappers = [
        wheel.read(name).decode()
        for name in wheel.namelist()
        if name.endswith("/pynccl_wrapper.py")
    ]
    return lacking(wheel, set(re.findall(r'Function\(\s*"(nccl\w+)"', "".join(wrappers))), library)


def pytorch(library: Path, folder: Path) -> tuple[str, str]:
    python = folder / "pytorch/bin/python"
    output_of(sys.executable, "-m", "venv", python.parent.parent)
    output_of(
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--no-compile",
        "--upgrade",
        "torch",
        "numpy",
    )
    # PyTorch also opens NVIDIA's library, which would silently give a function that we lack.
    with tempfile.TemporaryDirectory() as logs:
        loader = {"LD_BIND_NOW": "1", "LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": f"{logs}/log"}
        version = output_of(python, "-c", IMPORT_PYTORCH, LD_PRELOAD=str(library), **loader).strip()
        bindings = [it for log in Path(logs).iterdir() for it in BINDING.findall(log.read_text())]
    givers = {
        name: giver for asker, giver, name in bindings if "/torch/" in asker and "libnccl" in giver
    }
    strays = " ".join(sorted(name for name, giver in givers.items() if giver != str(library)))
    return (
        f"torch {version} imports: {len(givers)} functions",
        strays if givers else "it binds no function",
    )


CLIENTS = ("nccl", "vllm", "sglang", "pytorch")


def check(client: str, library: Path, folder: Path) -> tuple[str, str]:
    """Gives what was checked, and what is wrong, if anything."""
    try:
        if client in ("vllm", "sglang"):
            return server(client, library, folder)
        return {"nccl": nccl, "pytorch": pytorch}[client](library, folder)
    except subprocess.CalledProcessError as error:
        return client, f"{Path(error.cmd[0]).name} ended with status {error.returncode}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS)
    parser.add_argument("--library", type=Path, default=ROOT / "target/release/libnccl.so")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/clients")
    args = parser.parse_args()
    if not args.library.is_file():
        parser.error(f"{args.library} is missing; `cargo build --release` makes it")
    failed = False
    for client in args.clients:
        name, problem = check(client, args.library.resolve(), args.folder)
        print(f"FAIL {name}: {problem}" if problem else f"ok   {name}", flush=True)
        failed |= bool(problem)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
