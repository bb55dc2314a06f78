"""How well a transcoder fits, and which source layers its reconstructions come from.

C[i→j] = the mean over tokens of ⟨z_i·W_{i→j}, ŷ_j⟩/‖ŷ_j‖². With a row for the decoder's bias, each column sums to 1.
A source can score by standing in for a bias, so the centred form first takes from each z_i its mean in training.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.runs.records import Record
from vitscope.sparse.topk import Codes
from vitscope.transcoders.layer import KINDS, Layer

Sums = dict[str, Tensor]  # each is (KINDS, layers, ...), and those of several batches add up


@dataclass(frozen=True, eq=False)
class Fit(Record):
    """How close ŷ is to an MLP's output.

    mse:     the mean squared error of a channel.
    r2:      the share of the variance that is explained.
    cosine:  the mean over tokens.
    active:  the mean number of features that fire on a token.
    """

    mse: float
    r2: float
    cosine: float
    active: float


@dataclass(frozen=True, eq=False)
class Contributions(Record):
    """Each MLP's reconstruction, split among the layers that write it.

    matrix:    C, as [source][target], with the bias as the last source.
    diagonal:  the mean of C[j→j], without block 0, which can only draw on itself.
    """

    matrix: list[list[float]]
    diagonal: float


def shares(parts: Tensor) -> Tensor:
    """Of (parts, ..., width): each one's projection on their sum, as a share of it."""
    whole = parts.sum(0)
    return torch.linalg.vecdot(parts, whole) / whole.square().sum(-1).clamp_min(1e-30)


def parts_of(layer: Layer, codes: Mapping[int, Codes], images: int) -> Tensor:
    """(sources + 1, images, tokens, width), the bias last. They sum to ŷ."""
    parts = layer.parts(codes)
    return torch.stack([*parts, layer.decoder_bias.expand_as(parts[0])]).unflatten(1, (images, -1))


@torch.no_grad()
def measure(
    layers: Mapping[int, Layer], codes: Mapping[int, Codes], outputs: Mapping[int, Tensor], has_class: bool
) -> Sums:
    """The sums over one batch, given each MLP's (images, tokens, width) output."""
    rows: list[list[Sums]] = [[], []]
    for index, layer in layers.items():
        y = outputs[index].float()
        parts, places = parts_of(layer, codes, len(y)), list(layer.sources)
        means = torch.stack([layers[i].usual_codes @ w for i, w in zip(places, layer.decoders, strict=True)])
        active = codes[index].values.ne(0).sum(1).view(y.shape[:2])
        for kind, chosen in enumerate((slice(int(has_class)), slice(int(has_class), None))):
            summands, truth = parts[:, :, chosen].flatten(1, 2), y[:, chosen].flatten(0, 1)
            guess, offset = summands.sum(0), truth - layer.usual_outputs[1]  # an offset keeps the variance precise
            raw, centred = y.new_zeros(len(layers) + 1), y.new_zeros(len(layers) + 1)
            raw[[*places, -1]] = shares(summands).sum(1)
            centred[places] = shares(summands[:-1] - means[:, kind, None]).sum(1)
            rows[kind].append(
                {
                    "tokens": y.new_tensor(len(truth)),
                    "active": active[:, chosen].sum(),
                    "raw": raw,
                    "centred": centred,
                    "error": (guess - truth).square().sum(),
                    "cosine": F.cosine_similarity(guess, truth).sum(),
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
    """Each layer's, over the tokens of these KINDS."""
    totals = {name: value[list(kinds)].sum(0) for name, value in sums.items()}
    tokens, error = totals["tokens"], totals["error"]
    variance = totals["squares"] - totals["total"].square().sum(1) / tokens
    mse = error / tokens / totals["total"].shape[1]
    r2 = 1 - error / variance.clamp_min(1e-30)
    scores = torch.stack([mse, r2, totals["cosine"] / tokens, totals["active"] / tokens], dim=1)
    return [Fit(*row) for row in scores.tolist()]


def matrices(sums: Sums) -> dict[str, dict[str, Contributions]]:
    """For each kind of token that there is, the "raw" and the "centred" form."""

    def contributions(c: Tensor) -> Contributions:
        return Contributions(c.tolist(), c.diagonal()[min(c.shape[1] - 1, 1) :].mean().item())

    return {
        kind: {form: contributions(sums[form][place].T / count) for form in ("raw", "centred")}
        for place, kind in enumerate(KINDS)
        if (count := sums["tokens"][place, 0].item())
    }


def selections(scores: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """From (images, sources) scores: which sources each ablation keeps, and its control with random ones."""
    ranks = {
        "top": scores.argsort(descending=True).argsort(),
        "random": torch.rand(scores.shape, generator=generator).argsort().to(scores.device),
    }
    kept = {"all sources": torch.ones_like(scores, dtype=torch.bool)}
    kept |= {f"drop {order} 1": rank > 0 for order, rank in ranks.items()}
    kept |= {f"keep {order} 4": rank < 4 for order, rank in ranks.items()}
    return kept | {"no source": ~kept["all sources"]}
