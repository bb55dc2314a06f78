"""transformers: a folder for `AutoModelForImageClassification`, `AutoImageProcessor` and `pipeline`.

A model is exported as its family's own class if that gives the same outputs, and otherwise as the timm wrapper.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscope.data.preprocess import Preprocess, as_size
from vitscope.exporters.base import Exporter, Reloaded, SourceModel, Unsupported, Weights, check_weights
from vitscope.exporters.classifier import PROBLEM_TYPES, as_library_model, with_classifier
from vitscope.exporters.timm_format import TimmExporter
from vitscope.models.hub import quiet_transformers
from vitscope.tracing.calling import call_module, library

# The classifiers that read the same features as a probe does. Those of CLIP and SigLIP average the patches instead.
CLASSIFIERS = {
    "vit": "ViTForImageClassification",
    "deit": "DeiTForImageClassification",
    "beit": "BeitForImageClassification",
    "dinov2": "Dinov2ForImageClassification",
    "dinov2_with_registers": "Dinov2WithRegistersForImageClassification",
    "swin": "SwinForImageClassification",
    "swinv2": "Swinv2ForImageClassification",
}
_OPTIONAL = "pooler.dense.weight", "pooler.dense.bias", "embeddings.mask_token"  # unused, and not in every class


def transformers_exporter(source: SourceModel) -> Exporter:
    source = as_library_model(source)
    if library(source.network) != "transformers":
        return TimmWrapperExporter(source)
    try:
        return TransformersExporter(source)
    except Unsupported:
        with suppress(Unsupported):
            return TimmWrapperExporter(source)
        raise


class TransformersExporter:
    def __init__(self, source: SourceModel) -> None:
        import transformers

        self.source, self.preprocess = source, replace(source.preprocess, round_crop=False)
        self.loader = f"transformers.{_auto_class(source)}.from_pretrained({{}})"
        network, config = source.network, _config(source)
        self.processor = _processor(self.preprocess, config.model_type)
        kind = next(kind for kind in type(network).__mro__ if kind.__module__.startswith("transformers."))
        gains_classifier = source.head is not None and "ForImageClassification" not in kind.__name__
        if gains_classifier:
            if config.model_type not in CLASSIFIERS:
                raise Unsupported(f"transformers has no classifier that reads the features of a {kind.__name__}")
            kind = getattr(transformers, CLASSIFIERS[config.model_type])
        weights = _at_input_size(network, config, self.preprocess)
        with torch.device("meta"), quiet_transformers():
            self.empty, self.architecture = kind(config), kind.__name__
        if gains_classifier:
            weights = {f"{self.empty.base_model_prefix}.{name}": weight for name, weight in weights.items()}
        paths = [name for name, _ in self.empty.named_children() if name.endswith("classifier")]
        weights = with_classifier(weights, source, paths)
        if gains_classifier and config.model_type.startswith("dinov2"):  # its head also reads the mean patch
            weights["classifier.weight"] = F.pad(weights["classifier.weight"], (0, config.hidden_size))
        wanted = self.empty.state_dict()
        optional = {name for name in weights.keys() ^ wanted.keys() if name.endswith(_OPTIONAL)}
        self.weights = {name: weight for name, weight in weights.items() if name not in optional}
        check_weights(self.weights, {name: wanted[name] for name in wanted if name not in optional}, self.architecture)

    def write(self, path: Path) -> None:
        with quiet_transformers():
            self.empty.save_pretrained(path, state_dict=dict(self.weights))
            self.processor.save_pretrained(path)
            if self.source.tokenizer is not None:
                self.source.tokenizer.save_pretrained(path)

    def read(self, path: Path) -> Reloaded:
        return _read(path, self.source)


class TimmWrapperExporter(TimmExporter):
    """Writes a timm folder, which transformers opens through its timm wrapper."""

    def __init__(self, source: SourceModel) -> None:
        super().__init__(source)
        for layer in self.source.network.modules() if library(self.source.network) == "timm" else ():
            # transformers leaves an unsaved buffer as empty memory, unless its layer can fill it.
            unsaved = [name for name in layer._non_persistent_buffers_set if getattr(layer, name) is not None]
            if unsaved and not hasattr(layer, "init_non_persistent_buffers"):
                raise Unsupported(
                    f"with this release of timm, transformers would not restore the buffer {min(unsaved)}"
                )
        self.loader = f"transformers.{_auto_class(source)}.from_pretrained({{}})"

    def read(self, path: Path) -> Reloaded:
        return _read(path, self.source)


def _auto_class(source: SourceModel) -> str:
    if source.labels:
        return "AutoModelForImageClassification"
    name = type(source.network).__name__
    return name if name.endswith("WithProjection") else "AutoModel"


def _config(source: SourceModel) -> Any:
    config = copy.deepcopy(source.network.config)
    if source.labels:
        config.id2label = dict(enumerate(source.labels))
        config.label2id = {label: index for index, label in enumerate(source.labels)}
        config.problem_type = PROBLEM_TYPES.get(source.link)
    return config


def _at_input_size(network: Any, config: Any, preprocess: Preprocess) -> Weights:
    """Return the weights, and set the input size in `config`.

    ViT and DeiT resample their position embeddings only when asked, so those are stored at the size in use.
    """
    weights: Weights = network.state_dict()
    if config.model_type in ("vit", "deit") and as_size(config.image_size) != preprocess.size:
        (height, width), embeddings = preprocess.size, network.base_model.embeddings
        tokens = embeddings(torch.zeros(1, config.num_channels, height, width), interpolate_pos_encoding=True)
        name = next(name for name in weights if name.endswith("position_embeddings"))
        weights[name] = embeddings.interpolate_pos_encoding(tokens, height, width)
        config.image_size = height if height == width else [height, width]
    return weights


def _processor(preprocess: Preprocess, model_type: str) -> Any:
    import transformers

    (height, width), flexible = preprocess.resize, model_type.startswith("siglip2")
    fits = ["patches"] if flexible else ["squash", "cover"] if height == width else ["squash"]
    if preprocess.fit not in fits or preprocess.resample == "torch-nearest" or preprocess.bgr:
        raise Unsupported("no image processor of transformers reproduces the way it resizes a photo")
    options = {
        "resample": Image.Resampling[preprocess.resample.upper()],
        "image_mean": list(preprocess.mean),
        "image_std": list(preprocess.std),
        "do_convert_rgb": True,
    }
    if flexible:
        patches = height * width // preprocess.patch**2
        return transformers.Siglip2ImageProcessor(patch_size=preprocess.patch, max_num_patches=patches, **options)
    size = {"shortest_edge": height} if preprocess.fit == "cover" else {"height": height, "width": width}
    if preprocess.fit == "squash" and preprocess.resize == preprocess.size:
        return transformers.ViTImageProcessor(size=size, **options)
    crop = dict(zip(("height", "width"), preprocess.size, strict=True))
    return transformers.BitImageProcessor(size=size, do_center_crop=True, crop_size=crop, **options)


def _read(path: Path, source: SourceModel) -> Reloaded:
    import transformers

    with quiet_transformers():
        module = getattr(transformers, _auto_class(source)).from_pretrained(path, local_files_only=True)
        processor = transformers.AutoImageProcessor.from_pretrained(path, local_files_only=True)

    def predict(pixels: Tensor) -> Tensor:
        if source.labels and source.preprocess.fit != "patches":
            return module(pixel_values=pixels).logits
        return call_module(module, pixels).values  # which picks the features, and cuts NaFlex's patches

    def preprocess(photo: Image.Image) -> Tensor:
        inputs = processor(photo, return_tensors="pt")
        if "spatial_shapes" not in inputs:
            return inputs["pixel_values"][0]
        (rows, columns), side = inputs["spatial_shapes"][0].tolist(), processor.patch_size
        patches = inputs["pixel_values"][0, : rows * columns].view(rows, columns, side, side, 3)
        return patches.permute(4, 0, 2, 1, 3).reshape(3, rows * side, columns * side)

    names = module.config.id2label
    return Reloaded(predict, preprocess, [names[index] for index in range(len(names))] if source.labels else None)
