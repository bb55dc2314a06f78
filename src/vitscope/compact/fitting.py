"""A whole training run of a compact model, which resumes, and its test."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
import torch

from vitscope.compact.held_out import content_key
from vitscope.compact.recipe import Recipe
from vitscope.compact.scores import Scores, classification_scores
from vitscope.compact.splits import Splits, images_of
from vitscope.compact.stored import Compact
from vitscope.compact.training import CompactTrainer, TrainingSettings
from vitscope.data.example import Example
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.keys import digest
from vitscope.runs.run import Run
from vitscope.tracing.hooks import differentiable

VALIDATIONS = 10  # points on the validation curve
SCORING_BATCH = 4


def fit_and_test(run: Run, splits: Splits, settings: TrainingSettings) -> Compact:
    """A test file that cannot be read stops the run before it trains."""
    with run.bar("Checking the files", len(splits.test)) as advance:
        for example in splits.test:
            if isinstance(example.source, os.PathLike):
                images_of([example])
            advance(1)
    trained_on = [content_key(example) for example in splits.train]
    compact = fit(run, splits, settings)
    with run.bar("Testing", len(splits.test)) as advance:
        scores = score(compact, splits.test, advance)
    compact.details["test"] = {"images": len(splits.test), "metric": splits.classes.metric, **scores}
    compact.details["trained_on"] = trained_on
    return compact


def fit(run: Run, splits: Splits, settings: TrainingSettings) -> Compact:
    images = images_of(splits.train)
    labels = splits.classes.of(splits.train) if splits.taught is None else splits.taught
    settings, checkpoint = _resumable(run, settings, torch.from_numpy(images[..., ::8, ::8]), labels.tolist())
    recipe = settings.recipe
    with differentiable():
        trainer = CompactTrainer(images, labels, settings)
        if state := checkpoint.read():
            trainer.restore(state)
            run.say(f"Resumed after epoch {len(trainer.history)} of {recipe.epochs}.")
        compact, history = Compact(trainer.network, splits.classes), trainer.history
        validate_every = -(-recipe.epochs // VALIDATIONS)

        def status() -> str:
            return f"loss {history[-1]['loss']:.3f}, accuracy {history[-1]['accuracy']:.0%}"

        with run.bar("Training", recipe.epochs - len(history), status) as advance:
            while len(history) < recipe.epochs:
                trainer.epoch()
                if splits.validation and (recipe.epochs - len(history)) % validate_every == 0:
                    history[-1]["validation"] = score(compact, splits.validation)[splits.classes.metric]
                checkpoint.keep(trainer.state, now=len(history) == recipe.epochs)
                advance(1)
    compact.details = {
        "condition": settings.condition,
        "seed": settings.seed,
        "images": len(images),
        "recipe": asdict(recipe),
        "history": history,
    }
    return compact


def _resumable(run: Run, settings: TrainingSettings, *data: object) -> tuple[TrainingSettings, Checkpoint]:
    """A run that was begun with the first release's default recipe is finished with it."""

    def checkpoint_of(recipe: Recipe) -> Checkpoint:
        key = recipe.key.encode(), settings.condition, settings.seed, *data
        checkpoint = run.checkpoint(*key)
        run.adopt(f".checkpoint-{digest(*key)}.pt", checkpoint.path)
        return checkpoint

    former = settings.recipe.as_first_released()
    if former != settings.recipe and (checkpoint := checkpoint_of(former)).read():
        run.say("This run was begun with an earlier recipe, and keeps it. Train again for the present one.")
        return replace(settings, recipe=former), checkpoint
    return settings, checkpoint_of(settings.recipe)


def score(compact: Compact, examples: list[Example], advance: Callable[[int], None] | None = None) -> Scores:
    logits = []
    for start in range(0, len(examples), SCORING_BATCH):
        logits.append(compact(images_of(examples[start : start + SCORING_BATCH]))[0])
        if advance:
            advance(len(logits[-1]))
    return classification_scores(np.concatenate(logits), compact.classes.of(examples))
