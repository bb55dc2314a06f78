"""Choosing a device and a dtype, and refusing the kinds of model that the LRP rules cannot see into."""

import copy
import os

import torch
from torch import nn

from vitscope.errors import InputError, first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_QUANTISING_PACKAGES = "bitsandbytes", "torchao", "torch.ao.nn.quantized"


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the named device. By default it is the accelerator, and under torchrun each process gets its own."""
    if device in (None, "auto", "cuda"):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator and device in (None, "auto", accelerator.type) and "LOCAL_RANK" in os.environ:
            return torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
        if device != "cuda":
            return accelerator or torch.device("cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {device!r} is not available ({first_line(error)[:80]}). Use cpu, cuda or mps."
        ) from error


def pick_dtype(dtype: str | torch.dtype) -> torch.dtype:
    chosen = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if chosen is None or chosen not in DTYPES.values():
        raise InputError(f"The dtype {dtype!r} is not supported. Use {', '.join(DTYPES)}.")
    return chosen


def placed_copy(module: nn.Module, device: str | torch.device | None, dtype: str | torch.dtype | None) -> nn.Module:
    """Return the user's module, or a copy of it if it would have to move to another device or dtype."""
    first = next(module.parameters())
    wanted = (
        first.device if device is None else pick_device(device),
        first.dtype if dtype is None else pick_dtype(dtype),
    )
    return module if wanted == (first.device, first.dtype) else copy.deepcopy(module).to(*wanted)


def check_rules_can_run(module: nn.Module) -> None:
    """Raise if the model has no gradient, or runs kernels that the rules cannot see. Its heatmaps would be wrong."""
    if any(parameter.is_inference() for parameter in module.parameters()):
        raise InputError(
            "This model was built under torch.inference_mode, so it has no gradients. Build it outside that mode."
        )
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(
                "TorchScript hides a model's operations from the LRP rules. Pass the Python module instead."
            )
        if getattr(layer, "is_quantized", False) or type(layer).__module__.startswith(_QUANTISING_PACKAGES):
            raise InputError("A quantised model has no usable gradient. Load it unquantised; bfloat16 saves memory.")
        attention = getattr(getattr(layer, "config", None), "_attn_implementation", None)
        if attention not in (None, "eager", "sdpa"):
            raise InputError(
                f"{attention} attention bypasses the LRP rules. Load the model with attn_implementation='sdpa'."
            )
        # transformers sets `use_kernels` even when it found none, so look for a forward that was really swapped.
        forward = getattr(getattr(layer, "_old_forward", layer.forward), "__func__", None)
        if hasattr(layer, "kernel_layer_name") and forward is not type(layer).forward:
            raise InputError("Hub kernels bypass the LRP rules. Load the model with use_kernels=False.")
