"""What an image-text model finds and names: the subject, a cue that the user put in words, and the other cues.

The subject is found in cut-outs. A few images are each cut into segments, and a segment belongs to the subject if it
still looks like the words when it is shown alone. The model's patch tokens would not do for this, since a blank patch
takes on the meaning of the whole image. They do find a small thing such as a ruler, which no segment would isolate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from tomllib import loads
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscope.audits.config import SUBJECT_MODEL
from vitscope.audits.cue_maps import Layout, Pattern, to_mask
from vitscope.audits.descriptions import clear_examples
from vitscope.audits.locator import UNKNOWN, Lesson
from vitscope.audits.regions import spherical_k_means
from vitscope.audits.tokens import Tokens, with_neighbours
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.models.precision import lowered
from vitscope.runs.run import Run
from vitscope.tracing.hooks import Hooks, stream_in, with_stream_in

SEGMENTED, SEGMENTS = 24, 3  # the number of images that teach the subject, and of segments in each
INSIDE, OUTSIDE = 0.45, 0.3  # a segment's match with the words, as a share of what an image's best segment gets
BACKDROP_EDGE, SAME_COLOUR = 0.15, 4  # a share of the image's edge, and a difference out of 255
SEARCHED = 96  # the number of images in which a cue's words are looked for
LEAST_PATCHES = 3  # in an image, for a cue's words to be found there
CUTOUTS = 4  # the number of examples from which a cue is named
PENALTY = 0.3


def check_subject_model(model: Model) -> None:
    if model.text is None or model.head is not None:
        raise InputError(
            f"{model.name} has no text encoder to find a subject with. Use a model such as {SUBJECT_MODEL}."
        )


@dataclass(frozen=True)
class Namer:
    """The image-text `model` at work on images that are read with the audited model's `preprocess`."""

    run: Run
    model: Model
    preprocess: Preprocess

    def subject_lesson(self, subject: str, examples: Sequence[Example], tokens: Tokens) -> Lesson:
        """`tokens` are those of the `examples`, of which the first few are used."""
        taught, cutouts, segments, backdrops = list(range(min(len(examples), SEGMENTED))), [], [], []
        for index in taught:
            photo = self._photo(examples[index])
            segments.append(_segments(tokens.of(index), photo))
            cutouts += [_alone(photo, (segments[-1] == number).numpy()) for number in range(SEGMENTS)]
            backdrops.append([is_backdrop(photo, (segments[-1] == number).numpy()) for number in range(SEGMENTS)])
        embeddings = self._embed(cutouts, "Finding the subject").unflatten(0, (-1, SEGMENTS))
        others = embeddings @ self._vocabulary.T
        matches = embeddings @ self._texts([subject])[0] - others.mean(-1)
        best = matches.amax(1)
        if best.median() <= (others.std(-1, correction=0).mean()):
            raise InputError(
                f"Nothing in the images looks like {subject!r}. Say what they show in simpler words, as in 'a bird'."
            )
        shares = matches / best.clamp(best.median() / 2, best.median())[:, None]
        verdicts = torch.where(shares > INSIDE, 1, torch.where(shares < OUTSIDE, 0, UNKNOWN))
        # A blank backdrop has the subject's outline, by which alone it can match the words.
        is_blank = torch.tensor(backdrops)
        verdicts[is_blank & ((verdicts == 1) & ~is_blank).any(1, keepdim=True)] = 0
        verdicts[(verdicts != 1).all(1)] = UNKNOWN  # every image shows the subject, so this one was not understood
        return Lesson(taught, torch.stack([row[cells] for row, cells in zip(verdicts, segments, strict=True)]), PENALTY)

    def cue_lesson(self, words: str, examples: Sequence[Example], grid: Sequence[int]) -> Lesson:
        """A patch shows the cue if at most one name in the vocabulary, which may be a synonym, matches it better."""
        searched = [Example(example.name, self._resized(self._photo(example))) for example in examples[:SEARCHED]]
        texts = torch.cat([self._texts([words]), self._vocabulary])

        def read(pixels: Tensor) -> Tensor:
            cosines = torch.stack([self._patch_embeddings(image) for image in pixels]) @ texts.T
            is_shown = cosines[..., 0] >= cosines[..., 1:].topk(2).values[..., 1]
            return self.model.on_grid(is_shown.float(), pixels.shape)

        shown = collect(self.run, self.model, searched, 8, f"Looking for {words}", read)
        cells = F.adaptive_avg_pool2d(shown, (grid[0], grid[1]))
        has_cue = (shown.sum((1, 2)) >= LEAST_PATCHES)[:, None, None]
        if not has_cue.any():
            raise InputError(
                f"Nothing in {len(searched)} of the images looks like {words!r}. Give that cue as masks or as a box."
            )
        lesson = torch.where(cells == 0, 0, torch.where(has_cue & (cells >= 0.5), 1, UNKNOWN))
        return Lesson(list(range(len(searched))), lesson, PENALTY)

    def names(self, layout: Layout, patterns: Sequence[Pattern], examples: Sequence[Example]) -> dict[Pattern, str]:
        """Return the name in the vocabulary that best matches cut-outs of each cue."""
        shown = [(pattern, index) for pattern in patterns for index in clear_examples(layout, pattern, CUTOUTS)]
        cutouts = [_close_up(self._photo(examples[index]), layout.cells([cue], index)) for cue, index in shown]
        if not cutouts:
            return {}
        cosines = self._embed(cutouts, "Naming the cues") @ self._vocabulary.T
        best = {cue: int(cosines[[owner == cue for owner, _ in shown]].mean(0).argmax()) for cue in patterns}
        return {cue: _vocabulary()[number] for cue, number in best.items()}

    @cached_property
    def _vocabulary(self) -> Tensor:
        return self._texts(_vocabulary())

    def _texts(self, names: Sequence[str]) -> Tensor:
        assert self.model.text is not None
        return F.normalize(self.model.text.head([f"a photo of {name}." for name in names]).weight.detach()).cpu()

    def _photo(self, example: Example) -> Image.Image:
        return self.preprocess.restore(example.read(self.preprocess).pixels)

    def _resized(self, photo: Image.Image) -> Tensor:
        """The whole photo as the model's input. The model's own preprocessing might crop it."""
        return self.model.preprocess.normalise(photo.resize(self.model.preprocess.size[::-1]))

    def _embed(self, photos: Sequence[Image.Image], title: str) -> Tensor:
        def read(pixels: Tensor) -> Tensor:
            with lowered(self.model.precision.product_dtype):
                return self.model.predict(pixels)

        examples = [Example(str(number), self._resized(photo)) for number, photo in enumerate(photos)]
        return F.normalize(collect(self.run, self.model, examples, 8, title, read).float())

    def _patch_embeddings(self, image: Tensor) -> Tensor:
        """Return (tokens, width). From the last block on, each token is treated as an image that has no other."""

        def one_by_one(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return with_stream_in(args, kwargs, stream_in(args, kwargs).transpose(0, 1))

        with Hooks() as hooks, torch.no_grad(), lowered(self.model.precision.product_dtype):
            hooks.before(self.model.blocks[-1], one_by_one)
            return F.normalize(self.model(image[None], all_tokens=True).float().cpu())


def _vocabulary() -> list[str]:
    names: list[str] = loads(files("vitscope.audits").joinpath("vocabulary.toml").read_text(encoding="utf-8"))["names"]
    return names


def _segments(tokens: Tokens, photo: Image.Image) -> Tensor:
    """Cut one image into `SEGMENTS` by its tokens and its colours. Return each cell's segment."""
    rows, columns = tokens.contrast.shape
    colours = torch.from_numpy(np.array(photo.resize((columns, rows), Image.Resampling.BOX)))
    parts = [part.float() - part.float().mean((0, 1)) for part in (tokens.early, tokens.late, colours)]
    scaled = [F.normalize(parts[0], dim=-1) * 0.6, F.normalize(parts[1], dim=-1), parts[2] / 160]
    points = F.normalize(with_neighbours(torch.cat(scaled, dim=-1), 0.6), dim=-1)
    centres = spherical_k_means(points.flatten(0, 1), SEGMENTS, torch.Generator().manual_seed(0))
    return (points @ centres.T).argmax(-1)


def is_backdrop(photo: Image.Image, cells: np.ndarray) -> bool:
    """Whether a segment lies along the image's edge, and is mostly of one exact colour."""
    if np.concatenate([cells[0], cells[-1], cells[:, 0], cells[:, -1]]).mean() < BACKDROP_EDGE:
        return False
    colours = np.array(photo.convert("RGB"), int)[np.array(_mask(photo, cells))]
    return bool((np.abs(colours - np.median(colours, axis=0)).max(1) <= SAME_COLOUR).mean() > 0.5)


def _mask(photo: Image.Image, cells: np.ndarray) -> Image.Image:
    return Image.fromarray(to_mask(cells, photo.size[::-1]).numpy())


def _alone(photo: Image.Image, cells: np.ndarray) -> Image.Image:
    """Return these cells in their place, on grey."""
    return Image.composite(photo, Image.new("RGB", photo.size, "grey"), _mask(photo, cells))


def _close_up(photo: Image.Image, cells: np.ndarray) -> Image.Image:
    """Return these cells on a grey square that just fits them."""
    cropped = _alone(photo, cells).crop(_mask(photo, cells).getbbox())
    square = Image.new("RGB", (max(cropped.size),) * 2, "grey")
    square.paste(cropped, ((square.width - cropped.width) // 2, (square.height - cropped.height) // 2))
    return square
