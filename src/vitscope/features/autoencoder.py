"""A TopK sparse autoencoder (Gao et al., arXiv 2406.04093). Each token x is standardised by its own mean μ and
standard deviation s:

n = (x − μ)/(s + ε)      z = TopK(ReLU((n − b_dec)·W_enc + b_enc))      x̂ = s·(z·W_dec + b_dec) + μ
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.sparse import topk
from vitscope.sparse.topk import Codes

EPSILON = 1e-5


class Standardised(NamedTuple):
    tokens: Tensor  # (..., width)
    mean: Tensor  # (..., 1)
    std: Tensor  # (..., 1)


class Baseline(NamedTuple):
    """The medians over images, at each token position. Circuits and edits use them in place of a removed value."""

    codes: Tensor  # (tokens, features)
    error: Tensor  # (tokens, width): what the reconstruction misses
    stream: Tensor  # (tokens, width): the block's output itself


def standardise(x: Tensor) -> Standardised:
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    std = torch.linalg.vector_norm(centred, dim=-1, keepdim=True) * (x.shape[-1] - 1) ** -0.5
    return Standardised(centred / (std + EPSILON), mean, std)


class Autoencoder(nn.Module):
    """The sparse autoencoder of one block. `features[6]` is one.

    An imported autoencoder may be a plain ReLU one, with no k, or a JumpReLU one (Rajamanoharan et al., arXiv
    2407.14435), in which a feature is zero unless it exceeds its threshold. A trained BatchTopK autoencoder (Bussmann
    et al., arXiv 2412.06410) is a JumpReLU one.

    Attributes:
        encoder: (features, width).
        encoder_bias: (features,).
        decoder: (features, width).
        decoder_bias: (width,).
        k: The number of active features on each token, or None if that is not fixed.
        standardises: Whether each token is standardised first.
        centres: Whether the decoder's bias is subtracted before encoding.
        threshold: (features,) for JumpReLU, and otherwise None.
        baseline: The median activations and errors that circuits and edits need, or None if they were not measured.
    """

    threshold: Tensor | None

    def __init__(
        self,
        encoder: Tensor,
        encoder_bias: Tensor,
        decoder: Tensor,
        decoder_bias: Tensor,
        k: int | None,
        standardises: bool = True,
        centres: bool = True,
        threshold: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.features, self.width = decoder.shape
        shapes = encoder.shape, encoder_bias.shape, decoder_bias.shape
        if shapes != (decoder.shape, (self.features,), (self.width,)) or not 1 <= (k or 1) <= self.features:
            raise InputError("The autoencoder's tensor shapes and its k do not match. Check its file and its config.")
        if not all(tensor.isfinite().all() for tensor in (encoder, encoder_bias, decoder, decoder_bias)):
            raise InputError("The autoencoder's weights hold NaN or infinity. Use an earlier checkpoint of it.")
        self.encoder, self.encoder_bias, self.decoder, self.decoder_bias = (
            nn.Parameter(tensor.float().contiguous(), requires_grad=False)
            for tensor in (encoder, encoder_bias, decoder, decoder_bias)
        )
        if threshold is not None and (k or threshold.shape != (self.features,) or not (threshold >= 0).all()):
            raise InputError("The autoencoder needs a threshold of 0 or more for each feature. Check its file.")
        self.register_parameter("threshold", None if threshold is None else nn.Parameter(threshold.float(), False))
        self.k, self.standardises, self.centres = k, standardises, centres
        self.baseline: Baseline | None = None

    @classmethod
    def initial(cls, tokens: Tensor, features: int, k: int, seed: int, with_basis: bool = False) -> "Autoencoder":
        """Return an untrained autoencoder, in which each feature points roughly towards one of the given tokens.

        Args:
            tokens: Standardised tokens, as (tokens, width).
            features: The number of features.
            k: The number of active features on each token.
            seed: The seed for the choice of tokens, and for the noise that is added to them.
            with_basis: Make each run of `width` features orthonormal, and the second run the negative of the first.
                Those two can describe any token, but they are harder to name. It needs twice `width` features.
        """
        generator = torch.Generator().manual_seed(seed)
        centre = geometric_median(tokens)
        chosen = torch.randperm(max(len(tokens), features), generator=generator)[:features] % len(tokens)
        noise = torch.randn(features, tokens.shape[1], generator=generator).to(tokens)
        rows = F.normalize(3 * F.normalize(tokens[chosen] - centre) + F.normalize(noise))
        width, gains = tokens.shape[1], rows.new_ones(features, 1)
        if with_basis:
            rows = torch.cat(list(map(nearest_orthonormal, rows.split(width))))
            rows[width : 2 * width] = -rows[:width]
            gains[2 * width :] = 0.5  # so that the basis wins most of the k places at first
        coder = cls(gains * rows, rows.new_zeros(features), rows, centre, k)
        # k overlapping features overshoot, so shrink the encoder by the factor that fits best.
        reconstruction = topk.decode(coder.codes(tokens), rows)
        coder.encoder.mul_((reconstruction * (tokens - centre)).sum() / reconstruction.square().sum().clamp_min(1e-12))
        return coder

    def extra_repr(self) -> str:
        return f"width={self.width}, features={self.features}, k={self.k}"

    def encode(self, x: Tensor) -> Tensor:
        """Return every feature's activation, as (..., features).

        Args:
            x: The block's output, as (..., width).
        """
        return self.codes(self.prepare(x).tokens).dense().view(*x.shape[:-1], -1).to(x.device)

    def reconstruct(self, x: Tensor) -> Tensor:
        """Return the reconstruction of `x` from its active features, in the same shape and scale.

        Args:
            x: The block's output, as (..., width).
        """
        tokens, mean, std = self.prepare(x)
        return (std * self.decode(self.codes(tokens)) + mean).view(x.shape).to(x)

    forward = reconstruct

    def prepare(self, x: Tensor) -> Standardised:
        """Return `x` flattened to (tokens, width) and standardised, with the mean and std that undo that.

        Args:
            x: The block's output, as (..., width).
        """
        if x.shape[-1] != self.width:
            raise InputError(
                f"These features read tokens of width {self.width}, not {x.shape[-1]}. "
                "Use the model that they were trained on."
            )
        rows = x.reshape(-1, self.width).to(self.decoder)
        if self.standardises:
            return standardise(rows)
        return Standardised(rows, rows.new_zeros(len(rows), 1), rows.new_ones(len(rows), 1))

    @property
    def bias(self) -> Tensor:
        """(features,): the encoder's bias, with the subtraction of the decoder's bias folded in."""
        return self.encoder_bias - self.encoder @ self.decoder_bias if self.centres else self.encoder_bias

    def codes(self, tokens: Tensor) -> Codes:
        """Return each token's active features and their values, both as (tokens, k).

        Args:
            tokens: (tokens, width), from `prepare`.
        """
        if self.threshold is None:
            return topk.encode(tokens, self.encoder, self.bias, self.k)
        # `self.bias` is not used here: its rounding could make a score that equals its threshold fire.
        centred = tokens - self.decoder_bias if self.centres else tokens
        excess, active = topk.encode(centred, self.encoder, self.encoder_bias - self.threshold, None)
        return Codes(excess + active.pick(self.threshold) * (excess > 0), active)

    def decode(self, codes: Codes) -> Tensor:
        """Return the reconstruction of the prepared tokens, as (tokens, width).

        Args:
            codes: The result of `codes`.
        """
        return topk.decode(codes, self.decoder) + self.decoder_bias

    def decode_chosen(self, activations: Tensor, chosen: Tensor) -> Tensor:
        """Return the reconstruction from a few features of each image, as (images × tokens, width).

        Args:
            activations: Those features' activations, as (images, tokens, features chosen).
            chosen: Their numbers, as (images, features chosen).
        """
        # An image's tokens share their few features, so a small dense product is faster than a sparse one.
        return (activations @ F.embedding(chosen, self.decoder)).flatten(0, 1) + self.decoder_bias

    def from_dead(self, tokens: Tensor, is_dead: Tensor) -> Tensor:
        """Return what each token's top dead features would add to its reconstruction, as (tokens, width).

        There is no ReLU, since a feature that is negative everywhere would get no gradient through it.

        Args:
            tokens: (tokens, width), from `prepare`.
            is_dead: (features,). A token takes at most half as many of them as it has channels.
        """
        dead, centred = is_dead.nonzero()[:, 0], tokens - self.decoder_bias.detach()
        scores = torch.addmm(self.encoder_bias[dead], centred, self.encoder.index_select(0, dead).T)
        values, indices = scores.topk(min(self.width // 2, len(dead)), sorted=False)
        return topk.decode(Codes(values, topk.Active(indices, len(dead))), self.decoder.index_select(0, dead))


def nearest_orthonormal(rows: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(rows.cpu(), full_matrices=False)
    return torch.mm(left, right).to(rows)


def geometric_median(points: Tensor, rounds: int = 20) -> Tensor:
    """The (width,) point with the least total distance to (points, width), by Weiszfeld's iteration."""
    centre = points.mean(0)
    for _ in range(rounds):
        weights = 1 / (points - centre).norm(dim=1).clamp_min(1e-6)
        centre = weights @ points / weights.sum()
    return centre
