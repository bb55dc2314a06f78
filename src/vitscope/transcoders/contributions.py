"""How well a transcoder predicts the MLPs' outputs, and how much each source block contributes to a prediction.

C[i→j] = the mean over tokens of ⟨z_i·W_{i→j}, ŷ_j⟩/‖ŷ_j‖². With a row for the decoder's bias, each column sums to 1.
A source can get a large share just by acting as a bias, so the centred form first subtracts each z_i's training mean.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.runs.records import Record
from vitscope.sparse.topk import Codes
from vitscope.transcoders.layer import KINDS, Layer

Sums = dict[str, Tensor]  # each is (2 kinds of token, blocks, ...), and can be added up over batches


@dataclass(frozen=True, eq=False)
class Fit(Record):
    """How close the transcoder's prediction is to an MLP's output.

    Attributes:
        mse: The mean squared error per channel.
        r2: The fraction of the variance that is explained.
        cosine: The cosine similarity, averaged over tokens.
        active: The mean number of features that fire on a token.
    """

    mse: float
    r2: float
    cosine: float
    active: float


@dataclass(frozen=True, eq=False)
class Contributions(Record):
    """The prediction of each MLP's output, split among the blocks whose features contribute to it.

    Attributes:
        matrix: The shares, as `matrix[source block][target block]`. The last row is the decoder's bias.
        diagonal: The mean share of a block's own features. Block 0 is left out, since it has no other source.
    """

    matrix: list[list[float]]
    diagonal: float


def shares(parts: Tensor) -> Tensor:
    """(parts, ...): the projection of each of (parts, ..., width) on their sum, as a fraction of that sum."""
    total = parts.sum(0)
    return torch.linalg.vecdot(parts, total) / total.square().sum(-1).clamp_min(1e-30)


def parts_of(layer: Layer, codes: Mapping[int, Codes], images: int) -> Tensor:
    """The terms of ŷ, as (sources + 1, images, tokens, width). The last is the bias."""
    parts = layer.parts(codes)
    return torch.stack([*parts, layer.decoder_bias.expand_as(parts[0])]).unflatten(1, (images, -1))


@torch.no_grad()
def batch_sums(
    layers: Mapping[int, Layer], codes: Mapping[int, Codes], outputs: Mapping[int, Tensor], has_class: bool
) -> Sums:
    """The sums over one batch that the scores are made from. `outputs` holds each MLP's (images, tokens, width)."""
    rows: list[list[Sums]] = [[], []]
    for index, layer in layers.items():
        y = outputs[index].float()
        parts, sources = parts_of(layer, codes, len(y)), list(layer.sources)
        means = torch.stack([layers[i].usual_codes @ w for i, w in zip(sources, layer.decoders, strict=True)])
        active = codes[index].values.ne(0).sum(1).view(y.shape[:2])
        for kind, chosen in enumerate((slice(int(has_class)), slice(int(has_class), None))):
            summands, truth = parts[:, :, chosen].flatten(1, 2), y[:, chosen].flatten(0, 1)
            prediction = summands.sum(0)
            offset = truth - layer.usual_outputs[1]  # roughly centred, so that the variance stays precise
            raw, centred = y.new_zeros(len(layers) + 1), y.new_zeros(len(layers) + 1)
            raw[[*sources, -1]] = shares(summands).sum(1)
            centred[sources] = shares(summands[:-1] - means[:, kind, None]).sum(1)
            rows[kind].append(
                {
                    "tokens": y.new_tensor(len(truth)),
                    "active": active[:, chosen].sum(),
                    "raw": raw,
                    "centred": centred,
                    "error": (prediction - truth).square().sum(),
                    "cosine": F.cosine_similarity(prediction, truth).sum(),
                    "total": offset.sum(0),
                    "squares": offset.square().sum(),
                }
            )
    return {
        name: torch.stack([torch.stack([row[name] for row in of_kind]) for of_kind in rows]).cpu().double()
        for name in rows[0][0]
    }


def add_up(batches: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for sums in batches:
        total = {name: total.get(name, 0) + value for name, value in sums.items()}
    return total


def fit_scores(sums: Sums, kinds: Sequence[int] = (0, 1)) -> list[Fit]:
    """The fit of each block, on these kinds of token: 0 is the class token, and 1 the patches."""
    totals = {name: value[list(kinds)].sum(0) for name, value in sums.items()}
    tokens, error = totals["tokens"], totals["error"]
    variance = totals["squares"] - totals["total"].square().sum(1) / tokens
    mse = error / tokens / totals["total"].shape[1]
    r2 = 1 - error / variance.clamp_min(1e-30)
    scores = torch.stack([mse, r2, totals["cosine"] / tokens, totals["active"] / tokens], dim=1)
    return [Fit(*row) for row in scores.tolist()]


def matrices(sums: Sums) -> dict[str, dict[str, Contributions]]:
    """The "raw" and the "centred" contributions, for each kind of token that the model has."""

    def contributions(c: Tensor) -> Contributions:
        return Contributions(c.tolist(), c.diagonal()[min(c.shape[1] - 1, 1) :].mean().item())

    return {
        kind: {form: contributions(sums[form][place].T / count) for form in ("raw", "centred")}
        for place, kind in enumerate(KINDS)
        if (count := sums["tokens"][place, 0].item())
    }


def ablation_masks(scores: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """For each ablation and its random control, (images, sources) booleans: the sources that it keeps."""
    ranks = {
        "top": scores.argsort(descending=True).argsort(),
        "random": torch.rand(scores.shape, generator=generator).argsort().to(scores.device),
    }
    kept = {"all sources": torch.ones_like(scores, dtype=torch.bool)}
    kept |= {f"drop {order} 1": rank > 0 for order, rank in ranks.items()}
    kept |= {f"keep {order} 4": rank < 4 for order, rank in ranks.items()}
    return kept | {"no source": ~kept["all sources"]}
