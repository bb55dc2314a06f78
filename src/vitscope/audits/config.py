"""The options of `audit`, `repair` and `compare`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vitscope.data.comma_lists import parse_names
from vitscope.errors import InputError
from vitscope.runs.config import BatchConfig, SampleConfig, option

SUBJECT_MODEL = "google/siglip2-base-patch16-224"
DRAWING_SUFFIX = ".json"

CueIds = str | Iterable[str] | None  # a list of ids, or one string such as "C3,C7"
_Model = Any  # anything that `load` takes; naming that type here would import torch
_REPEATABLE = list[str] | None
_SUBJECT_MODEL_HELP = "The image-text model that looks for what you put in words."


@dataclass(frozen=True, kw_only=True)
class AuditConfig(SampleConfig):
    subject: str | os.PathLike[str] | None = option(
        None,
        "What the images show: words such as 'a bird', for which an image-text model outlines it and names the cues, "
        "or a drawing from the workbench, such as subject.json.",
        flag_type=str | None,
    )
    cue: Any = option(
        None,
        "A cue of your own to test: words such as 'a ruler', a folder of masks, a box such as 0,0,0.2,0.1, or a "
        "drawing from the workbench. May be repeated.",
        flag_type=_REPEATABLE,
    )
    effort: int = option(1, "Spend up to this many times as many swaps, and test more cues.", minimum=1)
    classes: Sequence[int | str] | None = option(
        None,
        "Audit only these classes, such as cat,dog. Give two or more, or any labels of a multi-label head.",
        flag_type=_REPEATABLE,
        parse=parse_names,
    )
    cue_model: _Model = option(
        None,
        "The ViT whose patch tokens are searched for cues, or 'self' for the audited model. Default: DINOv2-S, unless "
        "the audited model is a full-depth DINO or is much smaller.",
        flag_type=str | None,
    )
    subject_model: _Model = option(SUBJECT_MODEL, _SUBJECT_MODEL_HELP, flag_type=str)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_subject(self.subject_words)

    @property
    def subject_drawing(self) -> str | None:
        """The absolute path of the drawing, if the subject is one."""
        return os.path.abspath(os.path.expanduser(self.subject)) if self.subject and is_drawing(self.subject) else None

    @property
    def subject_words(self) -> str | None:
        return None if self.subject is None or self.subject_drawing else str(self.subject)


@dataclass(frozen=True, kw_only=True)
class RepairConfig(BatchConfig):
    ignore: CueIds = option(
        None,
        "The cues that the model should ignore, such as C3,C7. Default: those that the audit ticked.",
        flag_type=_REPEATABLE,
    )
    keep: CueIds = option(
        None,
        "Instead of --ignore: the cues that should matter, such as C0,C2. Everything else is swapped.",
        flag_type=_REPEATABLE,
    )
    subject: str | None = option(
        None, "Instead of --ignore: what should matter, such as 'a bird'. Everything else is swapped."
    )
    subject_model: _Model = option(SUBJECT_MODEL, _SUBJECT_MODEL_HELP, flag_type=str)
    blocks: int = option(
        0, "Also fine-tune this many of the last blocks, and keep them if they beat the new head alone.", minimum=0
    )
    seed: int = option(0, "The seed for choosing the held-out images and the donor images.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [f"--{name}" for name in ("ignore", "keep", "subject") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each choose what to swap. Give only one of them.")
        if self.subject and is_drawing(self.subject):
            raise InputError(f"repair takes the subject in words. Audit again with --subject {self.subject}.")
        _check_subject(self.subject)


@dataclass(frozen=True, kw_only=True)
class CompareConfig(SampleConfig):
    """The fields declared here are not flags. `compare_models` sets them.

    Attributes:
        target: The class whose real images are ranked against the cue-only images.
        scores_only: Require labels, make no heatmaps, and save report.json in place of the page.
    """

    target: int | str | None = None
    scores_only: bool = False


def check_takes_cues_over(config: AuditConfig) -> None:
    """Raise for an option that has no effect on an audit that is made `like` an earlier one."""
    for name in ("subject", "cue", "cue_model"):
        if getattr(config, name) is not None:
            raise InputError(
                f"--like takes the cues and the subject from the earlier audit. Leave out --{name.replace('_', '-')}."
            )


def is_drawing(given: object) -> bool:
    """Whether a subject or a cue names the file of a drawing."""
    return isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(DRAWING_SUFFIX)


def _check_subject(subject: str | None) -> None:
    if subject is not None and os.path.isabs(subject):
        raise InputError(f"The subject {subject} is neither words nor a drawing. Give masks in a table's mask column.")
    if subject is not None and not subject.strip():
        raise InputError("The subject is empty. Say what the images show, as in --subject 'a bird'.")
