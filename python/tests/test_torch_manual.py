"""Runs the examples of the manual's pages that need PyTorch, from the top of a page to its end.

A block that opens with `python NAME` is saved as that file. In a `console` block, each `$` line
must succeed and print the lines below it, where `...` stands for any text.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# `.ci/wheel` copies the manual beside the tests. In a checkout it is two folders up.
DOCS = next(it / "docs" for it in Path(__file__).resolve().parents if (it / "docs").is_dir())
SECONDS = 600


def run(script, folder):
    environment = {**os.environ, "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(
        ["sh", "-c", script],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGTERM)
            raise
    assert shell.returncode == 0, f"`{script}` printed\n{printed}"
    return printed


def install_commands(folder):
    """PyTorch may come from another environment, whose commands are not on the path."""
    (folder / "bin").mkdir()
    commands = {"python": "", "torchrun": "-m torch.distributed.run", "msccl": "-m pymsccl"}
    for name, arguments in commands.items():
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (folder / "bin" / name).chmod(0o755)


@pytest.mark.parametrize("page", ["jobs.md", "experts.md", "troubleshooting.md"])
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    install_commands(tmp_path)
    exports, commands = [], 0
    for block in (DOCS / page).read_text().split("```")[1::2]:
        opening, _, body = block.partition("\n")
        if opening.startswith("python "):
            (tmp_path / opening.split()[1]).write_text(body)
        elif opening == "console":
            for exchange in f"\n{body}".split("\n$ ")[1:]:
                command, _, shown = exchange.partition("\n")
                if command.startswith("export "):
                    exports.append(command)
                    continue
                printed = run("\n".join([*exports, command]), tmp_path).strip()
                pattern = ".*".join(map(re.escape, shown.strip().split("...")))
                assert re.fullmatch(pattern, printed, re.DOTALL), f"`{command}` printed\n{printed}"
                commands += 1
    assert commands > 0
