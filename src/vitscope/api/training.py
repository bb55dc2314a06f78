"""What `train_features` and `sweep_features` share: the images' split, their activations, and a run that resumes."""

import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from vitscope.api.features import one_size
from vitscope.api.judging import model_digest
from vitscope.api.load import ModelLike, announce, load, vision_only
from vitscope.data.dataset import check_files, read_data
from vitscope.data.files import make_folder
from vitscope.data.journal import digest
from vitscope.errors import InputError
from vitscope.features.activations import Activations, Store, data_key
from vitscope.features.autoencoder import standardise
from vitscope.features.learner import Learner
from vitscope.features.trainer import BATCH, Feed, resume, train
from vitscope.models.model import Model, differentiable
from vitscope.progress import progress_bar, say
from vitscope.team import Team, joined

HELD = 200  # at most this many images to choose k on, and as many again to report on
WORK = "vitscope-work"


def choose_layers(model: Model, layers: str | int | Sequence[int] | None) -> list[int]:
    """From a number, a list, or text such as "2,6,10" or "8-11". None is every block."""
    count = len(model.blocks)
    if layers is None or layers == "all":
        return list(range(count))
    chosen: list[Any] = []
    for part in layers.split(",") if isinstance(layers, str) else [layers] if isinstance(layers, int) else layers:
        ends = str(part).strip().split("-")
        known = len(ends) < 3 and all(end.isdecimal() and int(end) < count for end in ends)
        if not known or int(ends[0]) > int(ends[-1]):
            raise InputError(
                f"{model.name} has no block {part}. Give layers from 0 to {count - 1}, as in 0,{count - 1}."
            )
        chosen += range(int(ends[0]), int(ends[-1]) + 1)
    if not chosen:
        raise InputError("The list of layers is empty. Name at least one.")
    return sorted(set(chosen))


@dataclass
class Training:
    source: Activations
    fitting: list[int]
    tuning: list[int]
    held_out: list[int]
    team: Team
    work: Path
    seed: int
    progress: bool

    def usual_steps(self) -> int:
        """Five passes over the tokens, within limits."""
        tokens = len(self.fitting) * max(tokens for tokens, _ in self.source.shapes.values())
        return min(max(100 * round(5 * tokens / BATCH / 100), 300), 30_000)

    def sample(self, images: Sequence[int], count: int = 4096) -> dict[int, Tensor]:
        """For each layer, about `count` standardised tokens, spread over these images."""
        found: dict[int, list[Tensor]] = {layer: [] for layer in self.source.layers}
        generator = torch.Generator().manual_seed(self.seed)
        for image in sorted(images):
            for layer, packed in self.source.read([image]).items():
                tokens = packed.unpack()[0]
                found[layer].append(
                    tokens[torch.randperm(len(tokens), generator=generator)[: count // len(images) + 1]]
                )
        return {
            layer: standardise(torch.cat(parts).to(self.source.model.device)).tokens for layer, parts in found.items()
        }

    def run(self, learners: Sequence[tuple[int, Learner]], settings: Any) -> None:
        checkpoint = self.work / f"checkpoint-{digest(settings, self.seed)}.pt"
        done, steps = resume(learners, checkpoint), learners[0][1].steps
        if len(set(self.team.gather(done))) > 1:
            raise InputError("The processes see different checkpoints. Give an --out that they all can reach.")
        if done and self.progress:
            say(f"Resumed at step {done} of {steps}.")

        def status() -> str:
            fvus = [learner.fvu for _, learner in learners]
            dead = fmean(learner.dead.float().mean().item() for _, learner in learners)
            return f"FVU {min(fvus):.3f} to {max(fvus):.3f}, {dead:.1%} dead"

        with progress_bar("Training", steps - done, self.progress, status) as advance:
            train(learners, Feed(self.source, self.fitting, self.seed, self.team), checkpoint, advance)
        for _, learner in learners:
            learner.coder.requires_grad_(False)


@contextmanager
def training(
    model: ModelLike, data: Any, out: Path | None, layers: Any, *, stream: bool, keep: bool, batch_size: int,
    limit: int | None, seed: int, progress: bool,
) -> Iterator[Training]:  # fmt: skip
    """The work folder is removed once the block has succeeded, and is otherwise left to resume from."""
    examples = read_data(data, limit, seed, split="train")
    if len(examples) < 3:
        raise InputError(
            f"{len(examples)} images are too few to train on and hold some out. Give a few hundred or more."
        )
    if batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give 1 or more.")
    loaded = one_size(vision_only(load(model)))
    chosen = choose_layers(loaded, layers)
    order = random.Random(seed).sample(range(len(examples)), len(examples))
    held = min(max(len(examples) // 10, 1), HELD)
    with joined(loaded.device) as team, TemporaryDirectory() as temporary, differentiable():
        if out is None and team.size > 1:
            raise InputError("Several processes need a folder that they all can reach. Give out=.")
        progress = progress and team.leads
        if progress:
            announce(loaded)
        check_files(team.share(examples), loaded.preprocess, masks=False, progress=progress)
        key = digest(model_digest(loaded), loaded.preprocess, chosen, data_key(examples, loaded))
        work = make_folder(Path(out or temporary) / WORK / team.agree(key))
        source = (Activations if stream else Store)(loaded, examples, chosen, batch_size)
        if isinstance(source, Store):
            with progress_bar("Collecting activations", len(examples), progress) as advance:
                source.collect(work, team, advance)
        yield Training(source, order[2 * held :], order[:held], order[held : 2 * held], team, work, seed, progress)
        team.agree(None)
        if team.leads and not keep:
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):  # unless it holds the work of other runs
                work.parent.rmdir()
