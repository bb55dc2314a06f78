"""The unquantised network as an ONNX graph.

`FloatGraph` mirrors `network.py`. The integer graphs inherit from it, and replace its matrix products.
"""

from typing import Any

import numpy as np
from torch import Tensor, nn

from vitscope.compact.conventions import GRID, PATCH
from vitscope.compact.graph import Graph
from vitscope.compact.network import HEADS, STAGE_WEIGHTS, Block, Dense, SelfAttention
from vitscope.compact.quantise import Projection

Scaled = tuple[str, Tensor | None]  # a float32 matrix product, and the per-channel scale that is still to be applied


class FloatGraph(Graph):
    """The network in float32. Tokens have the shape (N, 14, 14, channels)."""

    def write(self, network: Any) -> None:
        first = self.block(self.add("Relu", self.embed(network)), network.blocks[0])
        x = self.block(first, network.blocks[1])
        for layer in network.head[:-1]:
            x = self.add("Relu", self.dense(x, layer))
        fused = self.fuse([(first, network.early_head), (x, network.head[-1])])
        self.add("ReduceSum", fused, np.array([1, 2]), keepdims=0, output="logits")
        self.add("Transpose", fused, perm=[0, 3, 1, 2], output="evidence")

    def embed(self, network: Any) -> str:
        x = self.add("Transpose", self.reshape("image", 0, 3, GRID, PATCH, GRID, PATCH), perm=[0, 2, 4, 1, 3, 5])
        detail, level = network.conditioning or (1.0, 1.0)
        if network.conditioning:  # it is divided by `detail` here, and the projection multiplies by `detail` again
            x = self.reshape(x, 0, GRID**2, 3, PATCH**2)
            means = self.add("ReduceMean", x, np.array([3]))
            overall = self.add("Mul", self.add("ReduceMean", means, np.array([1, 2])), level / detail)
            x = self.add("Add", x, self.add("Sub", self.add("Mul", means, level / detail - 1), overall))
        return self.dense(self.reshape(x, 0, GRID, GRID, 3 * PATCH**2), network.patch_embedding, detail)

    def subtract_image_mean(self, embedded: str, weight: Tensor) -> str:
        """Correct the embedding to what `weight` gives on pixels from which the image's mean was subtracted."""
        mean = self.reshape("image", 0, 1, GRID**2, -1)
        for axis in (3, 2):  # one long sum in float32 would be wrong in the fourth digit
            mean = self.add("ReduceMean", mean, np.array([axis]))
        return self.add("Sub", embedded, self.add("Mul", mean, self.per_patch(weight.sum(1))))

    def block(self, h: str, block: Block) -> str:
        a = self.add("Add", h, self.attention(self.norm(h, block.attention_norm), block.attention))
        update = self.add("Relu", self.dense(self.norm(a, block.norm), block.dense))
        return self.add("Add", self.dense(a, block.shortcut) if block.shortcut else a, update)

    def norm(self, x: str, layer: nn.LayerNorm) -> str:
        return self.add("LayerNormalization", x, layer.weight, layer.bias, epsilon=layer.eps)

    def attention(self, x: str, layer: SelfAttention) -> str:
        """It stays in float32. In integers it is slower and less exact: see benchmarks/compact_attention.py."""
        rows = (self.reshape(part, 0, GRID**2, -1) for part in self.queries_keys_values(x, layer))
        mixed = self.add("Attention", *rows, q_num_heads=HEADS, kv_num_heads=HEADS)
        return self.dense(self.reshape(mixed, 0, GRID, GRID, -1), layer.out)

    def queries_keys_values(self, x: str, layer: SelfAttention) -> tuple[str, str, str]:
        """The keys need no rescaling: their bias cancels in the softmax, and their scales move to the queries."""
        x = self.quantise(x, layer)
        q, q_scales = self.product(x, layer, layer.query)
        k, k_scales = self.product(x, layer, layer.key)
        v, v_scales = self.product(x, layer, layer.value)
        if q_scales is None or k_scales is None:
            q = self.scale_and_add_bias(q, None, layer.query.bias)
        else:
            q = self.scale_and_add_bias(q, q_scales * k_scales, layer.query.bias * k_scales)
        return q, k, self.scale_and_add_bias(v, v_scales, layer.value.bias)

    def fuse(self, heads: list[tuple[str, Dense]]) -> str:
        stages = [self.dense(x, head) for x, head in heads]
        return self.add("Add", *(self.add("Mul", e, w / GRID**2) for e, w in zip(stages, STAGE_WEIGHTS, strict=True)))

    def dense(self, x: str, layer: Dense, gain: float = 1.0) -> str:
        """Apply the layer to gain·x."""
        product = self.product(self.quantise(x, layer, gain), layer, layer.projection, gain)
        return self.scale_and_add_bias(*product, layer.projection.bias)

    def quantise(self, x: str, layer: Dense | SelfAttention, gain: float = 1.0) -> str:
        return x

    def product(self, x: str, layer: Dense | SelfAttention, projection: Projection, gain: float = 1.0) -> Scaled:
        return self.add("MatMul", x, gain * projection.weight.T), None

    def scale_and_add_bias(self, x: str, scales: Tensor | None, bias: Tensor) -> str:
        scaled = x if scales is None else self.add("Mul", x, self.per_patch(scales))
        return self.add("Add", scaled, self.per_patch(bias))

    def per_patch(self, row: Tensor) -> str:
        """Repeat a vector for one row of patches, which onnxruntime does once, when it loads the file.

        A shorter tensor broadcasts slowly, and a longer one fills the cache.
        """
        return self.add("Expand", row, np.array([GRID, len(row)]))


class TunedFloatGraph(FloatGraph):
    """The fastest FP32 graph that we could write, so that the comparison with INT8 is fair.

    The conditioning is folded into a convolution, and each bias and ReLU into its matrix product.
    """

    def embed(self, network: Any) -> str:
        projection, conditioning = network.patch_embedding.projection, network.conditioning
        weight = conditioning.folded_into(projection.weight) if conditioning else projection.weight
        x = self.add("Conv", "image", weight.view(-1, 3, PATCH, PATCH), projection.bias, strides=[PATCH, PATCH])
        x = self.add("Transpose", x, perm=[0, 2, 3, 1])
        return self.subtract_image_mean(x, weight) if conditioning else x

    def block(self, h: str, block: Block) -> str:
        """Gemm takes a matrix, so from here on tokens are (N·196, channels)."""
        return super().block(self.reshape(h, -1, block.norm.normalized_shape[0]), block)

    def attention(self, x: str, layer: SelfAttention) -> str:
        width = layer.query.out_features
        parts = self.affine(x, layer.query), self.add("MatMul", x, layer.key.weight.T), self.affine(x, layer.value)
        rows = (self.reshape(part, -1, GRID**2, width) for part in parts)
        mixed = self.add("Attention", *rows, q_num_heads=HEADS, kv_num_heads=HEADS)
        return self.dense(self.reshape(mixed, -1, width), layer.out)

    def fuse(self, heads: list[tuple[str, Dense]]) -> str:
        return self.reshape(super().fuse(heads), -1, GRID, GRID, heads[0][1].projection.out_features)

    def dense(self, x: str, layer: Dense, gain: float = 1.0) -> str:
        return self.affine(x, layer.projection)

    def affine(self, x: str, projection: Projection) -> str:
        return self.add("Gemm", x, projection.weight.T, projection.bias)
