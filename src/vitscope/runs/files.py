"""Writing files so that an interruption never leaves half of one."""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from vitscope.errors import InputError

# While a result is saved (runs/saving.py), the temporary file that waits to become each path.
HELD_BACK: ContextVar[dict[Path, Path] | None] = ContextVar("held back", default=None)


def make_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error
    return folder


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}{path.suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` if the block succeeds."""
    temporary, held_back = temporary_for(make_folder(path.parent) / path.name), HELD_BACK.get()
    try:
        yield temporary
        if held_back is None:
            temporary.replace(path)
        else:
            if path in held_back:
                held_back[path].unlink()
            held_back[path] = temporary
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def duplicate(path: Path, copy: Path) -> None:
    """Give a file a second name, which takes no space. On a file system without hard links, copy it."""
    try:
        os.link(path, copy)
    except OSError:
        shutil.copy2(path, copy)


def remove_temporaries(folder: Path) -> None:
    """Remove the temporary files that a killed run left behind.

    Recent ones are kept, because they may belong to a running command that takes no lock.
    """
    for path in folder.glob(f".{'[0-9a-f]' * 32}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > 60:
                path.unlink()


def check_disk(folder: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"This needs {needed / 1e9:.3g} GB in {folder}, but only {free / 1e9:.3g} GB is free. {remedy}"
        )


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace", newline="")  # file names may not be Unicode


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it or make it again.") from error


def check_version(stored: Any, newest: int, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no format_version, so vitscope did not write it. Choose another folder.")
    if version > newest:
        raise InputError(f"{path} has format {version}, and this vitscope reads up to {newest}. Upgrade vitscope.")
