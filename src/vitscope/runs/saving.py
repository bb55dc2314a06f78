"""`saving`: the files of one result replace the earlier ones together, or not at all. It imports no torch."""

import filecmp
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from vitscope.errors import InputError
from vitscope.runs.files import HELD_BACK, duplicate, temporary_for
from vitscope.runs.ownership import check_outputs

Recipe = dict[str, str]  # what a model is made from: its settings, and keys for its base model and its images


@dataclass
class Save:
    """A result that is being saved.

    Attributes:
        overwrite: Whether it may replace a different model.
        recipe: What its model was made from, if a command has just made it.
        files: The temporary file that has been written for each path.
        afterwards: What to do once the files are in place, such as removing those that are no longer needed.
    """

    overwrite: bool
    recipe: Recipe
    files: dict[Path, Path] = field(default_factory=dict)
    afterwards: list[Callable[[], object]] = field(default_factory=list)

    def changed(self) -> list[Path]:
        """Return the existing files that would get other contents."""
        return [path for path, new in self.files.items() if os.path.lexists(path) and not same_bytes(path, new)]


_CURRENT: ContextVar[Save | None] = ContextVar("save", default=None)


@contextmanager
def saving(overwrite: bool = False, recipe: Recipe | None = None) -> Iterator[Save]:
    """Hold back the files that this thread writes through `runs.files`, and put them in place when the block succeeds.

    Nothing is replaced if one of them would replace a file that vitscope did not write. A block within another is part
    of the outer one, whose arguments apply.
    """
    if outer := _CURRENT.get():
        yield outer
        return
    save = Save(overwrite, recipe or {})
    current, held_back = _CURRENT.set(save), HELD_BACK.set(save.files)
    try:
        yield save
        for path in save.changed():
            check_outputs(path.parent, [path.name])
        _put_in_place(save.files)
    finally:
        _CURRENT.reset(current)
        HELD_BACK.reset(held_back)
        for temporary in save.files.values():
            temporary.unlink(missing_ok=True)
    for step in save.afterwards:
        step()


def same_bytes(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def another_model(path: Path, difference: str = "") -> InputError:
    """Return the error for a finished model that a different one would replace."""
    return InputError(
        f"{path} holds a different model{difference}. Choose another --out, or give --overwrite to replace it."
    )


def _put_in_place(files: dict[Path, Path]) -> None:
    """Rename each temporary file. If that fails or is interrupted, put the earlier files back."""
    earlier = {path: temporary_for(path) for path in files if path.exists()}
    try:
        for path, copy in earlier.items():
            duplicate(path, copy)
        for path, temporary in files.items():
            temporary.replace(path)
    except BaseException:
        for path in reversed([path for path, temporary in files.items() if not temporary.exists()]):
            path.unlink(missing_ok=True)
            if path in earlier:
                duplicate(earlier[path], path)
        raise
    finally:
        for copy in earlier.values():
            copy.unlink(missing_ok=True)
