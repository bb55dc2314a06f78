"""See why a Vision Transformer decided what it did."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitscope.api.audit import audit as audit, load_audit as load_audit, repair as repair
    from vitscope.api.circuits import (
        circuit as circuit,
        edit as edit,
        evaluate_circuits as evaluate_circuits,
        find_shortcuts as find_shortcuts,
    )
    from vitscope.api.compact import (
        export_compact as export_compact,
        study_compact as study_compact,
        train_compact as train_compact,
        verify_compact as verify_compact,
    )
    from vitscope.api.compact_predict import predict_compact as predict_compact
    from vitscope.api.compare import compare as compare, compare_models as compare_models
    from vitscope.api.dictionaries import load_features as load_features, load_transcoder as load_transcoder
    from vitscope.api.evaluate import diagnose as diagnose, evaluate as evaluate
    from vitscope.api.explain import explain as explain, methods as methods
    from vitscope.api.export import export as export
    from vitscope.api.features import (
        build_atlas as build_atlas,
        export_features as export_features,
        find_detectors as find_detectors,
        import_features as import_features,
        rename_features as rename_features,
        sweep_features as sweep_features,
        train_features as train_features,
    )
    from vitscope.api.models import load as load
    from vitscope.api.occlude import occlude as occlude
    from vitscope.api.probe import fit_probe as fit_probe
    from vitscope.api.sample_data import sample_data as sample_data
    from vitscope.api.transcoders import (
        evaluate_transcoder as evaluate_transcoder,
        inspect_transcoder as inspect_transcoder,
        replace_mlps as replace_mlps,
        train_transcoder as train_transcoder,
    )
    from vitscope.app.serving import serve as serve
    from vitscope.audits.audit_result import Audit as Audit
    from vitscope.data.source import Data as Data
    from vitscope.errors import InputError as InputError
    from vitscope.explanations.explanation import Explanation as Explanation
    from vitscope.models.model import Model as Model
    from vitscope.rules.recipe import LRP as LRP
    from vitscope.targets.dense import Detection as Detection, InRegion as InRegion
    from vitscope.targets.resolving import Contrast as Contrast
    from vitscope.targets.similarity import Similar as Similar
    from vitscope.tracing.families import Family as Family, register_family as register_family

__version__ = "0.1.0"

# Each name is imported on first use, so that `import vitscope` does not import torch.
_NAMES = {
    "rules.recipe": ["LRP"],
    "models.targets": ["Contrast"],
    "models.similarity": ["Similar"],
    "models.dense_targets": ["InRegion", "Detection"],
    "models.families": ["Family", "register_family"],
    "data.source": ["Data"],
    "errors": ["InputError"],
    "models.model": ["Model"],
    "api.models": ["load"],
    "api.probe": ["fit_probe"],
    "api.dictionaries": ["load_features", "load_transcoder"],
    "api.sample_data": ["sample_data"],
    "report.explanation": ["Explanation"],
    "api.explain": ["explain", "methods"],
    "api.occlude": ["occlude"],
    "app.serving": ["serve"],
    "api.evaluate": ["evaluate", "diagnose"],
    "report.audit": ["Audit"],
    "api.audit": ["audit", "load_audit", "repair"],
    "api.export": ["export"],
    "api.features": [
        "train_features",
        "sweep_features",
        "build_atlas",
        "rename_features",
        "find_detectors",
        "import_features",
        "export_features",
    ],
    "api.circuits": ["circuit", "evaluate_circuits", "find_shortcuts", "edit"],
    "api.compare": ["compare", "compare_models"],
    "api.transcoders": ["train_transcoder", "evaluate_transcoder", "inspect_transcoder", "replace_mlps"],
    "api.compact": ["train_compact", "export_compact", "verify_compact", "study_compact"],
    "api.compact_predict": ["predict_compact"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "api":
        return import_module("vitscope.api")
    if name not in _HOMES:
        raise AttributeError(f"module 'vitscope' has no attribute {name!r}")
    return getattr(import_module(f"vitscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
