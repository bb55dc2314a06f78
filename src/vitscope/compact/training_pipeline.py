"""A complete training run of a compact model, which can be resumed, and its test."""

import math
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch

from vitscope.compact.held_out import content_key
from vitscope.compact.leaks import without_leaks
from vitscope.compact.scores import Scores, classification_scores
from vitscope.compact.splits import Splits, images_of
from vitscope.compact.stored import Compact
from vitscope.compact.trainer import CompactTrainer, TrainingJob
from vitscope.data.example import Example
from vitscope.runs.run import Run
from vitscope.tracing.hooks import differentiable

VALIDATIONS = 10  # points on the validation curve
SCORING_BATCH = 4


def train_and_test(run: Run, splits: Splits, job: TrainingJob) -> Compact:
    """Train, and store the test scores in the model's details. An unreadable test file stops the run at its start."""
    splits = without_leaks(splits, run.progress)
    trained_on = [content_key(example) for example in splits.train]
    compact = train(run, splits, job)
    with run.bar("Testing", len(splits.test)) as advance:
        scores = score(compact, splits.test, advance)
    counts = {"images": len(splits.test), "leaks": splits.leaks, "alike": list(splits.alike)}
    compact.details["test"] = {**counts, "metric": splits.classes.metric, **scores}
    compact.details["trained_on"] = trained_on
    return compact


def train(run: Run, splits: Splits, job: TrainingJob) -> Compact:
    """Train from the start, or from the run's checkpoint if it has one."""
    recipe, images = job.recipe, images_of(splits.train)
    labels = splits.classes.indices(splits.train) if splits.soft_labels is None else splits.soft_labels
    thumbnails = torch.from_numpy(images[..., ::8, ::8])
    checkpoint = run.checkpoint(recipe.key.encode(), job.condition, job.seed, thumbnails, labels.tolist())
    with differentiable():
        trainer = CompactTrainer(images, labels, job)
        if state := checkpoint.read():
            trainer.restore(state)
            run.say(f"Resumed after epoch {len(trainer.history)} of {recipe.epochs}.")
        compact, history = Compact(trainer.network, splits.classes), trainer.history
        validate_every = math.ceil(recipe.epochs / VALIDATIONS)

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
        "condition": job.condition,
        "seed": job.seed,
        "images": len(images),
        "recipe": asdict(recipe),
        "history": history,
    }
    return compact


def score(compact: Compact, examples: list[Example], advance: Callable[[int], None] | None = None) -> Scores:
    logits = []
    for start in range(0, len(examples), SCORING_BATCH):
        batch = examples[start : start + SCORING_BATCH]
        logits.append(compact(images_of(batch))[0])
        if advance:
            advance(len(batch))
    return classification_scores(np.concatenate(logits), compact.classes.indices(examples))
