"""`Run`: one call of a command, with its output folder. It imports no torch.

    with Run(out, "probe", progress) as run:
        checkpoint = run.checkpoint(model.fingerprint(), images_stamp(examples, model.preprocess))
        ...
        run.save(result)

The state that a run needs in order to resume is kept in OUT/vitscope-work/KEY/. A successful run removes that folder,
including anything that earlier attempts with the same key left there, and removes nothing else.

A run never replaces an input or a file that vitscope did not write, and it replaces a finished model with a different
one only with `overwrite`. Entering the run and `will_store` refuse what can be known before the work, and
`save` refuses the rest.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol, Self

from vitscope.errors import InputError
from vitscope.runs.files import make_folder, remove_temporaries
from vitscope.runs.journal import Journal
from vitscope.runs.keys import digest
from vitscope.runs.locks import claimed
from vitscope.runs.ownership import OUTPUTS, check_outputs
from vitscope.runs.processes import ProcessGroup, has_process_group, joined
from vitscope.runs.progress import progress_bar, say
from vitscope.runs.saving import Recipe, saving

if TYPE_CHECKING:
    import torch

    from vitscope.runs.artefacts import Artefact
    from vitscope.runs.checkpoints import Checkpoint

Out = str | os.PathLike[str] | None
WORK = "vitscope-work"


class Saveable(Protocol):
    def save(self, out: Path, /) -> Any: ...


class Run:
    """Use it as a context manager, which holds the folder's lock.

    Args:
        out: The output folder. With None, nothing is written and nothing resumes.
        key: The command's name, plus anything that distinguishes runs that share the folder.
        progress: Whether to show progress and messages. Only the main process shows them.
        device: The device on which this process would join the other processes of torchrun.
        shared: Whether to join them, in which case all must enter the run. None joins them unless the user's script
            has set up a process group of its own, since such a script may well call from one process alone.
        reads: The arguments that may name a file which the run also writes, such as a picture or a table.
        writes: The files that it writes under a fixed name, if `OUTPUTS` does not list them under `key`.
        overwrite: Whether it may replace a different model.
    """

    def __init__(
        self,
        out: Out,
        key: str,
        progress: bool = True,
        device: "torch.device | None" = None,
        shared: bool | None = False,
        *,
        reads: object = (),
        writes: Iterable[str] = (),
        overwrite: bool = False,
    ) -> None:
        self.folder = None if out is None else Path(out).expanduser()
        self.group, self.progress = ProcessGroup(), progress
        self._work = self.folder and self.folder / WORK / key
        self._share_on = device if (not has_process_group() if shared is None else shared) else None
        self._reads, self._writes, self._overwrite = reads, [*OUTPUTS.get(key, ()), *writes], overwrite
        self._recipe: Recipe = {}

    def __enter__(self) -> Self:
        if self.folder:
            check_outputs(self.folder, self._writes, self._reads)
        with ExitStack() as stack:
            if self._share_on is not None:
                self.group = stack.enter_context(joined(self._share_on))
                self.progress &= self.group.is_main
            if self.folder and self.group.is_main:
                stack.enter_context(claimed(self.folder))
            stack.enter_context(self._removing_work())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def hold(self, context: AbstractContextManager[object]) -> None:
        """Enter a context, and leave it when the run ends."""
        self._stack.enter_context(context)

    def checkpoint(self, *key: Any) -> "Checkpoint":
        """Return a store for state that grows step by step. `key` must cover everything that the work depends on."""
        from vitscope.runs.checkpoints import Checkpoint

        return Checkpoint(self._work and self._work / f"{digest(*key)}.pt")

    def journal(self, *key: Any, lasting: bool = False) -> Journal:
        """Return a store for independent results, such as one for each image.

        A `lasting` journal is kept in OUT/progress/ after the run succeeds, so that later runs can reuse it.
        """
        home = self.folder and self.folder / "progress" if lasting else self._work
        return Journal(home and home / f"{digest(*key)}.jsonl")

    def scratch(self, *key: Any, move_from: str | None = None) -> Path:
        """Return a folder for large files that all processes can reach.

        Args:
            *key: Covers everything that the files depend on.
            move_from: A path in the output folder. If it exists, it is moved here and becomes the folder.
        """
        if self._work is None:
            if self.group.size > 1:
                raise InputError("Several processes need a folder that they can all reach. Give one as out=.")
            return Path(self._stack.enter_context(TemporaryDirectory()))
        path = self._work / self.group.broadcast(digest(*key))
        if self.group.is_main:
            if move_from:
                self.adopt(move_from, path)
            remove_temporaries(make_folder(path))
        self.group.barrier()
        return path

    def adopt(self, source: str | Path, path: Path | None) -> None:
        """Move `source`, a path in the output folder, to `path`, unless something is there already."""
        if self.folder and path and (self.folder / source).exists() and not path.exists():
            (self.folder / source).rename(make_folder(path.parent) / path.name)

    def bar(
        self, title: str, total: int, status: Callable[[], str] | None = None
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Show a progress bar, and yield a function to call with the number of items just finished."""
        return progress_bar(title, total, self.progress, status)

    def say(self, text: str) -> None:
        if self.progress:
            say(text)

    def will_store(self, kind: "Artefact[Any]", **recipe: object) -> None:
        """Say what the run's model is made from. Raise if the folder holds a model that was made in another way.

        Args:
            kind: The kind of model.
            **recipe: Its settings, and keys for its base model and its images. A later call adds to them.
        """
        self._recipe |= {name: str(value) for name, value in recipe.items()}
        if self.folder and not self._overwrite:
            kind.check_recipe(self.folder, self._recipe)

    def saving(self) -> AbstractContextManager[object]:
        """Return a block whose files are put in place together, as the run's result."""
        return saving(self._overwrite, self._recipe)

    def save(self, result: Saveable) -> None:
        """Write the result to the output folder, if there is one. Only the main process writes."""
        if self.folder and self.group.is_main:
            with self.saving():
                result.save(self.folder)

    @contextmanager
    def _removing_work(self) -> Iterator[None]:
        try:
            yield
            self.group.barrier()
            if self._work and self.group.is_main:
                shutil.rmtree(self._work, ignore_errors=True)
        finally:
            for folder in (self._work, self._work.parent) if self._work and self.group.is_main else ():
                with suppress(OSError):  # rmdir fails if there is something to resume from
                    folder.rmdir()
