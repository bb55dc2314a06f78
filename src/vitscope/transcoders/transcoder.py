"""`Transcoder`: a layer for each block, with names, and its folder."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.models.inner import InnerModel
from vitscope.models.layers import choose_window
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
    """`transcoder[6]` reads the input of block 6's MLP, and holds the decoders into its output."""

    ARTEFACT = Artefact("transcoder.json", "transcoder train", DictionaryIndex[TranscoderLayerIndex])
    WHAT = "transcoder features"
    LAYER_INDEX = TranscoderLayerIndex
    TENSORS = "encoder", "bias", "decoders.0", "decoder_bias"

    def replacement(
        self, model: Model, layers: str | int | Sequence[int] | None = None, tokens: str = "all"
    ) -> Replacement:
        """A model with the MLPs of a window of blocks replaced.

        model:   the one that the transcoder was trained on, with any head. It stays as it is.
        layers:  text such as "7-11", a range, or None for every block. An empty range replaces nothing.
        tokens:  where they are replaced: on the "class" token, the "patches" or "all".
        """
        return Replacement.of(model, self.on(model).coders, choose_window(model, layers), tokens, self.key)

    def diagonal(self) -> "Transcoder":
        """A control in which every decoder that crosses layers gives its mean output."""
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

    def as_model(self, model: Model, wanted: Sequence[FeatureId]) -> InnerModel:
        """A model whose outputs are features, each summed over the tokens. An Abs-TopK one counts by its magnitude.

        model:   the one that the transcoder was trained on.
        wanted:  the features, all of one layer.
        """
        index, numbers = wanted[0].layer, [feature.number for feature in wanted]
        layer = self.on(model)[index]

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
