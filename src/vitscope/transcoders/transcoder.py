"""`Transcoder`: the transcoder layers of all blocks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.models.inner import InnerModel
from vitscope.models.layers import Layers, choose_window
from vitscope.models.mlps import ending_at_mlp, mlp_inputs
from vitscope.models.model import Model
from vitscope.runs.artefacts import Artefact
from vitscope.sparse.dictionary import Dictionary, DictionaryIndex, LayerIndex
from vitscope.sparse.ids import FeatureId
from vitscope.transcoders.cascade import Replacement
from vitscope.transcoders.layer import Layer


class TranscoderLayerIndex(LayerIndex):
    index: int
    k: int
    activation: str


class Transcoder(Dictionary[Layer]):
    """A cross-layer transcoder. `transcoder[6]` encodes the input of block 6's MLP, and predicts that MLP's output.

    Attributes:
        scores: For each block, its scores on held-out images, such as `scores[6]["r2"]`.
        details: The options of training, and the mean scores.
        names: The names that you, or a CLIP-like model, gave to features.
        folder: Where it is saved, or None.
    """

    ARTEFACT = Artefact("transcoder.json", "transcoder train", DictionaryIndex[TranscoderLayerIndex])
    WHAT = "transcoder features"
    LAYER_INDEX = TranscoderLayerIndex
    TENSORS = "encoder", "bias", "decoders.0", "decoder_bias"

    def replacement(self, model: Model, layers: Layers = None, tokens: str = "all") -> Replacement:
        """Return a model in which the transcoder replaces the MLPs of some consecutive blocks.

        Args:
            model: The model that the transcoder was trained on, with any head. It is not changed.
            layers: The blocks, as text such as "7-11" or as a range. None means all, and an empty range means none.
            tokens: The tokens on which the MLPs are replaced: "class", "patches" or "all".
        """
        return Replacement.of(model, self.on(model).coders, choose_window(model, layers), tokens, self.key)

    def diagonal(self) -> "Transcoder":
        """Return a control in which every cross-layer decoder gives its mean output, whatever the image."""
        layers = {}
        for index, layer in self.items():
            tensors = {name: value for name, value in layer.state_dict().items() if not name.startswith("decoders.")}
            crossing = zip(layer.sources[:-1], layer.decoders, strict=False)
            means = sum((self[i].usual_codes @ rows for i, rows in crossing), torch.zeros_like(layer.usual_outputs))
            layers[index] = Layer(index, tensors | {"decoders.0": layer.decoder}, layer.k, layer.activation)
            layers[index].offsets = means
        control = Transcoder(layers, self.owner)
        control.key = f"{self.key} held diagonal"
        return control

    def inputs(self, model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
        return mlp_inputs(model, pixels, layers)

    def directions(self, layer: int) -> Tensor:
        written = (to.gain * to.decoders[to.sources.index(layer)] for to in self.values() if layer in to.sources)
        return sum(written, torch.zeros_like(self[layer].decoder))

    def reader(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        index, numbers = wanted[0].layer, [feature.number for feature in wanted]
        layer = self[index]

        def read(x: Tensor) -> Tensor:
            with torch.no_grad():
                signs = layer.encode(x.detach())[..., numbers].sign()
            return F.linear(x.float(), layer.encoder[numbers], layer.bias[numbers]) * signs

        labels = [self.names.label(feature) for feature in wanted]
        return InnerModel.of(ending_at_mlp(model, index), index, read, labels, self.key)

    @staticmethod
    def tensors_of(coder: Layer) -> dict[str, Tensor]:
        return coder.state_dict()

    @staticmethod
    def coder_of(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Layer:
        return Layer(tensors=tensors, **settings)
