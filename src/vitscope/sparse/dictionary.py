"""`Dictionary`: a model's features by layer, with their names and their folder. Autoencoders and transcoders are."""

import os
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from torch import Tensor

from vitscope.errors import InputError
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.keys import digest
from vitscope.runs.stored_json import Json, Stored
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.names import Names


class Coder(Protocol):
    features: int
    width: int

    @property
    def k(self) -> int | None: ...

    @property
    def decoder(self) -> Tensor: ...

    def encode(self, x: Tensor) -> Tensor: ...


C = TypeVar("C", bound=Coder)


class LayerIndex(TensorFile):
    """One layer's entry in the index. A subclass adds the coder's settings, under the names of its attributes."""

    scores: Json

    @classmethod
    def setting_names(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in LayerIndex.model_fields]


L = TypeVar("L", bound=LayerIndex)


class DictionaryIndex(Stored, Generic[L]):
    model: StoredModel
    details: Json
    layers: dict[int, L]


@dataclass(eq=False, repr=False)
class Dictionary(Mapping[int, C]):
    coders: dict[int, C]
    owner: Provenance
    scores: dict[int, dict[str, Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    model: Model | None = None  # once it has been loaded

    ARTEFACT: ClassVar[Artefact[Any]]
    WHAT: ClassVar[str]
    LAYER_INDEX: ClassVar[type[LayerIndex]]
    TENSORS: ClassVar[tuple[str, ...]]  # those that every layer's file holds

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

    def _repr_markdown_(self) -> str:
        """For a notebook: each layer's size, and those of its scores that are single numbers."""
        rows = [
            {"block": layer, "features": coder.features, "k": coder.k or "any"}
            | {name: f"{score:.3f}" for name, score in self.scores.get(layer, {}).items() if isinstance(score, float)}
            for layer, coder in self.items()
        ]
        header = list(dict.fromkeys(name for row in rows for name in row))
        lines = [header, ["---"] * len(header), *([str(row.get(name, "")) for name in header] for row in rows)]
        return "\n".join([f"`{self!r}`", "", *(f"| {' | '.join(line)} |" for line in lines)])

    @abstractmethod
    def inputs(self, model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        """The (images, tokens, width) that each of these layers encodes.

        model:   the model that these features are for.
        pixels:  preprocessed images, as (images, 3, H, W).
        layers:  the numbers of the blocks.
        """

    @abstractmethod
    def directions(self, layer: int) -> Tensor:
        """(features, width): what one unit of each feature adds to the stream.

        layer: the number of the block.
        """

    @abstractmethod
    def as_model(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """A model whose outputs are these features of one layer, each summed over the tokens.

        model:   the model that these features are for.
        wanted:  the features' ids.
        """

    @staticmethod
    @abstractmethod
    def tensors_of(coder: Any) -> dict[str, Tensor]:
        """What a layer's file holds.

        coder: that layer's.
        """

    @staticmethod
    @abstractmethod
    def coder_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Any:
        """A layer's coder, from what was stored.

        tensors:   those of its file.
        settings:  its entries in the index.
        """

    def find(self, feature: str | FeatureId) -> FeatureId:
        """The id, checked against these features.

        feature: its block and number, as in "L9#237".
        """
        parsed = FeatureId.parse(feature)
        if parsed.number >= (count := self[parsed.layer].features):
            raise InputError(f"There is no feature {parsed}. Those of block {parsed.layer} run from 0 to {count - 1}.")
        return parsed

    def on(self, model: Model) -> Self:
        """These features, checked against a model and moved to its device.

        model: one of other weights is refused.
        """
        self.owner.check(model.snapshot(), f"This set of {self.WHAT} was")
        made_with, given = (replace(steps, origin="") for steps in (self.owner.preprocess, model.preprocess))
        if made_with != given and not given.follows_photo:
            warnings.warn(
                f"The features were made with {self.owner.preprocess}, and {model.name} has {model.preprocess}. "
                "Their codes and baselines may not fit; give the same options.",
                stacklevel=2,
            )
        for coder in self.values():
            coder.to(model.device)  # type: ignore[attr-defined]
        return self

    def summary(self) -> dict[str, Any]:
        """The model's name, how they were made, and each layer's size and scores."""
        layers = {
            str(layer): {"features": coder.features, "k": coder.k, **self.scores.get(layer, {})}
            for layer, coder in self.items()
        }
        return {"model": self.owner.name, **self.details, "layers": layers}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write them where `load_features` or `load_transcoder` finds them.

        folder: older ones in it stay whole until these are.
        """
        folder = Path(folder).expanduser()
        self.check_replaceable(folder)
        with self.ARTEFACT.writing(folder) as stored:
            layers = {
                str(layer): {
                    "file": stored.add_tensors(f"L{layer}", self.tensors_of(coder)),
                    **{setting: getattr(coder, setting) for setting in self.LAYER_INDEX.setting_names()},
                    "scores": self.scores.get(layer, {}),
                }
                for layer, coder in self.items()
            }
            stored.index = {"model": self.owner.to_json(folder), "details": self.details, "layers": layers}
        self.folder, named, self.names = folder, self.names, Names(self.key, folder)
        if named.user_given or named.model_labelled:
            self.names.update(named.user_given, named.model_labelled)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Open what `save` wrote.

        folder: where it did.
        """
        stored = cls.ARTEFACT.read(folder)
        index: DictionaryIndex[LayerIndex] = stored.index
        coders = {}
        for layer, entry in index.layers.items():
            tensors = stored.tensors(entry)
            if not set(cls.TENSORS) <= set(tensors):
                raise stored.mismatch(entry)
            coders[layer] = cls.coder_of(tensors, entry.model_dump(include=set(entry.setting_names())))
        scores = {layer: entry.scores for layer, entry in index.layers.items()}
        return cls(coders, index.model.provenance(folder), scores, index.details, folder)

    @classmethod
    def index_path(cls, folder: Path) -> Path:
        """The JSON file that describes them.

        folder: where they are saved.
        """
        return folder / cls.ARTEFACT.index

    @classmethod
    def check_replaceable(cls, folder: Path) -> None:
        """Never replace what a newer vitscope wrote, or mix two kinds in a folder.

        folder: where they are about to be saved.
        """
        for kind in Dictionary.__subclasses__():
            if kind is not cls and kind.ARTEFACT.is_in(folder):
                raise InputError(f"{folder} holds {kind.WHAT} of another kind. Choose another --out.")
        cls.ARTEFACT.check_replaceable(folder)


class _NoSuchLayer(InputError, KeyError):
    __str__ = InputError.__str__
