"""An audit's images with freshly swapped cues, for a user's own training loop."""

import random
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from vitscope.audits.cue_maps import SCENE, Pattern
from vitscope.audits.survey import Survey
from vitscope.audits.swaps import Pair
from vitscope.audits.tasks.several_labels import SeveralLabels
from vitscope.audits.training_set import TRIMMED, draw_donors


class SwapDataset(Dataset[tuple[Any, int | Tensor]]):
    """It holds no model, so it is cheap to send to a DataLoader's workers."""

    def __init__(
        self, survey: Survey, patterns: Collection[Pattern], transform: Callable[[Image.Image], Any] | None
    ) -> None:
        task = survey.task
        self.labels = list(task.labels if isinstance(task, SeveralLabels) else survey.model.labels or [])
        self.outputs = list(task.outputs if isinstance(task, SeveralLabels) else range(len(self.labels)))
        # A copy: sending a tensor to a worker frees its memory, and arrays of the classes are views of the audit's.
        self._targets = (survey.targets if task.kind == "one class" else survey.targets.float()).clone()
        self._swapper, self._preprocess = survey.swapper(patterns), survey.model.preprocess
        self._classes, self._transform, self._trims = survey.classes.numpy(), transform, SCENE in patterns

    def __len__(self) -> int:
        return len(self._classes)

    def __getitem__(self, index: int) -> tuple[Any, int | Tensor]:
        everyone, rng = np.arange(len(self)), random.Random(int(torch.randint(2**62, ())))
        image = int(everyone[index])
        donors = draw_donors(self._swapper, image, everyone, self._classes, rng)
        assert donors is not None
        pair = Pair.of(image, *donors, trimmed=self._trims and rng.random() < TRIMMED)
        is_own_class = rng.randrange(len(np.unique(self._classes))) == 0
        pixels = self._swapper.pixels(pair.control if is_own_class else pair.swap)
        item = self._transform(self._preprocess.restore(pixels)) if self._transform else pixels
        target = self._targets[image]
        return item, target if target.is_floating_point() else int(target)
