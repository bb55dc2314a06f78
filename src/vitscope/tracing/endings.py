"""The softmax or sigmoid in which a network may end, as the autograd graph of its outputs shows it."""

import re
from typing import Any

from torch import Tensor

# Operations that only rearrange, average or negate values, and so may follow a final activation.
_PASSING = re.compile(
    r"Add|Alias|Cat|Clone|Div|Index|Mean|Permute|ReshapeAlias|Rsub|Select|Slice|Squeeze|Stack|T|ToCopy|Transpose"
    r"|UnsafeView|Unsqueeze|View"
)
_ACTIVATIONS = {"Sigmoid", "Softmax", "LogSoftmax"}


def operation_name(node: Any) -> str:
    """Return the name of an autograd node's operation, such as "Softmax"."""
    return re.sub(r"Backward\d*$", "", node.name().split("::")[-1])


def last_operations(outputs: Tensor) -> dict[Any, str]:
    """Return the autograd nodes that gave the outputs their values, each with the name of its operation."""
    visited: dict[Any, str] = {}
    waiting = [outputs.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited[node] = operation_name(node)
            if _PASSING.fullmatch(visited[node]):
                waiting += [parent for parent, _ in node.next_functions]
    return {node: name for node, name in visited.items() if not _PASSING.fullmatch(name)}


def bypass_final_activation(outputs: Tensor) -> None:
    """If the outputs come from a softmax or a sigmoid, hand each one's gradient to its logit unchanged."""
    last = last_operations(outputs)
    if set(last.values()) <= _ACTIVATIONS:
        for node in last:
            node.register_hook(lambda at_logits, at_outputs: (at_outputs[0].to(at_logits[0].dtype),))
            node.metadata["has_rule"] = True
