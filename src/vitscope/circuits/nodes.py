"""The nodes of one layer, in the residual replacement model: x = s·(z·W_dec + b_dec) + μ + e.

x is a block's output, s and μ are each token's standard deviation and mean, and z are the features. A bar marks a
baseline.

A node is a feature summed over all tokens, and the last node of a layer is its error e. With s, μ and the TopK mask
held constant, a gradient c on x gives each node the score

    P(c)[u] = Σ_t s[t]·⟨c[t], W_dec[u]⟩·(z − z̄)[t, u]          P(c)[error] = Σ_t ⟨c[t], (e − ē)[t]⟩
"""

import copy
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.errors import InputError
from vitscope.features.autoencoder import EPSILON, Autoencoder, Baseline
from vitscope.features.collection import Features
from vitscope.sparse.topk import Codes


def baseline_for(coder: Autoencoder, tokens: int | None = None) -> Baseline:
    if coder.baseline is None:
        raise InputError(
            "These features were imported without images, so they have no baselines. Import them again with --data."
        )
    if tokens is not None:
        check_tokens(len(coder.baseline.codes), tokens)
    return coder.baseline


def with_flat_baselines(features: Features, num_prefix_tokens: int) -> Features:
    """Return a copy of the features with one baseline for all patches.

    A position detector equals its own per-patch baseline, so against that baseline it never has an effect.
    """
    coders = {layer: copy.copy(coder) for layer, coder in features.items()}
    for coder in coders.values():
        parts = [part.clone() for part in baseline_for(coder)]
        for part in parts:
            part[num_prefix_tokens:] = part[num_prefix_tokens:].median(0).values
        coder.baseline = Baseline(*parts)
    flat = copy.copy(features)
    flat.coders = coders
    return flat


def follows_position(coder: Autoencoder, number: int, num_prefix_tokens: int) -> bool:
    """Return whether a feature is a position detector: its baseline is active on some patches, but on under half."""
    return 0 < (baseline_for(coder).codes[num_prefix_tokens:, number] > 0).float().mean().item() < 0.5


def check_tokens(expected: int, tokens: int) -> None:
    if tokens != expected:
        raise InputError(
            f"The baselines were made for images of {expected} tokens, and this one has {tokens}. "
            "Use the image size that the features were trained at, or train features at this size."
        )


class FeatureNodes:
    """The features of one image's x, which is (tokens, width), as nodes."""

    def __init__(self, coder: Autoencoder, x: Tensor) -> None:
        self.coder, self.x, self.baseline = coder, x.detach().float(), baseline_for(coder, len(x))
        self.count = coder.features
        tokens, self.mean, self.std = coder.prepare(self.x)
        self.codes = coder.codes(tokens)

    @cached_property
    def error(self) -> Tensor:
        return self.x - self.std * self.coder.decode(self.codes) - self.mean

    @cached_property
    def fires(self) -> Tensor:
        return self.codes.dense() > 0

    @cached_property
    def change(self) -> Tensor:
        """z − z̄, as (tokens, features)."""
        return self.codes.dense() - self.baseline.codes

    def gradients(self, c: Tensor, numbers: Tensor) -> Tensor:
        """Return the gradient on these features, as (tokens, features), given c on x."""
        return (self.std * c) @ self.coder.decoder[numbers].T

    def by_token(self, c: Tensor) -> Tensor:
        """Return the terms of P(c) for the features, before they are summed over the tokens."""
        return ((self.std * c) @ self.coder.decoder.T).mul_(self.change)

    def scores(self, c: Tensor) -> Tensor:
        return torch.cat([self.by_token(c).sum(0), (c * (self.error - self.baseline.error)).sum()[None]])

    def through(self, h: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Return the gradient on x of Σ G·z over the `chosen` features, or all. G = s·h·W_decᵀ is held constant."""
        (values, active), coder = self.codes, self.coder
        if chosen is None:
            on_tokens = active.mix(active.dots(self.std * h, coder.decoder) * (values > 0), coder.encoder)
        else:  # usually far fewer than a token's k
            on_tokens = (self.gradients(h, chosen) * self.fires[:, chosen]) @ coder.encoder[chosen]
        if not coder.standardises:
            return on_tokens
        return (on_tokens - on_tokens.mean(-1, keepdim=True)) / (self.std + EPSILON)

    def keeping(self, kept: Tensor, error: Tensor | None) -> Tensor:
        """Return x with the features outside `kept` at their baseline. With no `error`, that is at baseline too."""
        values, active = self.codes
        held = (self.baseline.codes.any(0) & ~kept).nonzero()[:, 0]
        decoded = self.coder.decode(Codes(values * kept[active.indices], active))
        decoded += self.baseline.codes[:, held] @ self.coder.decoder[held]
        return self.std * decoded + self.mean + (self.baseline.error if error is None else error)

    def without(self, numbers: Tensor) -> Tensor:
        """Return x with these features at their baseline. Everything else stays, the error included."""
        return self.x - self.std * (self.change[:, numbers] @ self.coder.decoder[numbers])

    def lost_in(self, other: "Nodes", numbers: Tensor) -> Tensor:
        """Return the share of each of these features, and last of the error, that the `other` nodes have lost."""
        errors = ((each.error - self.baseline.error).reshape(-1, 1) for each in (self, other))
        return torch.cat([share_lost(self.change[:, numbers], other.change[:, numbers]), share_lost(*errors)])

    def without_each(self, numbers: Tensor) -> Tensor:
        """Return x with each of these features alone at its baseline, as (len(numbers), tokens, width)."""
        weights = (self.std * self.change[:, numbers]).T
        return self.x - weights[..., None] * self.coder.decoder[numbers][:, None]


class NeuronNodes:
    """Like `FeatureNodes`, with the channels of x as nodes. They describe x exactly, so the error is zero."""

    def __init__(self, coder: Autoencoder, x: Tensor) -> None:
        self.x, self.baseline = x.detach().float(), baseline_for(coder, len(x)).stream
        self.count, self.change, self.error = x.shape[1], self.x - self.baseline, torch.zeros_like(self.x)

    def gradients(self, c: Tensor, numbers: Tensor) -> Tensor:
        return c[:, numbers]

    def by_token(self, c: Tensor) -> Tensor:
        return c * self.change

    def scores(self, c: Tensor) -> Tensor:
        return F.pad(self.by_token(c).sum(0), (0, 1))

    def through(self, h: Tensor, chosen: Tensor | None = None) -> Tensor:
        return h if chosen is None else h * chosen

    def keeping(self, kept: Tensor, error: Tensor | None) -> Tensor:
        return torch.where(kept, self.x, self.baseline)

    def without(self, numbers: Tensor) -> Tensor:
        return self.keeping(~mask_of(numbers, self.count), None)

    def lost_in(self, other: "Nodes", numbers: Tensor) -> Tensor:
        return F.pad(share_lost(self.change[:, numbers], other.change[:, numbers]), (0, 1))

    def without_each(self, numbers: Tensor) -> Tensor:
        return self.x - self.change * F.one_hot(numbers, self.count)[:, None]


Nodes = FeatureNodes | NeuronNodes
KINDS: dict[str, type[Nodes]] = {"features": FeatureNodes, "neurons": NeuronNodes}


def mask_of(numbers: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool, device=numbers.device).index_fill_(0, numbers, True)


def share_lost(before: Tensor, after: Tensor) -> Tensor:
    """Return 1 − ⟨a, b⟩/‖a‖² for each column, where a and b are a node's distances from its baseline, before and after.

    That follows the node's own pattern over the tokens, so it also works for values of either sign. It is NaN for a
    node that was at its baseline.
    """
    sizes = before.square().sum(0)
    return ((sizes - (before * after).sum(0)) / sizes).where(sizes > 0, torch.nan)
