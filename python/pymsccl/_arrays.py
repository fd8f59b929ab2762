"""Runs a plan on NumPy arrays.

This starts the command, since ranks that share a GPU need settings of the driver which a process
can make only before it has used the GPU.
"""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._files import COMMAND

# With one of these, the command would take itself for a rank of the caller's job.
_LAUNCHERS_RANKS = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}
_WRONG_USAGE = 2


def run(plan: str, inputs: ArrayLike, **options: str | bool | None) -> NDArray[Any]:
    rows = np.asarray(inputs)
    if rows.ndim != 2:
        raise ValueError(f"the inputs need two axes, with a row for each rank, not {rows.shape}")
    variables = {name: it for name, it in os.environ.items() if name not in _LAUNCHERS_RANKS}
    flags = [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    with tempfile.TemporaryDirectory(prefix="msccl-") as folder:
        source, target = Path(folder, "inputs.npy"), Path(folder, "outputs.npy")
        np.save(source, rows, allow_pickle=False)
        command = [str(COMMAND), "run", "-", f"--input={source}", f"--output={target}", *flags]
        ended = subprocess.run(
            command, input=plan, env=variables, capture_output=True, encoding="utf-8"
        )
        if ended.returncode != 0:
            message = ended.stderr.replace(f"cannot read `{source}`", "cannot take the array")
            message = message.split("\n\nFor more information")[0]
            message = message.strip().removeprefix("error: ")
            kind = ValueError if ended.returncode == _WRONG_USAGE else RuntimeError
            raise kind(message or f"the run ended with status {ended.returncode}")
        outputs: NDArray[Any] = np.load(target)
        return outputs
