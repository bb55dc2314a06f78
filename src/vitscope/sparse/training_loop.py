"""The loop that feeds shuffled batches to one or more trainers, keeps a checkpoint, and resumes from it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from vitscope.errors import InputError
from vitscope.models.precision import lowered
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.run import Run
from vitscope.sparse.activations import Packed
from vitscope.sparse.base_trainer import Trainer
from vitscope.sparse.buffer import ActivationBuffer, TokenGroups
from vitscope.sparse.legacy_paths import legacy_checkpoint_name
from vitscope.sparse.training_data import TrainingData

# Everything that the trainers were made from. A checkpoint is filed under its repr, so it must stay the same from
# one version of vitscope to the next.
CheckpointKey = tuple[object, ...]


class Learner(Protocol):
    """A trainer, or several that take their steps together."""

    def train_on(self, batch: Mapping[int, Packed]) -> None: ...


class ClosingPhase(Protocol):
    """More work before each of the last steps. They are slower, so they have a progress bar of their own."""

    title: str
    first_step: int

    def prepare(self, step: int) -> None: ...


def run_trainers(
    data: TrainingData,
    trainers: Sequence[Trainer[Any]],
    key: CheckpointKey,
    class_weight: int = 1,
    groups: TokenGroups | None = None,
    closing: ClosingPhase | None = None,
    learners: Sequence[Learner] | None = None,
) -> None:
    """Run all trainers to their last step on the same batches. For `class_weight` and `groups`, see the buffer.

    The `learners` take the trainers' steps. By default each trainer takes its own.
    """
    run, checkpoint = data.run, _checkpoint(data, key)
    done, steps = _resume(run, trainers, checkpoint), trainers[0].steps
    buffer = ActivationBuffer(
        data.activations, data.train + data.views, data.seed, run.group, class_weight, trainers[0].batch, groups
    )
    batches = buffer.batches(done)

    def train(title: str, numbers: range, phase: ClosingPhase | None) -> None:
        with run.bar(title, len(numbers), lambda: _status(trainers)) as advance:
            for step, batch in zip(numbers, batches, strict=False):
                if phase:
                    phase.prepare(step)
                for learner in learners or trainers:
                    with lowered(data.model.precision.product_dtype):
                        learner.train_on(batch)
                if run.group.is_main:
                    checkpoint.keep(lambda: [trainer.state() for trainer in trainers], now=step + 1 == steps)
                advance(1)

    turn = max(closing.first_step, done) if closing else steps
    if done < turn:
        train("Training", range(done, turn), None)
    if closing and turn < steps:
        train(closing.title, range(turn, steps), closing)
    for trainer in trainers:
        trainer.coder.requires_grad_(False)


def _checkpoint(data: TrainingData, key: CheckpointKey) -> Checkpoint:
    run = data.run
    checkpoint = run.checkpoint(data.folder.name, key, data.seed)
    if run.folder and run.group.is_main:
        legacy = data.folder / legacy_checkpoint_name(key, data.seed)
        run.adopt(legacy.relative_to(run.folder), checkpoint.path)
    run.group.barrier()
    return checkpoint


def _resume(run: Run, trainers: Sequence[Trainer[Any]], checkpoint: Checkpoint) -> int:
    """Restore the trainers, and return the number of steps that are done."""
    if states := checkpoint.read():
        for trainer, state in zip(trainers, states, strict=True):
            trainer.restore(state)
    done = trainers[0].done
    if len(set(run.group.gather(done))) > 1:
        raise InputError("The processes see different checkpoints. Give an --out that all of them can reach.")
    if done:
        run.say(f"Resumed at step {done} of {trainers[0].steps}.")
    return done


def _status(trainers: Sequence[Trainer[Any]]) -> str:
    fvus = [trainer.fvu for trainer in trainers]
    dead = torch.cat([trainer.dead for trainer in trainers]).float().mean().item()
    span = " to ".join(dict.fromkeys(f"{fvu:.3f}" for fvu in (min(fvus), max(fvus))))
    return f"FVU {span}, {dead:.1%} dead"
