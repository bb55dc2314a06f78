"""`Features`: one autoencoder for each block."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder, Baseline
from vitscope.models.identity import hash_modules
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model
from vitscope.runs.artefacts import Artefact
from vitscope.runs.keys import digest
from vitscope.sparse.dictionary import Dictionary, DictionaryIndex, LayerIndex
from vitscope.sparse.ids import FeatureId


class AutoencoderIndex(LayerIndex):
    k: int | None
    standardises: bool
    centres: bool


class Features(Dictionary[Autoencoder]):
    """A model's sparse autoencoders, one for each block. `features[6]` is the autoencoder for the output of block 6.

    Attributes:
        scores: For each block, its scores on held-out images, such as `scores[6]["fvu"]`.
        details: How the features were made, such as the number of images and of steps.
        names: The names that you, or a CLIP-like model, gave to features.
        folder: Where they are saved, or None.
    """

    ARTEFACT = Artefact("features.json", "features train", DictionaryIndex[AutoencoderIndex])
    WHAT = "features"
    LAYER_INDEX = AutoencoderIndex
    TENSORS = "encoder", "encoder_bias", "decoder", "decoder_bias"

    def inputs(self, model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        return model.hidden_states(pixels, layers)

    def directions(self, layer: int) -> Tensor:
        return self[layer].decoder

    def on(self, model: Model) -> Self:
        for coder in super().on(model).values():
            coder.baseline = coder.baseline and Baseline(*(part.to(model.device) for part in coder.baseline))
        return self

    def reader(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        layer, numbers = wanted[0].layer, [feature.number for feature in wanted]
        coder = self[layer]

        def read(x: Tensor) -> Tensor:
            # A linear map times a constant mask, because LRP has rules for those operations.
            with torch.no_grad():
                fires = coder.encode(x.detach())[..., numbers] > 0
            tokens = coder.prepare(x).tokens.view(x.shape)
            return F.linear(tokens, coder.encoder[numbers], coder.bias[numbers]) * fires

        return InnerModel.of(model, layer, read, [self.names.label(feature) for feature in wanted], self.key)

    def digest(self) -> str:
        """Return a hash that, unlike `key`, also changes with the encoders and the baselines."""
        baselines = (part for coder in self.values() for part in coder.baseline or ())
        return digest([coder.k for coder in self.values()], hash_modules(*self.values()), *baselines)

    @staticmethod
    def tensors_of(coder: Autoencoder) -> dict[str, Tensor]:
        baseline = coder.baseline._asdict() if coder.baseline else {}
        return coder.state_dict() | {f"baseline_{name}": tensor for name, tensor in baseline.items()}

    @staticmethod
    def coder_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Autoencoder:
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith("baseline_")}
        coder = Autoencoder(**weights | settings)  # type: ignore[arg-type]
        if "baseline_codes" in tensors:
            coder.baseline = Baseline(*(tensors[f"baseline_{name}"] for name in Baseline._fields))
        return coder
