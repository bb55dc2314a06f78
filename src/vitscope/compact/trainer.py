"""Training one compact model, an epoch at a time.

An epoch's random draws depend only on the seed and the epoch's number. So a resumed run gives the same weights as an
uninterrupted one, and the three quantised conditions share their initial weights, batches and dropout masks.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.compact import losses
from vitscope.compact.conventions import PATCH, SIDE
from vitscope.compact.network import Conditioning, ZachViT, cut_into_patches, fused
from vitscope.compact.raso import RASO
from vitscope.compact.recipe import Recipe
from vitscope.errors import InputError


@dataclass(frozen=True)
class TrainingJob:
    """One model to train."""

    recipe: Recipe
    condition: str
    seed: int
    device: torch.device


class PatchSample(NamedTuple):
    """Some patches of each image of a batch, as (images, patches, 768) in [0, 1], and each full image's mean."""

    patches: Tensor
    mean: Tensor


class CompactTrainer:
    """`images` are (N, 3, 224, 224) uint8. `labels` are class indices, or probabilities as (N, classes)."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, job: TrainingJob) -> None:
        recipe, device = job.recipe, job.device
        self.images, self.labels = torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device)
        self.recipe, self.condition, self.seed = recipe, job.condition, job.seed
        self.has_teacher = labels.ndim > 1
        self.probabilities = self.labels if self.has_teacher else F.one_hot(self.labels).float()
        class_count = self.probabilities.shape[1]
        outputs = 1 if class_count == 2 else class_count
        explains = job.condition != "baseline"
        conditioning = Conditioning(*recipe.conditioning) if recipe.conditioning else None
        narrow = recipe.narrow and explains
        self.network = ZachViT(outputs, explains, recipe.dropout, conditioning, job.seed, narrow)
        self.optimiser = torch.optim.Adam(self.network.to(device).parameters(), recipe.rate, fused=True)
        self.generator = torch.Generator(device)
        self.history: list[dict[str, float]] = []

    def epoch(self) -> None:
        done, recipe = len(self.history), self.recipe
        self.generator.manual_seed(int(np.random.SeedSequence([self.seed, done]).generate_state(1)[0]))
        self.network.train().set_dropout_generator(self.generator)
        batches = self._order().split(recipe.batch_size)
        totals: dict[str, float] = {}
        for number, chosen in enumerate(batches):
            progress = (done + (number + 0.5) / len(batches)) / recipe.epochs
            factor = min(10 * progress, (1 + math.cos(math.pi * progress)) / 2) if recipe.cosine else 1
            self.optimiser.param_groups[0]["lr"] = recipe.rate * factor
            for name, value in self._step(chosen).items():
                totals[name] = totals.get(name, 0) + value * len(chosen) / len(self.images)
        self.network.eval().set_dropout_generator(None)
        if not math.isfinite(totals["loss"]):
            raise InputError(f"The loss became NaN in epoch {done + 1}. Check the images, or try another --seed.")
        self.history.append({"epoch": done + 1, **totals})

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.images.device)

    def _order(self) -> Tensor:
        """Shuffle the shots, which are balanced already. With a teacher, sample so that the classes are balanced."""
        if not self.has_teacher:
            return self._random(len(self.images)).argsort()
        classes = self.probabilities.argmax(1)
        weights = 1 / classes.bincount()[classes]
        return torch.multinomial(weights, len(classes), replacement=True, generator=self.generator)

    def _sample(self, chosen: Tensor) -> PatchSample:
        images = self.images[chosen]
        if self.recipe.shifts:
            top, left = (self._random(2) * (PATCH + 1)).long().tolist()
            images = F.pad(images, [PATCH // 2] * 4, mode="replicate")[..., top : top + SIDE, left : left + SIDE]
        patches = cut_into_patches(images)
        mean = patches.sum((1, 2), keepdim=True, dtype=torch.int32) / (255 * patches[0].numel())
        if self.recipe.patches:
            kept = self._random(*patches.shape[:2]).argsort()[:, : self.recipe.patches]
            patches = patches[torch.arange(len(kept))[:, None], kept]
        return PatchSample(patches / 255, mean)

    def _step(self, chosen: Tensor) -> dict[str, float]:
        """Train on the images with these indices, and return the batch's statistics."""
        network, sample = self.network, self._sample(chosen)
        classes = self.probabilities[chosen].argmax(1)
        patches = network.conditioned(*sample)
        stages = network.stages(patches, network.explains)
        logits = fused(stages).sum(1)
        loss = losses.classification_loss(logits, self.labels[chosen])
        predictions = logits.argmax(1) if network.outputs > 1 else logits[:, 0] > 0
        measures = {"loss": loss.item(), "accuracy": (predictions == classes).float().mean().item()}
        if network.explains:
            measures["entropy"] = losses.entropy(stages, classes).item()
        if self.condition in ("sum", "raso"):
            with torch.no_grad():
                unquantised = network.eval().stages(patches, False)
            network.train()
            auxiliary = losses.agreement_loss(stages, unquantised, classes)
            if self.recipe.sufficiency:
                sufficiency = self._sufficiency(sample, losses.top_patches(stages, classes), self.probabilities[chosen])
                auxiliary = sufficiency + losses.AGREEMENT_WEIGHT * auxiliary
            measures["attribution_loss"] = auxiliary.item()
            if self.condition == "raso":
                return measures | {"conflicts": RASO(self.optimiser).step(loss, auxiliary)}
            loss = loss + auxiliary
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return measures

    def _sufficiency(self, sample: PatchSample, top: Tensor, probabilities: Tensor) -> Tensor:
        """Half of the images show only their top patches, and half only the rest. Hidden patches are a random grey."""
        count = len(top)
        shows_top = torch.arange(count, device=top.device) % 2 == 0
        grey, tint = 0.2 + 0.5 * self._random(count, 1, 1), 0.1 * self._random(count, 1, 3) - 0.05
        fill = (grey + tint).repeat_interleave(PATCH**2, dim=2)
        hidden = torch.where((top == shows_top[:, None])[..., None], sample.patches, fill)
        mean = sample.mean + (hidden - sample.patches).mean((1, 2), keepdim=True)
        logits = fused(self.network.stages(self.network.conditioned(hidden, mean), True)).sum(1)
        return losses.sufficiency_loss(logits, probabilities, shows_top)

    def state(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict(), "history": self.history}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.eval().load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.history = state["history"]
