"""Starts the command, for all that runs ranks.

Ranks that share a GPU need settings of the driver which a process can make only before it has used
the GPU.
"""

import os
import subprocess

from ._files import COMMAND

# With one of these, the command would take itself for a rank of the caller's job.
_LAUNCHERS_RANKS = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}
_WRONG_USAGE = 2


def start(verb: str, words: list[str], plan: str | None = None, /, **options: object) -> str:
    """Gives its standard output. Options that are None or False are left out."""
    variables = {name: it for name, it in os.environ.items() if name not in _LAUNCHERS_RANKS}
    flags = [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not None and value is not False
    ]
    command = [str(COMMAND), verb, *flags, "--", *words]
    ended = subprocess.run(
        command, input=plan or "", env=variables, capture_output=True, encoding="utf-8"
    )
    if ended.returncode != 0:
        message = ended.stderr.split("\n\nFor more information")[0].strip().removeprefix("error: ")
        kind = ValueError if ended.returncode == _WRONG_USAGE else RuntimeError
        raise kind(message or f"`msccl {verb}` ended with status {ended.returncode}")
    return ended.stdout
