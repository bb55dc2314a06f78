"""What the page needs to know to lay itself out."""

from vitscope.api.explain import methods
from vitscope.app.jobs import Reply
from vitscope.app.saved import PAGES
from vitscope.app.workbench import MAIN, Workbench
from vitscope.attribution.measured import can_measure
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT
from vitscope.data.images import MAX_DOWNLOAD
from vitscope.data.synsets import short
from vitscope.drawing.pages import short_path
from vitscope.exporters.config import FORMATS
from vitscope.features.collection import Features
from vitscope.metrics.hiding import ranks_classes
from vitscope.models.model import Model
from vitscope.sparse.ids import FeatureId


def describe(bench: Workbench) -> Reply:
    return {
        "revision": bench.revision,
        "models": [_model(key, bench.title_of(key), model) for key, model in list(bench.models.items())],
        "first_image": bench.predictions.key(0),
        "layers": list(bench.features or ()),
        "has_one_grid": not bench.model(MAIN).structure.family.windowed,
        "feature_methods": _feature_methods(bench),
        "max_upload": MAX_DOWNLOAD,
        "can_edit": isinstance(bench.features, Features),
        "can_audit": bench.can_audit,
        "has_test": bench.test is not None,
        "audits": _audits(bench),
        "formats": FORMATS,
        "out": short_path(bench.out),
        "saved": [
            {"name": name, "pages": PAGES.get(saved.kind, {}), "outcome": saved.reply.get("outcome")}
            | saved.model_dump(include={"kind", "title", "link", "made"})
            for name, saved in bench.memory.items()
        ],
    }


def _audits(bench: Workbench) -> list[Reply]:
    """The first is the default: the one that the server was started with, or else the newest of its data."""
    saved = [(name, each) for name, each in bench.memory.items() if each.kind == "audit"]
    saved.sort(key=lambda entry: (entry[1].reply["data"] != bench.data_key, -entry[1].made))
    given = [{"name": bench.given_audit, "title": "The audit that you gave"}] if bench.given_audit else []
    return given + [{"name": name, "title": each.title} for name, each in saved]


def _feature_methods(bench: Workbench) -> list[str]:
    if bench.features is None:
        return []
    return _methods_of(bench.features.as_model(bench.model(MAIN), [FeatureId(min(bench.features), 0)]))


def _methods_of(model: Model) -> list[str]:
    return [method.name for method in methods(model) if method.why_not is None]


def _model(key: str, title: str, model: Model) -> Reply:
    usable = _methods_of(model)
    return {
        "key": key,
        "name": title,
        "methods": usable,
        "default_method": DEFAULT,
        "preview_method": CONTRASTIVE if CONTRASTIVE in usable and can_measure(model) else None,
        "labels": [short(label) for label in model.labels or ()],
        "has_classes": ranks_classes(model),
        "needs_prompt": model.output_kind == "answer",
        "needs_text": model.text is not None and model.labels is None,
    }
