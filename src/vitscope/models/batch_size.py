"""How many images a GPU can usefully take at once.

Python starts the same few thousand operations for a batch of any size. An H100 finished those of a few small images
sooner than they could be started, so a GPU is given more, if it has room for them. A CPU gains nothing from that.
"""

import torch
from torch import Tensor

from vitscope.models.model import Model
from vitscope.runs.memory import free_memory
from vitscope.tracing.hooks import differentiable
from vitscope.tracing.trace import Trace

ROOM = 16  # free bytes for each one that is kept. The costliest method, `chefer-lrp`, peaked at about 6.
MOST_KEPT = 2**31  # bytes. A batch that keeps this much gives a GPU enough to do.


def spare_images(model: Model) -> int:
    """The size up to which a batch with gradients may be enlarged. It is 0 on a CPU, or if the memory is unknown."""
    is_known = model.output_kind == "scores" and not model.preprocess.follows_photo and "gradient" not in model.limits
    if model.device.type == "cpu" or not is_known:
        return 0
    return min(free_memory(model.device) // ROOM, MOST_KEPT) // kept_for_gradient(model)


def kept_for_gradient(model: Model) -> int:
    """The bytes that one image's forward pass keeps for its gradient, and those of its attention matrices.

    Fused attention keeps no such matrix, but some methods build them all, in float32.
    """
    sizes, trace = [], Trace(model.network)

    def note(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # a trace detaches the weights
            sizes.append(tensor.nbytes)
        return tensor.detach()

    with differentiable(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(model.network.noise().requires_grad_(), trace)
    matrices = [record.values.shape[:-1].numel() * record.values.shape[-2] for record in trace.attention.values()]
    return sum(sizes) + sum(matrices) * torch.float32.itemsize
