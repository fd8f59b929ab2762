"""Runs a plan on NumPy arrays."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._command import start


def run(plan: str, inputs: ArrayLike, **options: str | bool | None) -> NDArray[Any]:
    rows = np.asarray(inputs)
    if rows.ndim != 2:
        raise ValueError(f"the inputs need two axes, with a row for each rank, not {rows.shape}")
    with tempfile.TemporaryDirectory(prefix="msccl-") as folder:
        source, target = Path(folder, "inputs.npy"), Path(folder, "outputs.npy")
        np.save(source, rows, allow_pickle=False)
        try:
            start("run", ["-"], plan, input=source, output=target, **options)
        except ValueError as error:
            message = str(error).replace(f"cannot read `{source}`", "cannot take the array")
            raise ValueError(message) from None
        outputs: NDArray[Any] = np.load(target)
        return outputs
