"""`Graph`: builds the ONNX graph of a compact model, node by node."""

import json
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from vitscope import __version__
from vitscope.compact.conventions import GRID, SIDE
from vitscope.extras import require

OPSET = 23  # the first with an Attention operator, which saves a tenth of the time


class Graph:
    """The graph's input is "image". A subclass adds nodes, two of which must write "logits" and "evidence"."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx", "Exporting")
        self.nodes: list[Any] = []
        self.constants: dict[tuple[Any, ...], Any] = {}
        self.names = count()

    def add(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = output or f"t{next(self.names)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, value: Any) -> str:
        if isinstance(value, Tensor):
            value = value.detach().cpu().numpy()
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = self.onnx.numpy_helper.from_array(array, f"c{len(self.constants)}")
        return str(self.constants[key].name)

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, np.array(shape))

    def cast(self, x: Any, kind: str) -> str:
        return self.add("Cast", x, to=getattr(self.onnx.TensorProto, kind))

    def serialised(self, outputs: int, metadata: dict[str, Any]) -> bytes:
        helper = self.onnx.helper
        shapes = {"image": [3, SIDE, SIDE], "logits": [outputs], "evidence": [outputs, GRID, GRID]}
        image, *results = (
            helper.make_tensor_value_info(name, self.onnx.TensorProto.FLOAT, ["N", *shape])
            for name, shape in shapes.items()
        )
        graph = helper.make_graph(self.nodes, "qZACH-ViT", [image], results, list(self.constants.values()))
        model = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="vitscope",
            producer_version=__version__,
        )
        helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
        self.onnx.checker.check_model(model, full_check=True)
        return bytes(model.SerializeToString())
