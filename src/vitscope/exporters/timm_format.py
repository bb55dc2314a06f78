"""timm: config.json and model.safetensors, which `timm.create_model("local-dir:PATH", pretrained=True)` opens."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vitscope.data.preprocess import Preprocess
from vitscope.errors import first_line
from vitscope.exporters.base import Reloaded, SourceModel, Unsupported, Weights, check_weights
from vitscope.exporters.classifier import PROBLEM_TYPES, as_library_model, with_classifier
from vitscope.exporters.timm_architectures import Architecture, architectures_of
from vitscope.exporters.timm_conversion import to_timm
from vitscope.runs.files import write_json
from vitscope.tracing.calling import library


class TimmExporter:
    loader = "timm.create_model('local-dir:' + {}, pretrained=True)"

    def __init__(self, source: SourceModel) -> None:
        self.source = source = as_library_model(source)
        self.preprocess = replace(source.preprocess, round_crop=True)
        self.data_config = _data_config(self.preprocess)
        failures = []
        for architecture, weights in self._candidates():
            try:
                self._use_architecture(architecture, weights)
                return
            except Unsupported as reason:
                failures.append(reason)
        raise failures[0] if failures else Unsupported("it was not built by name with timm.create_model")

    def _candidates(self) -> Iterator[tuple[Architecture, Weights]]:
        if library(self.source.network) == "timm":
            for architecture in architectures_of(self.source.network):
                yield architecture, self.source.network.state_dict()
        else:
            architecture, weights, self.source = to_timm(self.source)
            yield architecture, weights

    def _use_architecture(self, architecture: Architecture, weights: Weights) -> None:
        """Export as this architecture, or raise `Unsupported` if its weights do not match."""
        import timm

        self.architecture, self.model_args = architecture.name, architecture.args | {"img_size": self.preprocess.size}
        try:
            with torch.device("meta"):
                empty = timm.create_model(self.architecture, num_classes=self.num_classes, **self.model_args)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise Unsupported(f"timm cannot build {self.architecture} ({first_line(error)})") from error
        heads = empty.get_classifier()
        heads = heads if isinstance(heads, tuple) else (heads,)
        paths = [path for path, layer in empty.named_modules() if layer in heads]
        self.weights = with_classifier(weights, self.source, paths)
        check_weights(self.weights, empty.state_dict(), self.architecture)
        self.num_features = empty.num_features
        self.layers = {key: empty.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}

    @property
    def num_classes(self) -> int:
        return len(self.source.labels or ())

    def write(self, path: Path) -> None:
        weights = {name: weight.contiguous() for name, weight in self.weights.items()}
        save_file(weights, path / "model.safetensors", {"format": "pt"})
        config: dict[str, Any] = {
            "architecture": self.architecture,
            "num_classes": self.num_classes,
            "num_features": self.num_features,
            "model_args": self.model_args,
            "pretrained_cfg": {**self.data_config, **self.layers, "num_classes": self.num_classes},
        }
        if self.source.labels:
            config |= {"label_names": self.source.labels, "problem_type": PROBLEM_TYPES.get(self.source.link)}
        write_json(path / "config.json", config)

    def read(self, path: Path) -> Reloaded:
        import timm

        module = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        return Reloaded(module, transform, module.pretrained_cfg.get("label_names"))


def _data_config(preprocess: Preprocess) -> dict[str, Any]:
    if preprocess.fit not in ("squash", "cover") or preprocess.resample == "torch-nearest" or preprocess.bgr:
        raise Unsupported("timm's transforms cannot reproduce the way it resizes a photo")
    return {
        "input_size": preprocess.shape,
        "fixed_input_size": True,
        "interpolation": preprocess.resample,
        "crop_pct": _crop_pct(preprocess),
        "crop_mode": "squash" if preprocess.fit == "squash" else "center",
        "mean": preprocess.mean,
        "std": preprocess.std,
    }


def _crop_pct(preprocess: Preprocess) -> float:
    """timm resizes to floor(size / crop_pct), so the plain ratio may fall a pixel short."""
    ratio = min(size / resize for size, resize in zip(preprocess.size, preprocess.resize, strict=True))
    for digits in range(1, 9):
        share = math.floor(ratio * 10**digits) / 10**digits
        if share and tuple(math.floor(size / share) for size in preprocess.size) == preprocess.resize:
            return share
    raise Unsupported("timm's transforms can only crop the same share of the height and of the width")
