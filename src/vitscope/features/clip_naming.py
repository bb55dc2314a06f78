"""Naming features and neurons from their top crops, with a CLIP-like model. The names are that model's guesses."""

from collections.abc import Sequence
from importlib.resources import files
from tomllib import loads
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscope.errors import InputError
from vitscope.features.detector_scores import POSITION_SCORE
from vitscope.models.model import Model

KINDS = "colour", "line", "texture", "shape", "part", "object", "position"
SHORTLIST = 5  # the number of names that count as fitting a crop


def coherence(embeddings: Tensor) -> float:
    """The mean pairwise cosine of (crops, width) embeddings of unit length."""
    count = len(embeddings)
    return ((embeddings.sum(0).square().sum() - count) / (count * (count - 1))).item()


class Namer:
    def __init__(self, model: Model) -> None:
        if model.text is None or model.head is not None:
            raise InputError(
                f"{model.name} has no text side, so it cannot match images to names. Give a CLIP or SigLIP model, "
                "such as google/siglip2-base-patch16-224."
            )
        self.model = model
        vocabulary = loads(files("vitscope.features").joinpath("vocabulary.toml").read_text(encoding="utf-8"))
        self.concepts = [(kind, name) for kind, entry in vocabulary.items() for name in entry["names"]]
        prompts = [vocabulary[kind]["prompt"].format(name) for kind, name in self.concepts]
        self.texts = F.normalize(model.text.head(prompts).weight.detach()).cpu()

    def embed(self, crops: Sequence[Image.Image]) -> Tensor:
        """(crops, width), of unit length."""
        squares = (picture.resize(self.model.preprocess.size[::-1], Image.Resampling.BICUBIC) for picture in crops)
        return F.normalize(self.model.predict(torch.stack(list(map(self.model.preprocess.normalise, squares)))).cpu())

    def name(self, embeddings: Sequence[Tensor], position_scores: Sequence[float]) -> list[dict[str, Any]]:
        """Return a name, a kind and a coherence for each unit, given its (crops, width) embeddings."""
        scores = torch.stack([rows.mean(0) for rows in embeddings]) @ self.texts.T
        # Some prompts match every blurred crop, so subtract each prompt's mean score if there are enough units.
        if len(scores) >= 16:
            scores -= scores.mean(0)
        names = []
        for best, rows, position in zip(scores.argmax(1).tolist(), embeddings, position_scores, strict=True):
            kind, name = ("position", "position") if position >= POSITION_SCORE else self.concepts[best]
            names.append({"name": name, "kind": kind, "coherence": coherence(rows), "by": self.model.name})
        return names

    def shared_names(self, groups: Sequence[Sequence[Image.Image]], others: Sequence[Image.Image]) -> list[str | None]:
        """Return for each group of crops the best name that fits most of them, or None if they have none in common.

        Some prompts match every blurred crop, so each prompt's mean score on some unrelated `others` is subtracted.
        """
        usual = self.embed(others).mean(0) if others else 0
        return [self._shared_name((self.embed(crops) - usual) @ self.texts.T) if crops else None for crops in groups]

    def _shared_name(self, scores: Tensor) -> str | None:
        votes = (scores >= scores.topk(SHORTLIST).values[:, -1:]).sum(0)
        is_shared = votes > max(len(scores) / 2, 1)
        best = int(scores.sum(0).where(is_shared, -torch.inf).argmax())
        return self.concepts[best][1] if is_shared.any() else None
