"""One run at a time in an output folder. The system frees the lock when a process ends, however it ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vitscope.errors import InputError
from vitscope.runs.files import make_folder, remove_temporaries


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Create the folder and hold its lock. If the folder is new and still empty afterwards, remove it."""
    existed, path = folder.exists(), make_folder(folder).resolve() / ".vitscope.lock"
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from error
    except PermissionError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        with lock:
            try:
                remove_temporaries(folder)
                yield
            finally:
                with suppress(OSError):
                    os.remove(path)
    finally:
        if not existed:
            with suppress(OSError):  # rmdir fails if something was written
                folder.rmdir()
