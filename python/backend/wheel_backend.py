"""Maturin's build back end, with the `msccl` command and the libraries added to the package.

Maturin builds one crate. The library cannot be that same file, since it is preloaded into programs
that have no Python, and the module must be able to live beside NVIDIA's NCCL.

`pip wheel -C profile=dev .` builds with another of Cargo's profiles.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

PACKAGE = Path("python/pymsccl")
PROGRAMS = ("msccl", "libnccl.so", "librccl.so")
CRATES = ("msccl", "msccl-nccl", "msccl-rccl", "msccl-python")

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
# python/build.rs refuses a build by maturin without this.
os.environ["PYMSCCL_HAS_PROGRAMS"] = "1"


def add_programs(settings: dict[str, Any] | None) -> dict[str, Any]:
    """Builds the programs into the package, and gives the settings for maturin."""
    settings = settings or {}
    profile = settings.get("profile", "release")
    if shutil.which("cargo") is None:
        raise SystemExit(
            "building pymsccl needs Rust 1.89 or newer, and `cargo` is not on the path"
        )
    # With the module among them, the crates get the features that they have in maturin's build,
    # which then need not compile them again.
    packages = [f"--package={name}" for name in CRATES]
    command = ["cargo", "build", "--locked", f"--profile={profile}", *packages]
    command += ["--features=msccl-python/extension", "--message-format=json-render-diagnostics"]
    variables = {**os.environ, "PYO3_BUILD_EXTENSION_MODULE": "1", "PYO3_PYTHON": sys.executable}
    messages = subprocess.check_output(command, env=variables, text=True)
    built = {
        Path(file).name: file
        for message in messages.splitlines()
        for file in json.loads(message).get("filenames", [])
    }
    for name in PROGRAMS:
        (PACKAGE / name).unlink(missing_ok=True)
        shutil.copy(built[name], PACKAGE / name)
    arguments = settings.get("maturin.build-args", os.environ.get("MATURIN_PEP517_ARGS", ""))
    return {"maturin.build-args": f"--profile {profile} {arguments}"}


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    try:
        settings = add_programs(config_settings)
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        for name in PROGRAMS:
            (PACKAGE / name).unlink(missing_ok=True)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = add_programs(config_settings)
    return str(maturin.build_editable(wheel_directory, settings, metadata_directory))
