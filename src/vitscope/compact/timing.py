"""Timing a compact model on the CPU, as ONNX graphs and in PyTorch."""

import copy
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch

from vitscope.compact.conventions import to_unit_range
from vitscope.compact.export import export
from vitscope.compact.network import fused
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.stored import Compact


@torch.inference_mode()
def milliseconds(compact: Compact, graphs: dict[str, bytes], images: np.ndarray, rounds: int = 20) -> dict[str, float]:
    """Return the median time of each of `graphs`, and of four references.

    The references are the unquantised network in onnxruntime (plain and tuned) and in PyTorch, and the quantised
    network in PyTorch. All use torch's number of threads. They take turns, so that a change in the machine's speed
    affects them equally.
    """
    network, pixels = copy.deepcopy(compact.network).cpu(), to_unit_range(images)

    def in_runtime(content: bytes) -> Callable[[], object]:
        session = OnnxModel(content, torch.get_num_threads()).session
        return lambda: session.run(None, {"image": pixels})

    graphs = graphs | {"onnx_fp32": export(compact, "float32"), "onnx_fp32_tuned": export(compact, "float32-tuned")}
    runs = {name: in_runtime(content) for name, content in graphs.items()}
    runs["eager_fp32"] = lambda: fused(network.stages(network.patches(torch.from_numpy(pixels)), False)).sum(1)
    runs["eager_trained"] = lambda: network.evidence(torch.from_numpy(pixels))
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            for repeat in range(6):
                started = time.perf_counter()
                run()
                if repeat > 2:  # the cache is warm, and the previous candidate's threads are idle
                    seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * median(times) for name, times in seconds.items()}
