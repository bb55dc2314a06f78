"""`Artefact`: the one way to store something that vitscope opens again, such as features, a probe or an audit.

A folder holds a JSON index with a `format_version`, and safetensors files that the index names under the key "file".
Each file's name ends in the first digits of its SHA-256. The index is written last, so an older artefact stays intact
until the new one is complete. The index of a model that a command made also holds its recipe, under "made_from".
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.runs.closeness import is_close_everywhere
from vitscope.runs.files import check_version, read_json, write_bytes, write_json
from vitscope.runs.saving import Recipe, another_model, saving
from vitscope.runs.stored_json import Json, S, Stored, Upgrade, read_stored

RECIPE = "made_from"
_REPORTS = ("audit.json",)  # every other artefact is a model
_IN_EVERY_INDEX = "activation", "condition", "cues", "labels", "seed"  # the parts of a recipe that need no "made_from"
# An index's notes and references.
_NOT_THE_MODEL = "details", "file", "model", "scores", "sha256", "stretched", "transcoder"
_ROUNDING = 0.01  # how far two fits of one model may differ, as a share of a tensor's largest entry


class TensorFile(Stored):
    """An index entry that names a safetensors file. If the name holds no checksum, `sha256` does."""

    file: str
    sha256: str | None = None


@dataclass(frozen=True)
class Contents(Generic[S]):
    """A stored artefact's validated index, with access to its tensors."""

    folder: Path
    index: S
    remedy: str

    def tensors(self, entry: TensorFile) -> dict[str, Tensor]:
        """Return the tensors in the entry's file, after verifying its checksum."""
        return load(self.verified(entry))

    def verified(self, entry: TensorFile) -> bytes:
        """Return the bytes of the entry's file. Raise unless they have its checksum."""
        path = self.folder / Path(entry.file).name
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest()[:16] != (entry.sha256 or path.stem[-16:])[:16]:
            raise InputError(f"{path} is missing, cut off or damaged. {self.remedy}")
        return content

    def load_into(self, module: nn.Module, entry: TensorFile) -> None:
        """Load the entry's tensors into the module as its weights."""
        tensors = self.tensors(entry)
        try:
            module.load_state_dict(tensors)
        except RuntimeError as error:
            raise self.mismatch(entry) from error

    def mismatch(self, entry: TensorFile) -> InputError:
        """Return the error for an index that is valid, but does not match the tensors in the entry's file."""
        return InputError(
            f"The index in {self.folder} is incomplete or altered: it does not describe {entry.file}. {self.remedy}"
        )


@dataclass
class Draft:
    """An artefact that is being written. Add its tensors, and then set its `index`."""

    folder: Path
    index: Json = field(default_factory=dict)
    added: dict[str, Mapping[str, Tensor]] = field(default_factory=dict)

    def add_tensors(self, prefix: str, tensors: Mapping[str, Tensor]) -> str:
        """Write a file, and return its name for the index."""
        content = save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
        name = f"{prefix}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
        self.added[name] = tensors
        write_bytes(self.folder / name, content)
        return name


@dataclass(frozen=True)
class Artefact(Generic[S]):
    """One kind of stored thing.

    Attributes:
        index: The name of its JSON file, by which a folder of this kind is recognised.
        command: The command that makes it, for messages.
        schema: The type of the index in the current format.
        upgrades: For each older format, from 1 on, a function that turns its index into the next format's.
        is_worth_keeping: Whether an index describes a model that only `overwrite` may replace.
    """

    index: str
    command: str
    schema: type[S]
    upgrades: tuple[Upgrade, ...] = ()
    is_worth_keeping: Callable[[S], bool] = lambda index: True

    @property
    def version(self) -> int:
        return len(self.upgrades) + 1

    def is_in(self, folder: str | Path) -> bool:
        return (Path(folder) / self.index).is_file()

    def read(self, folder: Path) -> Contents[S]:
        """Read and validate the index. No tensor is read yet."""
        if not self.is_in(folder):
            raise InputError(
                f"{folder} holds no {self.index}. Give a folder from 'vitscope {self.command}' that has finished."
            )
        remedy = f"Restore it, or run 'vitscope {self.command}' again."
        return Contents(folder, read_stored(folder / self.index, self.schema, remedy, self.upgrades), remedy)

    def check_replaceable(self, folder: Path) -> None:
        """Raise if a newer vitscope or another program wrote the folder's index. A damaged index may be replaced."""
        if (index := self._raw_index(folder)) is not None:
            check_version(index, self.version, folder / self.index)

    def check_recipe(self, folder: Path, recipe: Recipe) -> None:
        """Raise if the folder holds a finished model whose index shows that it was made in another way."""
        if not isinstance(index := self._raw_index(folder), dict):
            return
        described = (index.get("details") or {}) | index
        recorded = index.get(RECIPE) or {name: str(described[name]) for name in _IN_EVERY_INDEX if name in described}
        other = [name.replace("_", " ") for name in recipe if recorded.get(name, recipe[name]) != recipe[name]]
        if other and self._finished(folder):
            raise another_model(folder, f", which differs in its {', '.join(other)}")

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Draft]:
        """Yield a draft to fill in. Afterwards, the tensor files of the artefact that it replaces are removed."""
        self.check_replaceable(folder)
        draft, older = Draft(folder), self._tensor_files(folder)
        with saving() as current:
            yield draft
            index = self.schema.model_validate(draft.index)  # never write what could not be opened again
            recipe, recorded = current.recipe, (self._raw_index(folder) or {}).get(RECIPE, {})
            if not (current.overwrite or self.index in _REPORTS) and (earlier := self._finished(folder)):
                is_repeated = recorded and recorded.items() <= recipe.items() and _bases_agree(earlier.index, index)
                if not (is_repeated or _is_same(earlier, earlier.index, index, draft)):
                    raise another_model(folder)
                recipe = recipe or recorded
            made_from = {RECIPE: recipe} if recipe else {}
            write_json(folder / self.index, {"format_version": self.version, **draft.index, **made_from})
            for unused in older - set(_named_files(index)):
                current.afterwards.append(partial((folder / unused).unlink, missing_ok=True))

    def _finished(self, folder: Path) -> Contents[S] | None:
        """Return the folder's artefact, unless there is none, or it is damaged or not worth keeping."""
        try:
            stored = self.read(folder)
            for entry in _entries(stored.index):
                stored.verified(entry)
        except InputError:
            return None
        return stored if self.is_worth_keeping(stored.index) else None

    def _raw_index(self, folder: Path) -> Any:
        try:
            return read_json(folder / self.index)
        except InputError:
            return None

    def _tensor_files(self, folder: Path) -> set[str]:
        try:
            return set(_named_files(self.read(folder).index))
        except InputError:
            return set()


def _entries(entry: object) -> Iterator[TensorFile]:
    if isinstance(entry, TensorFile):
        yield entry
    if isinstance(entry, Stored | dict):
        for value in dict(entry).values():
            yield from _entries(value)


def _named_files(index: object) -> Iterator[str]:
    return (Path(entry.file).name for entry in _entries(index) if entry.file.endswith(".safetensors"))


def _bases_agree(old: Stored, new: Stored) -> bool:
    """Whether two indexes' base models compute the same. A recipe does not show a change of the user's own code."""
    before, after = (getattr(dict(index).get("model"), "response", None) for index in (old, new))
    return before is None or after is None or bool(before.matches(after))


def _is_same(earlier: Contents[Any], old: Any, new: Any, draft: Draft) -> bool:
    """Whether two indexes, or the same part of each, describe one model apart from rounding."""
    if not isinstance(old, Stored | dict) or type(old) is not type(new):
        return bool(old == new)
    if isinstance(old, TensorFile) and isinstance(new, TensorFile) and old.file != new.file:
        before, after = earlier.tensors(old), draft.added[new.file]
        if before.keys() != after.keys() or not all(_is_close(before[name], after[name]) for name in before):
            return False
    old, new = dict(old), dict(new)
    samples = [getattr(index.get("model"), "sample", None) for index in (old, new)]  # of the base model's weights
    if all(samples) and not _is_close(*map(torch.tensor, samples)):
        return False
    parts = [name for name in old if name not in _NOT_THE_MODEL]
    return old.keys() == new.keys() and all(_is_same(earlier, old[name], new[name], draft) for name in parts)


def _is_close(old: Tensor, new: Tensor) -> bool:
    if old.shape != new.shape or not old.is_floating_point() or not old.numel():
        return torch.equal(old, new.cpu())
    largest = old.nan_to_num(0, 0, 0).abs().max().item()
    return is_close_everywhere(old, new, _ROUNDING * largest)
