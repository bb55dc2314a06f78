"""Twins: shallow copies of a network that share its weights and hooks. Changing a twin leaves the original as it is."""

import copy
from collections.abc import Callable, Mapping
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any

from torch import nn

from vitscope.errors import InputError

Rewiring = Callable[..., Any]  # (the class's own forward, the module, *args, **kwargs)


def twin_of(module: nn.Module, kind: type[nn.Module] | None = None) -> Any:
    """Return a shallow copy, whose class is `kind` if that is given.

    accelerate, and some users, set a bound `forward` on the instance. In the copy, it is bound to the copy.
    """
    twin = copy.copy(module)
    twin.__class__ = kind or type(module)
    for name in ("forward", "_old_forward"):
        if name in vars(module):
            vars(twin)[name] = _rebound(vars(module)[name], module, twin)
    return twin


def _rebound(forward: Any, module: nn.Module, twin: nn.Module) -> Any:
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return MethodType(type(twin).forward if forward.__func__ is type(module).forward else forward.__func__, twin)
    if isinstance(forward, partial) and forward.args[:1] == (module,):
        return update_wrapper(partial(forward.func, twin, *forward.args[1:], **forward.keywords), forward)
    return forward


def replaced(module: nn.Module, others: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Return a twin of `module` with some submodules swapped for `others`. Only their containers are copied."""
    if module in others:
        return others[module]
    children = {name: child if child is None else replaced(child, others) for name, child in module._modules.items()}
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    twin: nn.Module = twin_of(module)
    twin._modules = children
    return twin


def with_replaced_forwards(module: nn.Module, forwards: Mapping[nn.Module, Callable[..., Any]]) -> nn.Module:
    """A twin of `module` in which some submodules have another `forward`.

    A hook can change what a module returns, but cannot save the cost of running it.
    """
    twins = {part: twin_of(part) for part in forwards}
    for part, twin in twins.items():
        vars(twin)["forward"] = forwards[part]  # setattr would register a module in a shared dict
    return replaced(module, twins)


def in_float32(module: nn.Module) -> nn.Module:
    """Return a twin that has a float32 copy of every weight and buffer."""

    def converted(value: Any) -> Any:
        if value is None or not value.is_floating_point():
            return value
        return nn.Parameter(value.detach().float(), False) if isinstance(value, nn.Parameter) else value.float()

    twins = {part: twin_of(part) for part in module.modules()}
    for twin in twins.values():
        twin._parameters = {name: converted(value) for name, value in twin._parameters.items()}
        twin._buffers = {name: converted(value) for name, value in twin._buffers.items()}
        twin._modules = {name: twins.get(child) for name, child in twin._modules.items()}
    root: nn.Module = twins[module]
    return root


def rewired(module: nn.Module, forward: Rewiring) -> Any:
    """Return a twin whose class runs `forward`. Unlike a hook, that survives when the module is copied or stubbed."""
    return twin_of(module, _subclass(module.__class__, forward))  # type: ignore[arg-type]


def plain(module: nn.Module) -> nn.Module:
    """The network without torch.compile, the data-parallel wrappers, and the autocast that a Trainer leaves on it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return plain(module.module)
    if "_orig_mod" in module._modules:
        return plain(module.get_submodule("_orig_mod"))
    module = replaced(module, {child: plain(child) for child in module.children()})
    if "_original_forward" not in vars(module) and vars(module).get("_compiled_call_impl") is None:
        return module
    twin: nn.Module = twin_of(module)  # a copy leaves out what `module.compile()` added
    if original := vars(twin).pop("_original_forward", None):
        vars(twin)["forward"] = _rebound(original, getattr(original, "__self__", module), twin)
    return twin


def detach_from(twin: nn.Module, original: nn.Module) -> nn.Module:
    """Keep a changed twin from being saved as if it were the original."""
    originals = dict(original.named_modules())
    twin = twin_of(twin) if twin is original else twin
    for path, part in twin.named_modules():
        if part is not originals.get(path, part) and hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = _refuse_to_save
    return twin


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise InputError(
        "save_pretrained would save the network without its edit or its probe's head. "
        "Use 'vitscope export', or vitscope.export(model, out)."
    )


@cache
def _subclass(base: Any, rewiring: Rewiring) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return rewiring(base.forward, self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (base, rewiring), self.__getstate__()  # pickle cannot find this class by its name

    return type(f"Edited{base.__name__}", (base,), {"forward": forward, "__reduce_ex__": reduce})


def _blank(base: Any, rewiring: Rewiring) -> Any:
    return object.__new__(_subclass(base, rewiring))
