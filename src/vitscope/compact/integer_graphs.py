"""The INT8 graphs. They differ in the types of their operands, and all compute the same integer products.

Each projection is QuantizeLinear → MatMulInteger → Cast → Mul → Add, all of which are standard operators.
"""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from vitscope.compact.conventions import GRID, PATCH, SIDE
from vitscope.compact.float_graphs import FloatGraph, Scaled
from vitscope.compact.network import Dense, SelfAttention
from vitscope.compact.quantise import Projection


class UnsignedGraph(FloatGraph):
    """u8 × u8, both with the zero point 128. This saturates on no processor, even with 8-bit weights."""

    zero = np.array(128, np.uint8)  # of the activations

    def embed(self, network: Any) -> str:
        return self.embed_bytes(network.patch_embedding.projection) if network.narrow else super().embed(network)

    def embed_bytes(self, projection: Projection) -> str:
        """Quantise the image, then cut it into patches. Two simple transposes do that three times as fast as one."""
        black = np.array(np.iinfo(self.zero.dtype).min, self.zero.dtype)
        x = self.add("QuantizeLinear", "image", 1 / 255, black)
        x = self.add("Transpose", self.reshape(x, 0, 3, GRID, PATCH * SIDE), perm=[0, 2, 1, 3])
        x = self.add("Transpose", self.reshape(x, -1, 3 * PATCH, SIDE), perm=[0, 2, 1])
        x = self.reshape(x, -1, GRID, GRID, 3 * PATCH**2)
        weight, scales = projection.integer_weight()
        columns_first = weight.unflatten(1, (3 * PATCH, PATCH)).mT.flatten(1)  # the order of the pixels in x
        sums = self.cast(self.integer_sums(x, columns_first, black), "FLOAT")
        return self.subtract_image_mean(
            self.scale_and_add_bias(sums, scales / 255, projection.bias), weight * scales[:, None]
        )

    def quantise(self, x: str, layer: Dense | SelfAttention, gain: float = 1.0) -> str:
        return self.add("QuantizeLinear", x, layer.quantiser.scale / gain, self.zero)

    def product(self, x: str, layer: Dense | SelfAttention, projection: Projection, gain: float = 1.0) -> Scaled:
        weight, scales = projection.integer_weight()
        return self.cast(self.integer_sums(x, weight, self.zero), "FLOAT"), layer.quantiser.scale * scales

    def integer_sums(self, x: str, weight: Tensor, zero: np.ndarray) -> str:
        """`zero` is the zero point of x."""
        return self.add("MatMulInteger", x, _stored(weight, self.zero), zero, self.zero)


class SignedGraph(UnsignedGraph):
    """s8 × s8, as in the paper. It takes several times as long as the others."""

    zero = np.array(0, np.int8)


class AdaptiveGraph(UnsignedGraph):
    """u8 × s8 on processors where that is exact for 8-bit weights, such as those with VNNI, and u8 × u8 on others.

    The graph computes the worst case on constants, and an `If` chooses each projection's product from the result.
    onnxruntime folds the constants when it loads the file, so only the chosen products remain.
    """

    def integer_sums(self, x: str, weight: Tensor, zero: np.ndarray) -> str:
        unsigned = _stored(weight, self.zero)
        signed = self.cast(self.add("Sub", self.cast(unsigned, "INT32"), self.zero.astype(np.int32)), "INT8")
        branches = {}
        for name, operands in (("then_branch", (signed, zero)), ("else_branch", (unsigned, zero, self.zero))):
            sums = self.add("MatMulInteger", x, *operands)
            result = self.onnx.helper.make_tensor_value_info(sums, self.onnx.TensorProto.INT32, None)
            branches[name] = self.onnx.helper.make_graph([self.nodes.pop()], name, [], [result])
        return self.add("If", self.mixed_is_exact, **branches)

    @cached_property
    def mixed_is_exact(self) -> str:
        """Whether u8 × s8 is exact on the largest values. They overflow on processors that add pairs in 16 bits."""
        shape = np.array([32, 32])
        largest = (self.add("Expand", np.array(top, kind), shape) for top, kind in ((255, np.uint8), (127, np.int8)))
        least = self.add("ReduceMin", self.add("MatMulInteger", *largest), keepdims=0)
        return self.add("Equal", least, np.array(255 * 127 * shape[0], np.int32))


class MixedGraph(UnsignedGraph):
    """u8 × s8, the fastest product. It is only safe with 7-bit weights, which cannot saturate it.

    onnxruntime fuses the Cast, Mul and Add into the product's kernel, but only if the scale comes from a Mul that it
    cannot fold into a constant. So each scale is multiplied by a 1 that depends on the size of the batch.
    """

    def write(self, network: Any) -> None:
        assert network.narrow, "8-bit weights would saturate"
        super().write(network)

    def integer_sums(self, x: str, weight: Tensor, zero: np.ndarray) -> str:
        return self.add("MatMulInteger", x, _stored(weight, np.array(0, np.int8)), zero)

    def scale_and_add_bias(self, x: str, scales: Tensor | None, bias: Tensor) -> str:
        return self.add("Add", self.add("Mul", x, self.add("Mul", self.one, scales)), bias)

    @cached_property
    def one(self) -> str:
        return self.add("Sign", self.cast(self.add("Size", "image"), "FLOAT"))


def _stored(weight: Tensor, zero: np.ndarray) -> np.ndarray:
    """Return the integer weight as (inputs, outputs), shifted by the zero point and in its type."""
    stored: np.ndarray = (weight.detach().T.cpu().numpy() + float(zero)).astype(zero.dtype)
    return stored
