"""Does a compact model gain from attention in integers? Each form's time, and how well it keeps the model's answers.

The ranges of the queries, keys and values come from training images. Keys and values have 7 bits, as the weights do.
"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from vitscope.compact.conventions import GRID
from vitscope.compact.export import GRAPHS, export
from vitscope.compact.integer_graphs import MixedGraph
from vitscope.compact.network import HEADS, SelfAttention
from vitscope.compact.quantise import LARGEST_NARROW_WEIGHT, Projection
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.splits import images_of, read_splits
from vitscope.compact.stored import Compact, load_compact
from vitscope.compact.timing import milliseconds
from vitscope.compact.verification import compare
from vitscope.runs.run import Run

CENTRED, UNSIGNED, SIGNED = np.array(128, np.uint8), np.array(0, np.uint8), np.array(0, np.int8)
Rows = tuple[str, float]  # integers as (N, heads, tokens, width), and their scale


class IntegerScores(MixedGraph):
    """Q·Kᵀ is in integers. The softmax and the product with V are in float32."""

    largest: dict[nn.Module, float]  # the largest magnitude that each projection gave

    def attention(self, x: str, layer: SelfAttention) -> str:
        x, width = self.quantise(x, layer), layer.query.out_features // HEADS
        q, k, v = (self.by_head(x, layer, projection) for projection in (layer.query, layer.key, layer.value))
        q, q_scale = self.integers(q, self.largest[layer.query] / 127, CENTRED)
        k, k_scale = self.integers(k, self.largest[layer.key] / LARGEST_NARROW_WEIGHT, SIGNED)
        sums = self.add("MatMulInteger", q, self.add("Transpose", k, perm=[0, 1, 3, 2]), CENTRED)
        mixed = self.mix(self.scaled(sums, q_scale * k_scale / width**0.5), v, self.largest[layer.value])
        return self.dense(self.reshape(self.add("Transpose", mixed, perm=[0, 2, 1, 3]), 0, GRID, GRID, -1), layer.out)

    def mix(self, scores: str, values: str, largest: float) -> str:
        return self.add("MatMul", self.add("Softmax", scores), values)

    def by_head(self, x: str, layer: SelfAttention, projection: Projection) -> str:
        rows = self.scale_and_add_bias(*self.product(x, layer, projection), projection.bias)
        return self.add("Transpose", self.reshape(rows, 0, GRID**2, HEADS, -1), perm=[0, 2, 1, 3])

    def integers(self, x: str, scale: float, zero: np.ndarray) -> Rows:
        return self.add("QuantizeLinear", x, scale, zero), scale

    def scaled(self, sums: str, scale: float) -> str:
        return self.add("Mul", self.cast(sums, "FLOAT"), self.add("Mul", self.one, scale))


class IntegerProducts(IntegerScores):
    """Both products are in integers. The weights are rounded to 255ths."""

    def mix(self, scores: str, values: str, largest: float) -> str:
        weights, weight_scale = self.integers(self.add("Softmax", scores), 1 / 255, UNSIGNED)
        values, scale = self.integers(values, largest / LARGEST_NARROW_WEIGHT, SIGNED)
        return self.scaled(self.add("MatMulInteger", weights, values), weight_scale * scale)


class IntegerProductsByRow(IntegerScores):
    """Both are in integers. Each row's largest weight becomes 255, and the sums are normalised afterwards."""

    def mix(self, scores: str, values: str, largest: float) -> str:
        shifted = self.add("Sub", scores, self.add("ReduceMax", scores, np.array([3])))
        weights, _ = self.integers(self.add("Exp", shifted), 1 / 255, UNSIGNED)
        values, scale = self.integers(values, largest / LARGEST_NARROW_WEIGHT, SIGNED)
        totals = self.cast(self.add("MatMulInteger", weights, np.ones((GRID**2, 1), np.int8)), "FLOAT")
        return self.add("Div", self.scaled(self.add("MatMulInteger", weights, values), scale), totals)


class NoAttention(MixedGraph):
    """No model, but a bound: the time that is left if attention costs nothing."""

    def attention(self, x: str, layer: SelfAttention) -> str:
        return self.dense(self.add("Sum", *self.queries_keys_values(x, layer)), layer.out)


FORMS = {
    "float32, as exported": MixedGraph,
    "Q·Kᵀ in integers": IntegerScores,
    "Both products in integers": IntegerProducts,
    "Both, with the weights scaled by row": IntegerProductsByRow,
    "None": NoAttention,
}


def largest_outputs(compact: Compact, images: np.ndarray) -> dict[nn.Module, float]:
    largest: dict[nn.Module, float] = {}

    def note(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(module, Projection):
            largest[module] = output.abs().max().item()

    with nn.modules.module.register_module_forward_hook(note):
        compact.network(torch.from_numpy(images) / 255)
    return largest


@torch.no_grad()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from 'vitscope compact train'")
    parser.add_argument("data", type=Path, help="data with a training and a test split, such as MedMNIST's")
    args = parser.parse_args()
    torch.set_num_threads(1)
    compact, splits = load_compact(args.model), read_splits(args.data, shots=50, seed=0)
    IntegerScores.largest = largest_outputs(compact, images_of(splits.train))
    with patch.dict(GRAPHS, FORMS):
        graphs = {name: export(compact, name) for name in FORMS}
    times = milliseconds(compact, graphs, images_of(splits.test[:1]), rounds=60)
    print(f"{len(splits.test)} test images")
    print("| Attention | Times as fast as FP32 | Predictions changed | Map cosine |\n|---|---|---|---|")
    for name, graph in graphs.items():
        with Run(None, "compact-verify", progress=False) as run:
            found = compare(run, compact, OnnxModel(graph), splits.test)
        print(f"| {name} | {times['onnx_fp32'] / times[name]:.2f} | {found.changed} | {found.map_cosine:.5f} |")


if __name__ == "__main__":
    main()
