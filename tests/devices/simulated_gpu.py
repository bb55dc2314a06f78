"""A stand-in for a GPU, made of CPU tensors that say they are on another device.

It refuses what CUDA refuses, such as operands on two devices, and it counts the operations, and the calls at which
CUDA would make the host wait. It says nothing of speed, of memory or of CUDA's own kernels.

Install it before the first backward pass. It is then the default device for the rest of the process.
"""

import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
# Their result, or its size, depends on the values.
READING = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
READING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
KERNELS = torch.library.Library("aten", "IMPL")

waits = Counter()  # by the kind of call and the line of vitscope that made it
operations = Counter()  # by operator, without those that only make a view


def count(kind):
    frames = (frame for frame in reversed(traceback.extract_stack()) if "src/vitscope/" in frame.filename)
    frame = next(frames, None)
    waits[kind, f"{Path(frame.filename).name}:{frame.lineno}" if frame else ""] += 1


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.on_host = values
        return tensor

    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["on_host"])

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    there = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else bool(there)
    operator, here = func.overloadpacket, [each for each in tensors if each.ndim and not isinstance(each, OnDevice)]
    if operator is aten.copy_:
        to_device = isinstance(args[0], OnDevice)
    if operator in (aten._to_copy, aten.copy_):
        if len(there) < len(tensors) or not to_device:
            count("copy to the device" if to_device else "copy to the host")
    elif operator in INDEXING and isinstance(args[0], OnDevice):
        indices = [index for index in args[1] if index is not None]
        if here:
            count("copy to the device")
        elif any(index.dtype == torch.bool for index in indices) and not (args[2:] and args[2].numel() == 1):
            count("read")
    elif there and here and operator is not aten._has_compatible_shallow_copy_type:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {NAME} and cpu.")
    elif operator in READING:
        count("read")
    if not func.is_view and operator is not aten._unsafe_view:
        operations[operator.__name__] += 1
    host_args, host_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.on_host, (args, kwargs))
    result = func(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    if not to_device:
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(Tensor, OnDevice, result))


class HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install():
    """Torch builds its other constructors from these two, and `torch.tensor` copies without the tensor's help."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.Generator = HostGenerator
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `weight.data = ...` cannot change its class
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]

    def construct(func, *args, **kwargs):
        return OnDevice(func(*args, **kwargs | {"device": torch.device("cpu")}))

    for name, func in {"empty.memory_format": torch.empty, "empty_strided": torch.empty_strided}.items():
        KERNELS.impl(name, partial(construct, func), "PrivateUse1")
    KERNELS.impl("_copy_from", lambda source, to, *_: run(aten.copy_.default, (to, source), {}), "PrivateUse1")
