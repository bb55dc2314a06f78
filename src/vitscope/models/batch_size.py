"""How many images a GPU can usefully take at once.

Python starts the same few thousand operations for a batch of any size. A GPU finishes those of a few small images
sooner than they can be started, so it is given more, if it has room for them. A CPU gains nothing from that.
"""

import torch
from torch import Tensor

from vitscope.models.model import Model
from vitscope.runs.memory import free_memory
from vitscope.tracing.hooks import differentiable
from vitscope.tracing.trace import Trace

ROOM = 16  # free bytes for each one that is kept. The default heatmap peaks at 3 times those, and `chefer-lrp` at 7.
MOST_KEPT = 2**31  # bytes. A batch that keeps this much gives a GPU enough to do.


def spare_images(model: Model) -> int:
    """The size up to which a batch with gradients may be enlarged. It is 0 on a CPU, or if the memory is unknown."""
    is_known = model.output_kind == "scores" and not model.preprocess.follows_photo and "gradient" not in model.limits
    if model.device.type == "cpu" or not is_known:
        return 0
    return min(free_memory(model.device) // ROOM, MOST_KEPT) // kept_for_gradient(model)


def kept_for_gradient(model: Model) -> int:
    """The bytes of one image's activations that a plain forward pass keeps for its backward pass."""
    sizes = []

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # a trace detaches the weights
            sizes.append(tensor.nbytes)
        return tensor.detach()

    with differentiable(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(model.network.noise().requires_grad_(), Trace(model.network))
    return sum(sizes)
