"""See why a Vision Transformer decided what it did."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitscope.api.circuit import circuit
    from vitscope.api.compact_train import train_compact
    from vitscope.api.diagnose import diagnose
    from vitscope.api.edit import edit
    from vitscope.api.evaluate import evaluate
    from vitscope.api.explain import explain
    from vitscope.api.explanation import Explanation
    from vitscope.api.features import load_features, load_transcoder
    from vitscope.api.load import load
    from vitscope.api.methods import methods
    from vitscope.api.probe import fit_probe
    from vitscope.api.train_features import train_features
    from vitscope.api.train_transcoder import train_transcoder
    from vitscope.errors import InputError
    from vitscope.models.families import Family, register_family
    from vitscope.models.model import Model
    from vitscope.models.targets import Contrast
    from vitscope.rules.recipe import LRP

__version__ = "0.1.0"
__all__ = [
    "LRP",
    "Contrast",
    "Explanation",
    "Family",
    "InputError",
    "Model",
    "circuit",
    "diagnose",
    "edit",
    "evaluate",
    "explain",
    "fit_probe",
    "load",
    "load_features",
    "load_transcoder",
    "methods",
    "register_family",
    "train_compact",
    "train_features",
    "train_transcoder",
]  # fmt: skip

# Each name is imported on first use, so that `import vitscope` does not import torch.
_HOMES = {
    "LRP": "rules.recipe",
    "Contrast": "models.targets",
    "Explanation": "api.explanation",
    "Family": "models.families",
    "InputError": "errors",
    "Model": "models.model",
    "circuit": "api.circuit",
    "edit": "api.edit",
    "diagnose": "api.diagnose",
    "evaluate": "api.evaluate",
    "explain": "api.explain",
    "fit_probe": "api.probe",
    "load": "api.load",
    "load_features": "api.features",
    "train_features": "api.train_features",
    "load_transcoder": "api.features",
    "train_transcoder": "api.train_transcoder",
    "train_compact": "api.compact_train",
    "methods": "api.methods",
    "register_family": "models.families",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vitscope' has no attribute {name!r}")
    return getattr(import_module(f"vitscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
