"""`Dictionary`: the base class of `Features` and `Transcoder`. It holds a coder for each block, and stores them."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from torch import Tensor

from vitscope.errors import InputError
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.keys import digest
from vitscope.runs.saving import saving
from vitscope.runs.stored_json import Json, Stored
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.input_checks import check_normalisation
from vitscope.sparse.names import Names


class Coder(Protocol):
    """One block's autoencoder or transcoder layer. `decoder` is (features, width)."""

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
    """A model's sparse coders, as a mapping from the number of a block to its coder.

    Attributes:
        owner: The record of the model that they were trained on.
        scores: For each block, the scores that were measured after training.
        details: How they were made, such as the number of images and of steps.
        folder: Where they are saved, or None.
        model: The model that they were trained on, once it has been loaded.
        names: The names that you, or a CLIP-like model, gave to features.
        key: A hash of the decoders. It ties names and top examples to these weights.
    """

    coders: dict[int, C]
    owner: Provenance
    scores: dict[int, dict[str, Any]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    model: Model | None = None

    ARTEFACT: ClassVar[Artefact[Any]]
    WHAT: ClassVar[str]  # what messages call them
    LAYER_INDEX: ClassVar[type[LayerIndex]]
    TENSORS: ClassVar[tuple[str, ...]]  # the tensors that every layer's file must hold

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
        """A table for notebooks, with each block's size and scores."""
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
        """Run the model, and take the tokens that the coders read.

        Args:
            model: The model that these features were trained on.
            pixels: Preprocessed images, as (images, channels, height, width).
            layers: The numbers of the blocks.

        Returns:
            For each of these blocks, (images, tokens, width).
        """

    @abstractmethod
    def directions(self, layer: int) -> Tensor:
        """Return what an activation of 1 of each feature adds to the residual stream, as (features, width).

        Args:
            layer: The number of the block.
        """

    def as_model(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """Return a model whose outputs are the activations of some features, each summed over the tokens.

        An Abs-TopK feature counts by its magnitude.

        Args:
            model: The model that these features were trained on.
            wanted: The ids of the features, all of one block.
        """
        return self.on(model).reader(model, wanted)

    @abstractmethod
    def reader(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """Return what `as_model` does, for a model that `on` has checked already."""

    @staticmethod
    @abstractmethod
    def tensors_of(coder: Any) -> dict[str, Tensor]:
        """Return the tensors to store for one block's coder."""

    @staticmethod
    @abstractmethod
    def coder_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Any:
        """Return one block's coder, rebuilt from its stored tensors and its settings in the index."""

    def find(self, feature: str | FeatureId) -> FeatureId:
        """Return the parsed id of a feature, or raise if there is no such feature.

        Args:
            feature: Its block and its number, as in "L9#237".
        """
        parsed = FeatureId.parse(feature)
        if parsed.number >= (count := self[parsed.layer].features):
            raise InputError(f"There is no feature {parsed}. Block {parsed.layer} has features from 0 to {count - 1}.")
        return parsed

    def on(self, model: Model) -> Self:
        """Check that these features belong to a model, move them to its device, and return them.

        Args:
            model: The model. Other weights, or another mean or std, raise an error.
        """
        self.owner.check(model.snapshot(), f"This set of {self.WHAT} was")
        check_normalisation(self.owner.preprocess, model)
        for coder in self.values():
            coder.to(model.device)  # type: ignore[attr-defined]
        return self

    def summary(self) -> dict[str, Any]:
        """Return the model's name, the details of training, and each block's size and scores, ready for JSON."""
        layers = {
            str(layer): {"features": coder.features, "k": coder.k, **self.scores.get(layer, {})}
            for layer, coder in self.items()
        }
        return {"model": self.owner.name, **self.details, "layers": layers}

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder that `load_features` or `load_transcoder` opens. Returns nothing.

        Args:
            folder: The folder. Older features in it stay intact until the new ones are completely written.
            overwrite: Whether to replace a different model that is already there.
        """
        folder = Path(folder).expanduser()
        self.check_replaceable(folder)
        with saving(overwrite), self.ARTEFACT.writing(folder) as stored:
            layers = {
                str(layer): {
                    "file": stored.add_tensors(f"L{layer}", self.tensors_of(coder)),
                    **{setting: getattr(coder, setting) for setting in self.LAYER_INDEX.setting_names()},
                    "scores": self.scores.get(layer, {}),
                }
                for layer, coder in self.items()
            }
            stored.index = {"model": self.owner.to_json(folder), "details": self.details, "layers": layers}
        names = self.names
        self.folder, self.names = folder, Names(self.key, folder)
        if names.user_given or names.model_labelled:
            self.names.update(names.user_given, names.model_labelled)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the coders that `save` wrote to this folder."""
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
        """Return the path of the JSON file that describes the coders in this folder."""
        return folder / cls.ARTEFACT.index

    @classmethod
    def check_replaceable(cls, folder: Path) -> None:
        """Raise if the folder holds the other kind of coder, or a format that this vitscope does not know."""
        for kind in Dictionary.__subclasses__():
            if kind is not cls and kind.ARTEFACT.is_in(folder):
                raise InputError(
                    f"{folder} already holds another kind of features, from 'vitscope {kind.ARTEFACT.command}'. "
                    "Choose another --out."
                )
        cls.ARTEFACT.check_replaceable(folder)


class _NoSuchLayer(InputError, KeyError):
    """It is also a KeyError, so that `in` and `get` work on a `Dictionary`."""

    __str__ = InputError.__str__
