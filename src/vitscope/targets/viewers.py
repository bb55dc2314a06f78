"""The `Viewer` for each kind of model."""

from vitscope.models.model import Model, OutputKind
from vitscope.targets.answer_views import AnswerViewer
from vitscope.targets.views import Viewer

VIEWERS: dict[OutputKind, type[Viewer]] = {"scores": Viewer, "answer": AnswerViewer}


def viewer_of(model: Model) -> Viewer:
    return VIEWERS[model.output_kind](model)
