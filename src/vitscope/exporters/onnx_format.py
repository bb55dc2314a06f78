"""ONNX: a traced graph with a variable batch size, and with the labels and preprocessing in its metadata.

This uses torch's tracing exporter. The exporter based on torch.export fails on Swin, and is several times slower.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitscope import __version__
from vitscope.data.images import read_image
from vitscope.data.preprocess import Preprocess
from vitscope.exporters.base import Reloaded, SourceModel, Unsupported
from vitscope.exporters.sparse_layers import with_dense_transcoder
from vitscope.extras import require
from vitscope.tracing.calling import Plain
from vitscope.tracing.twins import replaced, twin_of

INPUT = "pixel_values"
OPSET = 17
PRODUCER = "vitscope export"
MAX_BYTES = 2 * 10**9  # protobuf's limit, above which the weights get a file of their own
_POSITION_METHODS = "interpolate_pos_encoding", "resize_positional_embeddings"
_TRANSPOSES = Tensor.mT.__get__, Tensor.mH.__get__, Tensor.adjoint, torch.adjoint  # type: ignore[attr-defined]


class OnnxExporter:
    architecture = f"opset {OPSET}"
    loader = "onnxruntime.InferenceSession({})"

    def __init__(self, source: SourceModel) -> None:
        if source.preprocess.follows_photo:
            raise Unsupported("its input size depends on each photo's shape, and an ONNX export has one fixed size")
        self.source, self.preprocess = source, source.preprocess

    def write(self, path: Path) -> None:
        onnx = require("onnx", "onnx", "Exporting to ONNX")
        with TemporaryDirectory(dir=path.parent) as scratch:  # a large model leaves a file for each weight
            self._trace(Path(scratch, "traced.onnx"))
            large = sum(file.stat().st_size for file in Path(scratch).iterdir()) > MAX_BYTES
            graph = onnx.load(Path(scratch, "traced.onnx"))
        graph.producer_name, graph.producer_version = PRODUCER, __version__
        metadata = {
            "labels": json.dumps(self.source.labels),
            "link": self.source.link if self.source.labels else "none",
            "preprocessing": json.dumps(_steps(self.preprocess)),
            "photos": self.source.photos or "",
            "scale": self.source.scale,
        }
        onnx.helper.set_model_props(graph, metadata)
        onnx.save(graph, path, save_as_external_data=large, location=weights_file(path).name)

    def read(self, path: Path) -> Reloaded:
        runtime = require("onnxruntime", "onnx", "Exporting to ONNX")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        steps = Preprocess.from_json(metadata["preprocessing"])
        return Reloaded(
            lambda pixels: torch.from_numpy(session.run(None, {INPUT: pixels.numpy()})[0]),
            lambda photo: steps(read_image(photo, steps.levels)),
            json.loads(metadata["labels"]),
        )

    def _trace(self, path: Path) -> None:
        source, output = self.source, "logits" if self.source.labels else "features"
        network = _with_fixed_positions(with_dense_transcoder(source.network))
        module, pixels = Plain(network, source.head, source.call), source.noise()
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they warn of values that became constants, which our check would show
            with _Unfused() as rehearsal:
                shape = module(pixels).shape[1:]
            torch.onnx.export(
                _Traceable(module, shape, rehearsal.resampled).eval(),
                (pixels,),
                str(path),
                input_names=[INPUT],
                output_names=[output],
                dynamic_axes={INPUT: {0: "batch"}, output: {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )


def _steps(preprocess: Preprocess) -> dict[str, Any]:
    """Return the metadata from which a user repeats the preprocessing."""
    steps = {key: value for key, value in asdict(preprocess).items() if key not in ("origin", "unknown", "stretched")}
    return steps | {"in_file_units": preprocess.in_file_units}


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def is_export(path: Path) -> bool:
    """Return whether this file is an earlier export."""
    onnx = require("onnx", "onnx", "Exporting to ONNX")
    try:
        return bool(onnx.load(path, load_external_data=False).producer_name == PRODUCER)
    except Exception:  # protobuf's errors share no narrower class
        return False


class _Traceable(nn.Module):
    def __init__(self, module: nn.Module, shape: torch.Size, resampled: list[Tensor]) -> None:
        super().__init__()
        self.module, self.shape, self.resampled = module, shape, resampled

    def forward(self, pixels: Tensor) -> Tensor:
        with _Unfused(self.resampled):
            outputs: Tensor = self.module(pixels)
        return outputs.reshape(-1, *self.shape)


class _Unfused(TorchFunctionMode):
    """Replaces what the exporter lacks: RMSNorm and `x.mT` with basic operations, and antialiasing with its result.

    Networks antialias their position embeddings, which are the same for every image. The results come from
    `rehearsed`, and the check of the export fails if one depends on the image after all. While any function mode is
    active, nn.MultiheadAttention also avoids its fused kernel.
    """

    def __init__(self, rehearsed: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.rehearsed, self.resampled = list(rehearsed), list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TRANSPOSES:
            return args[0].transpose(-2, -1)
        if func is F.interpolate and kwargs.get("antialias"):
            self.resampled.append(self.rehearsed.pop(0) if self.rehearsed else func(*args, **kwargs))
            return self.resampled[-1]
        return (_rms_norm if func in (F.rms_norm, torch.rms_norm) else func)(*args, **kwargs)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    variance = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normalised = input * torch.rsqrt(variance + (torch.finfo(input.dtype).eps if eps is None else eps))
    return normalised if weight is None else normalised * weight


def _with_fixed_positions(network: nn.Module) -> nn.Module:
    """Return a copy that resamples its position embeddings only once, so that the trace stores them as a constant."""
    copies = {}
    for module in network.modules():
        for name in _POSITION_METHODS:
            if callable(getattr(module, name, None)):
                copies[module] = twin_of(module)
                vars(copies[module])[name] = _once(getattr(module, name))
    return replaced(network, copies)


def _once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    results: list[Tensor] = []

    def cached(*args: Any, **kwargs: Any) -> Tensor:
        if not results:
            results.append(function(*args, **kwargs).clone())
        return results[0]

    return cached
