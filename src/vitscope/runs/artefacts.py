"""`Artefact`: the one way to store something that vitscope opens again, such as features, a probe or an audit.

A folder holds a JSON index with a `format_version`, and safetensors files that the index names under the key "file".
Each file's name ends in the first digits of its SHA-256. The index is written last, so an older artefact stays intact
until the new one is complete.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from safetensors.torch import load, save
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.runs.files import check_version, read_json, write_bytes, write_json
from vitscope.runs.stored_json import Json, S, Stored, Upgrade, read_stored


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
        path = self.folder / Path(entry.file).name
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest()[:16] != (entry.sha256 or path.stem[-16:])[:16]:
            raise InputError(f"{path} is missing, cut off or damaged. {self.remedy}")
        return load(content)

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
    added: set[str] = field(default_factory=set)

    def add_tensors(self, prefix: str, tensors: Mapping[str, Tensor]) -> str:
        """Write a file, and return its name for the index."""
        content = save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
        name = f"{prefix}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
        self.added.add(name)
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
    """

    index: str
    command: str
    schema: type[S]
    upgrades: tuple[Upgrade, ...] = ()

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

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Draft]:
        """Yield a draft to fill in. Afterwards, tensor files that the folder's index does not name are removed."""
        self.check_replaceable(folder)
        draft, older = Draft(folder), self._tensor_files(folder)
        try:
            yield draft
            self.schema.model_validate(draft.index)  # never write what could not be opened again
            write_json(folder / self.index, {"format_version": self.version, **draft.index})
        finally:
            for unused in (older | draft.added) - self._tensor_files(folder):
                (folder / unused).unlink(missing_ok=True)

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


def _named_files(entry: object) -> Iterator[str]:
    if isinstance(entry, TensorFile) and entry.file.endswith(".safetensors"):
        yield Path(entry.file).name
    if isinstance(entry, Stored | dict):
        for value in dict(entry).values():
            yield from _named_files(value)
