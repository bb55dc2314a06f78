"""`Features`: one autoencoder for each block, with names, and its folder."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from vitscope.data.files import check_version, read_json, read_tensors, write_json, write_tensors
from vitscope.data.journal import digest
from vitscope.errors import InputError
from vitscope.features.autoencoder import Autoencoder, Baseline
from vitscope.features.ids import FeatureId
from vitscope.features.names import Names
from vitscope.features.owner import Owner
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model

FORMAT_VERSION = 1
CONFIG = "features.json"
_SETTINGS = "k", "standardises", "centres"


@dataclass(eq=False)
class Features(Mapping[int, Autoencoder]):
    """`features[6]` is the autoencoder for the output of block 6. `scores[6]` says how good it is."""

    coders: dict[int, Autoencoder]
    owner: Owner
    scores: dict[int, dict[str, Any]] = field(default_factory=dict, repr=False)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    folder: Path | None = None
    model: Model | None = field(default=None, repr=False)  # once it has been loaded

    def __post_init__(self) -> None:
        self.coders = dict(sorted(self.coders.items()))
        self.key = digest(*(coder.decoder.flatten()[::997] for coder in self.coders.values()))
        self.names = Names(self.key, self.folder)

    def __getitem__(self, layer: int) -> Autoencoder:
        if layer not in self.coders:
            raise _NoSuchLayer(f"There are no features for block {layer}. Use one of {list(self.coders)}.")
        return self.coders[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self.coders)

    def __len__(self) -> int:
        return len(self.coders)

    def __repr__(self) -> str:
        return f"Features({self.owner.name}: blocks {list(self)})"

    def find(self, feature: str | FeatureId) -> FeatureId:
        found = FeatureId.parse(feature)
        if found.number >= (count := self[found.layer].features):
            raise InputError(f"There is no feature {found}. Those of block {found.layer} run from 0 to {count - 1}.")
        return found

    def on(self, model: Model) -> "Features":
        """These features, checked against `model` and moved to its device."""
        self.owner.check(model, "features")
        own, given = (replace(steps, origin="") for steps in (self.owner.preprocess, model.preprocess))
        if own != given and given.fit != "patches":
            warnings.warn(
                f"The features were made with {self.owner.preprocess}, and {model.name} has {model.preprocess}. "
                "Their codes and baselines may not fit; give the same options.",
                stacklevel=2,
            )
        for coder in self.values():
            coder.to(model.device)
            coder.baseline = coder.baseline and Baseline(*(part.to(model.device) for part in coder.baseline))
        return self

    def as_model(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """A model whose outputs are these features of one layer, each summed over the tokens."""
        layer, numbers = wanted[0].layer, [feature.number for feature in wanted]
        coder = self.on(model)[layer]

        def read(x: Tensor) -> Tensor:
            # Written as a plain linear map times a constant mask, which the backward rules know.
            with torch.no_grad():
                fires = coder.encode(x.detach())[..., numbers] > 0
            tokens = coder.prepare(x).tokens.view(x.shape)
            return F.linear(tokens, coder.encoder[numbers], coder.bias[numbers]) * fires

        return InnerModel(model, layer, read, [self.names.label(feature) for feature in wanted], self.key)

    def digest(self) -> str:
        """Unlike `key`, which names the features, this also changes with their encoders and baselines."""
        parts = (part for coder in self.values() for part in (*coder.parameters(), *(coder.baseline or ())))
        return digest([coder.k for coder in self.values()], *(part.flatten()[::97] for part in parts))

    def summary(self) -> dict[str, Any]:
        layers = {
            str(layer): {"features": coder.features, "k": coder.k, **self.scores.get(layer, {})}
            for layer, coder in self.items()
        }
        return {"model": self.owner.name, **self.details, "layers": layers}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Each file is named for its contents and the index is written last, so older features stay whole till then."""
        folder, layers = Path(folder), {}
        check_replaceable(folder)
        older = _files(folder)
        try:
            for layer, coder in self.items():
                baseline = {f"baseline_{k}": v for k, v in coder.baseline._asdict().items()} if coder.baseline else {}
                content = save({k: v.detach().cpu().contiguous() for k, v in (coder.state_dict() | baseline).items()})
                name = write_tensors(folder, f"L{layer}", content)
                settings = {setting: getattr(coder, setting) for setting in _SETTINGS}
                layers[str(layer)] = {"file": name, **settings, "scores": self.scores.get(layer, {})}
            index = {"format_version": FORMAT_VERSION, "model": self.owner.to_json(), "details": self.details}
            write_json(folder / CONFIG, index | {"layers": layers})
        finally:
            for unused in (older | {entry["file"] for entry in layers.values()}) - _files(folder):
                (folder / unused).unlink(missing_ok=True)
        self.folder, named, self.names = folder, self.names, Names(self.key, folder)
        if named.own or named.model_labelled:
            self.names.update(named.own, named.model_labelled)

    @classmethod
    def read(cls, folder: Path) -> "Features":
        index = read_index(folder)
        try:
            layers = {int(layer): entry for layer, entry in index["layers"].items()}
            coders = {layer: _read_coder(folder, entry) for layer, entry in layers.items()}
            scores = {layer: entry["scores"] for layer, entry in layers.items()}
            return cls(coders, Owner.from_json(index["model"]), scores, index["details"], folder)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / CONFIG} is incomplete ({error!r}). Restore it, or train again.") from error


class _NoSuchLayer(InputError, KeyError):
    __str__ = InputError.__str__


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} holds no {CONFIG}. Give a folder from 'vitscope features train' that has finished.")
    index: dict[str, Any] = read_json(folder / CONFIG)
    check_version(index, FORMAT_VERSION, folder / CONFIG)
    return index


def check_replaceable(folder: Path) -> None:
    """Never replace what a newer vitscope wrote."""
    if (folder / CONFIG).exists():
        read_index(folder)


def _files(folder: Path) -> set[str]:
    try:
        return {Path(entry["file"]).name for entry in read_index(folder)["layers"].values()}
    except (InputError, KeyError, TypeError, AttributeError):
        return set()


def _read_coder(folder: Path, entry: dict[str, Any]) -> Autoencoder:
    tensors = load(read_tensors(folder, entry["file"], "train the features again"))
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith("baseline_")}
    coder = Autoencoder(**weights | {setting: entry[setting] for setting in _SETTINGS})  # type: ignore[arg-type]
    if "baseline_codes" in tensors:
        coder.baseline = Baseline(*(tensors[f"baseline_{name}"] for name in Baseline._fields))
    return coder
