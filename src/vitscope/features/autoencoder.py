"""A TopK sparse autoencoder (Gao et al., arXiv 2406.04093) on tokens that are standardised one by one.

n = (x − μ)/(s + ε)      z = TopK(ReLU((n − b_dec)·W_enc + b_enc))      x̂ = s·(z·W_dec + b_dec) + μ
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.sparse import topk as sparse
from vitscope.sparse.topk import Codes

EPSILON = 1e-5


class Standardised(NamedTuple):
    tokens: Tensor
    mean: Tensor
    std: Tensor


class Baseline(NamedTuple):
    """Medians over images, for each token position."""

    codes: Tensor  # (tokens, features)
    error: Tensor  # (tokens, width)
    stream: Tensor  # (tokens, width), of the block's output itself


def standardise(x: Tensor) -> Standardised:
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    std = torch.linalg.vector_norm(centred, dim=-1, keepdim=True) * (x.shape[-1] - 1) ** -0.5
    return Standardised(centred / (std + EPSILON), mean, std)


class Autoencoder(nn.Module):
    """`encoder` and `decoder` both have a row for each feature. Its methods take (..., width) in the model's units.

    An imported one may have no k, may not standardise its tokens, or may not subtract the decoder's bias first.
    With a `threshold` for each feature it is a JumpReLU one (Rajamanoharan et al., arXiv 2407.14435), as a BatchTopK
    one (Bussmann et al., arXiv 2412.06410) is after training: a feature is zero unless it exceeds its threshold.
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
            raise InputError("The autoencoder's tensors and its k do not fit together. Check the file and its config.")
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
    def initial(cls, tokens: Tensor, features: int, k: int, seed: int) -> "Autoencoder":
        """A start for training on these standardised tokens: each feature leans towards one of them.

        tokens:    (tokens, width).
        features:  how many it has.
        k:         how many are active on a token.
        seed:      for the choice of tokens, and the noise on them.
        """
        generator = torch.Generator().manual_seed(seed)
        centre = geometric_median(tokens)
        chosen = torch.randperm(max(len(tokens), features), generator=generator)[:features] % len(tokens)
        noise = torch.randn(features, tokens.shape[1], generator=generator).to(tokens)
        rows = F.normalize(3 * F.normalize(tokens[chosen] - centre) + F.normalize(noise))
        coder = cls(rows.clone(), rows.new_zeros(features), rows, centre, k)
        # k overlapping features overshoot, so shrink the encoder by the factor that fits best.
        guess = sparse.decode(coder.codes(tokens), rows)
        coder.encoder.mul_((guess * (tokens - centre)).sum() / guess.square().sum().clamp_min(1e-12))
        return coder

    def extra_repr(self) -> str:
        return f"width={self.width}, features={self.features}, k={self.k}"

    def encode(self, x: Tensor) -> Tensor:
        """Every feature's activation, as (..., features).

        x: (..., width), in the model's units.
        """
        return self.codes(self.prepare(x).tokens).dense().view(*x.shape[:-1], -1).to(x.device)

    def reconstruct(self, x: Tensor) -> Tensor:
        """What the active features add up to, in the shape and units of `x`.

        x: (..., width), in the model's units.
        """
        tokens, mean, std = self.prepare(x)
        return (std * self.decode(self.codes(tokens)) + mean).view(x.shape).to(x)

    forward = reconstruct

    def prepare(self, x: Tensor) -> Standardised:
        """The rows that the coder itself works on.

        x: (..., width), in the model's units.
        """
        if x.shape[-1] != self.width:
            raise InputError(
                f"These features read tokens of width {self.width}, not {x.shape[-1]}. Use their own model."
            )
        rows = x.reshape(-1, self.width).to(self.decoder)
        if self.standardises:
            return standardise(rows)
        return Standardised(rows, rows.new_zeros(len(rows), 1), rows.new_ones(len(rows), 1))

    @property
    def bias(self) -> Tensor:
        """The encoder's, with the subtraction of the decoder's bias folded in."""
        return self.encoder_bias - self.encoder @ self.decoder_bias if self.centres else self.encoder_bias

    def codes(self, tokens: Tensor) -> Codes:
        """Each token's active features and their values.

        tokens: rows from `prepare`.
        """
        if self.threshold is None:
            return sparse.encode(tokens, self.encoder, self.bias, self.k)
        # Not through `bias`, whose rounding could lift a score that equals its threshold over it.
        centred = tokens - self.decoder_bias if self.centres else tokens
        excess, active = sparse.encode(centred, self.encoder, self.encoder_bias - self.threshold, None)
        return Codes(excess + active.pick(self.threshold) * (excess > 0), active)

    def decode(self, codes: Codes) -> Tensor:
        """The rows that these stand for, in the units of `prepare`.

        codes: from `codes`.
        """
        return sparse.decode(codes, self.decoder) + self.decoder_bias


def geometric_median(points: Tensor, rounds: int = 20) -> Tensor:
    """By Weiszfeld's iteration."""
    centre = points.mean(0)
    for _ in range(rounds):
        weights = 1 / (points - centre).norm(dim=1).clamp_min(1e-6)
        centre = weights @ points / weights.sum()
    return centre
