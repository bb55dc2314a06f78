"""`Outliner` shows what a drawing selects, before an audit is run with it."""

from vitscope.api.audit_models import load_audited, token_reader
from vitscope.api.models import ModelLike
from vitscope.audits.config import AuditConfig
from vitscope.audits.outlining import DrawingOutliner
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data


class Outliner(DrawingOutliner):
    """Shows what an audit would take for the subject or for a cue, if it were given a drawing.

    It remembers the images that it has seen, so that it answers quickly after each change to a drawing.

    Args:
        model: The model to audit.
        data: The images to audit, which hold those that were drawn on. If they have splits, the training split is used.
        cue_model: As in `audit`.

    Example:
        ```python
        outliner = vitscope.Outliner("probe/", "cells/train.csv")
        masks = outliner.masks("subject.json", ["cells/val/smooth/1.png"])
        ```
    """

    def __init__(
        self, model: ModelLike, data: DataLike, *, cue_model: ModelLike | None = AuditConfig.cue_model
    ) -> None:
        examples = read_data(data, split="train")
        super().__init__(token_reader(load_audited(model, examples), cue_model), examples)
