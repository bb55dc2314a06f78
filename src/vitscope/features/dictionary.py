"""`Dictionary`: a model's features by layer, with their names and their folder. Autoencoders and transcoders are."""

import os
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar

from safetensors.torch import load, save
from torch import Tensor

from vitscope.data.files import check_version, read_json, read_tensors, write_json, write_tensors
from vitscope.data.journal import digest
from vitscope.errors import InputError
from vitscope.features.ids import FeatureId
from vitscope.features.names import Names
from vitscope.features.owner import Owner
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model


class Coder(Protocol):
    features: int
    width: int

    @property
    def k(self) -> int | None: ...

    @property
    def decoder(self) -> Tensor: ...

    def encode(self, x: Tensor) -> Tensor: ...


C = TypeVar("C", bound=Coder)


@dataclass(eq=False, repr=False)
class Dictionary(Mapping[int, C]):
    coders: dict[int, C]
    owner: Owner
    scores: dict[int, dict[str, Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    model: Model | None = None  # once it has been loaded

    COMMAND: ClassVar[str]  # the group of commands that makes it, and the stem of its index
    FORMAT_VERSION: ClassVar[int]
    WHAT: ClassVar[str]
    SETTINGS: ClassVar[tuple[str, ...]]  # a coder's attributes that its index holds

    def __post_init__(self) -> None:
        self.coders = dict(sorted(self.coders.items()))
        self.key = digest(*(coder.decoder.flatten()[::997] for coder in self.coders.values()))
        self.names = Names(self.key, self.folder)

    def __getitem__(self, layer: int) -> C:
        if layer not in self.coders:
            raise _NoSuchLayer(f"There are no features for block {layer}. Use one of {list(self.coders)}.")
        return self.coders[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self.coders)

    def __len__(self) -> int:
        return len(self.coders)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.owner.name}: blocks {list(self)})"

    @abstractmethod
    def inputs(self, model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """The (images, tokens, width) that each of these layers encodes."""

    @abstractmethod
    def directions(self, layer: int) -> Tensor:
        """(features, width): what one unit of each feature adds to the stream."""

    @abstractmethod
    def as_model(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """A model whose outputs are these features of one layer, each summed over the tokens."""

    @staticmethod
    @abstractmethod
    def tensors_of(coder: Any) -> dict[str, Tensor]:
        """What a layer's file holds."""

    @staticmethod
    @abstractmethod
    def coder_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Any: ...

    def find(self, feature: str | FeatureId) -> FeatureId:
        found = FeatureId.parse(feature)
        if found.number >= (count := self[found.layer].features):
            raise InputError(f"There is no feature {found}. Those of block {found.layer} run from 0 to {count - 1}.")
        return found

    def on(self, model: Model) -> Self:
        """These features, checked against `model` and moved to its device."""
        self.owner.check(model, self.WHAT)
        own, given = (replace(steps, origin="") for steps in (self.owner.preprocess, model.preprocess))
        if own != given and given.fit != "patches":
            warnings.warn(
                f"The features were made with {self.owner.preprocess}, and {model.name} has {model.preprocess}. "
                "Their codes and baselines may not fit; give the same options.",
                stacklevel=2,
            )
        for coder in self.values():
            coder.to(model.device)  # type: ignore[attr-defined]
        return self

    def summary(self) -> dict[str, Any]:
        layers = {
            str(layer): {"features": coder.features, "k": coder.k, **self.scores.get(layer, {})}
            for layer, coder in self.items()
        }
        return {"model": self.owner.name, **self.details, "layers": layers}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Each file is named for its contents and the index is written last, so older features stay whole till then."""
        folder, layers = Path(folder), {}
        self.check_replaceable(folder)
        older = self._files(folder)
        try:
            for layer, coder in self.items():
                content = save({k: v.detach().cpu().contiguous() for k, v in self.tensors_of(coder).items()})
                name = write_tensors(folder, f"L{layer}", content)
                settings = {setting: getattr(coder, setting) for setting in self.SETTINGS}
                layers[str(layer)] = {"file": name, **settings, "scores": self.scores.get(layer, {})}
            index = {"format_version": self.FORMAT_VERSION, "model": self.owner.to_json(), "details": self.details}
            write_json(self.index_path(folder), index | {"layers": layers})
        finally:
            for unused in (older | {entry["file"] for entry in layers.values()}) - self._files(folder):
                (folder / unused).unlink(missing_ok=True)
        self.folder, named, self.names = folder, self.names, Names(self.key, folder)
        if named.own or named.model_labelled:
            self.names.update(named.own, named.model_labelled)

    @classmethod
    def read(cls, folder: Path) -> Self:
        index, coders, scores = cls.read_index(folder), {}, {}
        try:
            for layer, entry in index["layers"].items():
                tensors = load(read_tensors(folder, entry["file"], f"train the {cls.COMMAND} again"))
                coders[int(layer)] = cls.coder_of(tensors, {setting: entry[setting] for setting in cls.SETTINGS})
                scores[int(layer)] = entry["scores"]
            return cls(coders, Owner.from_json(index["model"]), scores, index["details"], folder)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{cls.index_path(folder)} is incomplete ({error!r}). Restore it, or train again."
            ) from error

    @classmethod
    def index_path(cls, folder: Path) -> Path:
        return folder / f"{cls.COMMAND}.json"

    @classmethod
    def read_index(cls, folder: Path) -> dict[str, Any]:
        if not (path := cls.index_path(folder)).is_file():
            raise InputError(
                f"{folder} holds no {path.name}. Give a folder from 'vitscope {cls.COMMAND} train' that has finished."
            )
        index: dict[str, Any] = read_json(path)
        check_version(index, cls.FORMAT_VERSION, path)
        return index

    @classmethod
    def check_replaceable(cls, folder: Path) -> None:
        """Never replace what a newer vitscope wrote, or mix two kinds in a folder."""
        for kind in Dictionary.__subclasses__():
            if kind is not cls and kind.index_path(folder).exists():
                raise InputError(f"{folder} holds {kind.WHAT} of another kind. Choose another --out.")
        if cls.index_path(folder).exists():
            cls.read_index(folder)

    @classmethod
    def _files(cls, folder: Path) -> set[str]:
        try:
            return {Path(entry["file"]).name for entry in cls.read_index(folder)["layers"].values()}
        except (InputError, KeyError, TypeError, AttributeError):
            return set()


class _NoSuchLayer(InputError, KeyError):
    __str__ = InputError.__str__
