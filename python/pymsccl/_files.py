"""The programs in the package, and the writing of files."""

import os
from collections.abc import Mapping
from pathlib import Path

StrPath = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parent
COMMAND = _PACKAGE / "msccl"


def library_path() -> str:
    """The file of the library that stands in for NCCL, which `msccl exec` preloads."""
    return str(_PACKAGE / "libnccl.so")


def write_all(folder: StrPath, texts: Mapping[str, str]) -> None:
    """Makes the folder if need be, and writes each text to the file of its name."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        write(Path(folder, name), text)


def write(path: StrPath, text: str) -> None:
    """Replaces the file whole, or not at all."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
