"""Splitting one image's final representation among blocks and features, and finding images with similar activations.

The final representation h is the last block's output, averaged over the tokens that the head reads. A part's share of
it is ⟨part, h⟩/‖h‖².
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.models.mlps import watch_mlps
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.models.requirements import check_finite
from vitscope.runs.run import Run
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import each_image
from vitscope.tracing.hooks import Hooks
from vitscope.transcoders.cascade import token_range, usual
from vitscope.transcoders.config import InspectionConfig
from vitscope.transcoders.inspection_result import FeatureShare, Neighbour, Pictures, TranscoderInspection
from vitscope.transcoders.transcoder import Transcoder


def inspect_image(
    run: Run,
    transcoder: Transcoder,
    model: Model,
    pixels: Tensor,
    examples: Sequence[Example],
    config: InspectionConfig,
) -> TranscoderInspection:
    """`pixels` is one preprocessed image, and `examples` are searched for its neighbours."""
    compared = token_range(model, config.tokens)
    if run.progress:
        model.announce()
    image = EncodedImage(transcoder, model, pixels)
    layers, rest, features = image.shares(config.top)
    check_files(examples, model.preprocess, masks=False, progress=run.progress)
    return TranscoderInspection(
        model=model.name,
        layers=layers,
        rest=rest,
        features=features,
        nearest=image.nearest(run, examples, compared, config.neighbours, config.batch_size),
        _pictures=Pictures(pixels, [image.activation_map(row.id) for row in features], model.preprocess),
    )


class EncodedImage:
    """One image's pass through the model. `codes` holds each block's (tokens, features) activations."""

    def __init__(self, transcoder: Transcoder, model: Model, pixels: Tensor) -> None:
        self.transcoder, self.model, self.size = transcoder, model, pixels.shape
        last = len(transcoder) - 1
        with Hooks() as hooks:
            inputs, self.outputs = watch_mlps(model, hooks, list(transcoder))
            states = model.hidden_states(pixels[None], [last])
        check_finite(model, states, ["the image"])
        self.final = states[last]
        self.codes = {index: layer.encode(inputs[index][0]) for index, layer in transcoder.items()}

    def shares(self, top: int) -> tuple[list[float], dict[str, float], list[FeatureShare]]:
        """Return the share of each block, of the other parts of h, and of the `top` features by magnitude."""
        transcoder, read = self.transcoder, self.model.structure.read_among(self.final.shape[1])
        h = self.final[0, read].float().mean(0)
        along = h / h.square().sum()  # a part's share is its dot product with this
        # (blocks, features)
        shares = torch.stack([z[read].mean(0) * (transcoder.directions(i) @ along) for i, z in self.codes.items()])
        biases = sum((layer.gain * layer.decoder_bias @ along).item() for layer in transcoder.values())
        mlps = sum((transcoder[i].gain * y[0, read].float().mean(0) @ along).item() for i, y in self.outputs.items())
        rest = {
            "decoder biases": biases,
            "transcoder error": mlps - biases - shares.sum().item(),
            "attention and embedding": 1 - mlps,
        }
        features = []
        for place in shares.flatten().abs().topk(min(top, int(shares.count_nonzero()))).indices.tolist():
            feature = FeatureId(*divmod(place, shares.shape[1]))
            features.append(FeatureShare(str(feature), transcoder.names.label(feature), shares[feature].item()))
        return shares.sum(1).tolist(), rest, features

    def activation_map(self, feature: str) -> Tensor:
        """(rows, columns): the feature's magnitude on each patch."""
        layer, number = FeatureId.parse(feature)
        return self.model.on_grid(self.codes[layer][None, :, number].abs(), self.size)[0].cpu()

    def nearest(
        self, run: Run, examples: Sequence[Example], tokens: slice, count: int, batch_size: int
    ) -> dict[str, list[Neighbour]]:
        """For each block, the `count` examples whose centred activations on these tokens are the most similar."""
        if not examples:
            return {}
        transcoder, query = self.transcoder, self._pooled(self.codes, tokens)
        checkpoint = checkpoint_for(run, self.model, examples, "nearest", transcoder.key, query, tokens)
        cosines: list[list[float]] = checkpoint.read() or []
        rest = examples[len(cosines) :]
        for _, inputs in each_image(run, transcoder, self.model, rest, list(transcoder), batch_size):
            codes = {index: transcoder[index].encode(x) for index, x in inputs.items()}
            cosines.append(F.cosine_similarity(query, self._pooled(codes, tokens)).tolist())
            checkpoint.keep(lambda: cosines)
        best = torch.tensor(cosines).T.topk(min(count, len(examples)))
        return {
            str(layer): [
                Neighbour(examples[place].name, examples[place].label, cosine, examples[place])
                for place, cosine in zip(best.indices[layer].tolist(), best.values[layer].tolist(), strict=True)
            ]
            for layer in transcoder
        }

    def _pooled(self, codes: Mapping[int, Tensor], tokens: slice) -> Tensor:
        """(blocks, features): the activations minus their training means, averaged over these tokens."""
        has_class = self.model.num_prefix_tokens > 0
        centred = (z - usual(self.transcoder[index].usual_codes, len(z), has_class) for index, z in codes.items())
        return torch.stack([z[tokens].mean(0) for z in centred])
