"""What the commands that train sparse coders share: the images' split, their activations, and a loop that resumes."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.errors import InputError, check_counts
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.layers import choose_layers
from vitscope.models.model import Model
from vitscope.models.passes import data_key
from vitscope.models.precision import lowered
from vitscope.models.requirements import require_token_access
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.keys import digest
from vitscope.runs.run import WORK, Run
from vitscope.sparse.activations import Activations, Packed, Reader, Store
from vitscope.sparse.buffer import ActivationBuffer, Runs
from vitscope.sparse.trainer import BATCH, Trainer

HELD = 200  # at most this many images to choose k on, and as many again to report on


@dataclass
class Training:
    """Made by `training`.

    fitting, tuning, held_out:  the numbers of the images to learn from, to choose settings on, and to report on.
    scratch:                    the folder of the stored activations. Its name stands for the model and the images.
    """

    run: Run
    source: Activations
    fitting: list[int]
    tuning: list[int]
    held_out: list[int]
    scratch: Path
    seed: int

    def usual_steps(self, passes: float = 5, batch: int = BATCH) -> int:
        """So many passes over the tokens, within limits."""
        tokens = len(self.fitting) * max(tokens for tokens, _ in self.source.shapes.values())
        return min(max(100 * round(passes * tokens / batch / 100), 300), 30_000)

    def sample(self, images: Sequence[int], count: int = 4096) -> dict[int, Tensor]:
        """For each layer, about `count` tokens, spread over these images."""
        tokens: dict[int, list[Tensor]] = {layer: [] for layer in self.source.layers}
        generator = torch.Generator().manual_seed(self.seed)
        for image in sorted(images):
            for layer, packed in self.source.read([image]).items():
                chosen = torch.randperm(packed.values.shape[1], generator=generator)[: count // len(images) + 1]
                tokens[layer].append(Packed(*(part[0, chosen] for part in packed)).unpack())
        return {layer: torch.cat(parts).to(self.source.model.device) for layer, parts in tokens.items()}

    def fit(
        self, trainers: Sequence[Trainer[Any]], settings: Any, class_weight: int = 1, runs: Runs | None = None
    ) -> None:
        """Run each trainer to its last step, from the checkpoint if there is one.

        settings:      all that the trainers were made from. A checkpoint is resumed only under the same.
        class_weight:  how many times the class token of each image is served.
        runs:          serve the tokens by image.
        """
        run, checkpoint = self.run, self._checkpoint(settings)
        done, steps = self._resume(trainers, checkpoint), trainers[0].steps
        buffer = ActivationBuffer(
            self.source, self.fitting, self.seed, run.group, class_weight, trainers[0].batch, runs
        )
        with run.bar("Training", steps - done, lambda: _status(trainers)) as advance:
            for step, batch in zip(range(done, steps), buffer.batches(done), strict=False):
                for trainer in trainers:
                    with lowered(self.source.model.precision.product_dtype):
                        trainer.step(trainer.read(batch))
                if run.group.is_main:
                    checkpoint.keep(lambda: [trainer.state() for trainer in trainers], now=step + 1 == steps)
                advance(1)
        for trainer in trainers:
            trainer.coder.requires_grad_(False)

    def has_begun(self, settings: Any) -> bool:
        """Whether there is a checkpoint for `fit` with these settings."""
        path = self._checkpoint(settings).path
        return path is not None and path.exists()

    def _checkpoint(self, settings: Any) -> Checkpoint:
        run = self.run
        checkpoint = run.checkpoint(self.scratch.name, settings, self.seed)
        if run.folder and run.group.is_main:  # the first release kept it among the activations
            formerly = self.scratch / f".checkpoint-{digest(settings, self.seed)}.pt"
            run.adopt(formerly.relative_to(run.folder), checkpoint.path)
        run.group.barrier()
        return checkpoint

    def _resume(self, trainers: Sequence[Trainer[Any]], checkpoint: Checkpoint) -> int:
        """Restore the trainers, and return the number of steps that are done."""
        if states := checkpoint.read():
            for trainer, state in zip(trainers, states, strict=True):
                trainer.restore(state)
        done = trainers[0].done
        if len(set(self.run.group.gather(done))) > 1:
            raise InputError("The processes see different checkpoints. Give an --out that they all can reach.")
        if done:
            self.run.say(f"Resumed at step {done} of {trainers[0].steps}.")
        return done


def training(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    layers: Any,
    *,
    stream: bool,
    keep: bool,
    batch_size: int,
    seed: int,
    reader: Reader = Model.hidden_states,
    plan: Callable[[Activations], None] | None = None,
) -> Training:
    """Split the images and collect their activations. Make and fit the coders inside `differentiable()`.

    stream:  store no activations, and run the model again on each pass.
    keep:    leave the stored activations for a later run.
    plan:    sees the activations' shapes before any long work, and may refuse them.
    """
    if len(examples) < 3:
        raise InputError(
            f"{len(examples)} images are too few to train on and hold some out. Give a few hundred or more."
        )
    check_counts(batch_size=batch_size)
    model = with_fixed_size(require_token_access(model))
    chosen = choose_layers(model, layers)
    if run.progress:
        model.announce()
    source = (Activations if stream else Store)(model, examples, chosen, batch_size, reader)
    if plan:
        plan(source)
    check_files(run.group.share(examples), model.preprocess, masks=False, progress=run.progress)

    scratch = _activations_folder(run, source, keep)
    if isinstance(source, Store):
        with run.bar("Collecting activations", len(examples)) as advance:
            source.collect(scratch, run.group, advance)

    order = random.Random(seed).sample(range(len(examples)), len(examples))
    held = min(max(len(examples) // 10, 1), HELD)
    return Training(run, source, order[2 * held :], order[:held], order[held : 2 * held], scratch, seed)


def _activations_folder(run: Run, source: Activations, keep: bool) -> Path:
    """Kept activations lie beside the run's own work, so that they outlast runs on other layers or images."""
    if run.folder is None:
        return run.scratch()
    model = source.model
    images_key = data_key(source.examples, model)
    key = model.fingerprint(), source.shapes, images_key
    kept = f"{WORK}/{run.group.broadcast(digest(*key))}"
    unfinished = f"{WORK}/{first_release_key(model, source.shapes, images_key)}"
    scratch = run.scratch(*key, formerly=kept if (run.folder / kept).is_dir() else unfinished)
    if not keep:
        return scratch
    if run.group.is_main:
        run.adopt(scratch.relative_to(run.folder), run.folder / kept)
    run.group.barrier()
    return run.folder / kept


def first_release_key(model: Model, shapes: dict[int, torch.Size], images_key: str) -> str:
    """The name under which the first release left an unfinished run's activations. It must never change."""
    parameters = (*model.module.parameters(), *(model.head.parameters() if model.head and not model.text else ()))
    model_key = digest(
        *filter(None, [model.provenance.change]),
        model.labels,
        str(model.preprocess),
        model.dtype,
        *(parameter.flatten()[:: max(parameter.numel() // 61, 1)] for parameter in parameters),
        *getattr(model.head, "prompts", ()),
    )
    fields = "size", "resize", "fit", "resample", "mean", "std", "patch", "round_crop", "origin"
    preprocess = ", ".join(f"{name}={getattr(model.preprocess, name)!r}" for name in fields)
    return digest(model_key, f"Preprocess({preprocess})".encode(), shapes, images_key)


def _status(trainers: Sequence[Trainer[Any]]) -> str:
    fvus = [trainer.fvu for trainer in trainers]
    dead = fmean(trainer.dead.float().mean().item() for trainer in trainers)
    span = " to ".join(dict.fromkeys(f"{fvu:.3f}" for fvu in (min(fvus), max(fvus))))
    return f"FVU {span}, {dead:.1%} dead"
