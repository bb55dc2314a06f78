"""`Swaps` gives an audit's swapped images to the user's own training."""

import os
from collections.abc import Callable
from typing import Any

from PIL import Image

from vitscope.api.audit import load_audit
from vitscope.audits.audit_result import Audit
from vitscope.audits.config import CueIds, RepairConfig
from vitscope.audits.cue_selection import select_cues
from vitscope.audits.swap_dataset import SwapDataset


class Swaps(SwapDataset):
    """A torch `Dataset` of an audit's images, in which some cues come from a new random donor at every access.

    Train on it, and the model cannot learn the class from those cues: each class is as likely to be the donor's, the
    image's own included. An item is the preprocessed image and its target: the index of its class, a tensor with 0 or 1
    for each of `labels`, or the value of a regression. The draws follow torch's random generator, so they differ
    between epochs and between a DataLoader's workers.

    Args:
        audit: The result of `audit`, or its folder.
        ignore: The cues to swap, as a list or as "C3,C7". By default, those that the audit ticked.
        keep: Instead of `ignore`, the cues that should matter. Everything else is swapped.
        transform: Your own preprocessing. It gets a PIL image of the model's input size.

    Attributes:
        labels: The name of each class, or of each audited label.
        outputs: The model's output for each of `labels`. With several labels, the targets match `logits[:, outputs]`.

    Example:
        ```python
        from torch.utils.data import DataLoader

        audit = vitscope.audit("probe/", "cells/train.csv")
        for images, classes in DataLoader(vitscope.Swaps(audit, ignore=["C0", "C1"]), batch_size=16, shuffle=True):
            print(images.shape, classes)
        ```
    """

    def __init__(
        self,
        audit: Audit | str | os.PathLike[str],
        *,
        ignore: CueIds = RepairConfig.ignore,
        keep: CueIds = RepairConfig.keep,
        transform: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        config = RepairConfig(ignore=ignore, keep=keep)
        if isinstance(audit, Audit):  # its model may be in training by now, and the swaps do not need it
            audit._basis.check_images(audit._findings.survey)
        else:
            audit = load_audit(audit)
        choice = select_cues(audit._findings, config)
        super().__init__(choice.survey, choice.patterns, transform)
