"""What the commands that train sparse coders share: the images' split, their activations, and a run that resumes."""

import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from vitscope.api.features import one_size
from vitscope.api.load import ModelLike, announce, load, vision_only
from vitscope.api.passes import model_digest
from vitscope.data.checkpoints import Checkpoint
from vitscope.data.dataset import check_files, read_data
from vitscope.data.files import make_folder, remove_checkpoints, remove_temporaries
from vitscope.data.journal import digest
from vitscope.errors import InputError, check_counts
from vitscope.features.activations import Activations, Packed, Reader, Store, data_key
from vitscope.features.learner import Learner
from vitscope.features.trainer import BATCH, Feed, resume, train
from vitscope.models.layers import choose_layers
from vitscope.models.model import Model, differentiable
from vitscope.progress import progress_bar, say
from vitscope.team import Team, joined

HELD = 200  # at most this many images to choose k on, and as many again to report on
WORK = "vitscope-work"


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

    def usual_steps(self, passes: float = 5, batch: int = BATCH) -> int:
        """So many passes over the tokens, within limits."""
        tokens = len(self.fitting) * max(tokens for tokens, _ in self.source.shapes.values())
        return min(max(100 * round(passes * tokens / batch / 100), 300), 30_000)

    def sample(self, images: Sequence[int], count: int = 4096) -> dict[int, Tensor]:
        """For each layer, about `count` tokens, spread over these images."""
        found: dict[int, list[Tensor]] = {layer: [] for layer in self.source.layers}
        generator = torch.Generator().manual_seed(self.seed)
        for image in sorted(images):
            for layer, packed in self.source.read([image]).items():
                chosen = torch.randperm(packed.values.shape[1], generator=generator)[: count // len(images) + 1]
                found[layer].append(Packed(*(part[0, chosen] for part in packed)).unpack())
        return {layer: torch.cat(parts).to(self.source.model.device) for layer, parts in found.items()}

    def run(self, learners: Sequence[Learner], settings: Any, class_weight: int = 1) -> None:
        checkpoint = Checkpoint(self.work, digest(settings, self.seed))
        done, steps = resume(learners, checkpoint), learners[0].steps
        if len(set(self.team.gather(done))) > 1:
            raise InputError("The processes see different checkpoints. Give an --out that they all can reach.")
        if done and self.progress:
            say(f"Resumed at step {done} of {steps}.")

        def status() -> str:
            fvus = [learner.fvu for learner in learners]
            dead = fmean(learner.dead.float().mean().item() for learner in learners)
            span = " to ".join(dict.fromkeys(f"{fvu:.3f}" for fvu in (min(fvus), max(fvus))))
            return f"FVU {span}, {dead:.1%} dead"

        with progress_bar("Training", steps - done, self.progress, status) as advance:
            train(
                learners,
                Feed(self.source, self.fitting, self.seed, self.team, class_weight, learners[0].batch),
                checkpoint,
                advance,
            )
        for learner in learners:
            learner.coder.requires_grad_(False)


@contextmanager
def training(
    model: ModelLike, data: Any, out: Path | None, layers: Any, *, stream: bool, keep: bool, batch_size: int,
    limit: int | None, seed: int, progress: bool, reader: Reader = Model.streams,
    plan: Callable[[Activations], None] | None = None,
) -> Iterator[Training]:  # fmt: skip
    """The work folder is removed once the block has succeeded, and is otherwise left to resume from.

    `plan` sees the activations' shapes before any long work, and may refuse them.
    """
    examples = read_data(data, limit, seed, split="train")
    if len(examples) < 3:
        raise InputError(
            f"{len(examples)} images are too few to train on and hold some out. Give a few hundred or more."
        )
    check_counts(batch_size=batch_size)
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
        source = (Activations if stream else Store)(loaded, examples, chosen, batch_size, reader)
        if plan:
            plan(source)
        check_files(team.share(examples), loaded.preprocess, masks=False, progress=progress)
        key = digest(model_digest(loaded), loaded.preprocess, source.shapes, data_key(examples, loaded))
        work = make_folder(Path(out or temporary) / WORK / team.agree(key))
        if team.leads:
            remove_temporaries(work)
        if isinstance(source, Store):
            with progress_bar("Collecting activations", len(examples), progress) as advance:
                source.collect(work, team, advance)
        yield Training(source, order[2 * held :], order[:held], order[held : 2 * held], team, work, seed, progress)
        team.agree(None)
        if team.leads:
            remove_checkpoints(work)
        if team.leads and not keep:
            shutil.rmtree(work, ignore_errors=True)
            with suppress(OSError):  # unless it holds the work of other runs
                work.parent.rmdir()
