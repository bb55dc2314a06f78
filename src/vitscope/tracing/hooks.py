"""Hooks and modes that watch a module or change how it runs, and leave it as it was afterwards."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.tracing.modes import operands

# Dropout must be off, and a checkpointed block would be recomputed outside the rules.
TRAINING_FLAGS = ("training", "grad_checkpointing")


class Finished(Exception):
    """Raised by a hook that has read what it needs, to skip the rest of the pass."""


class Hooks(ExitStack):
    """Forward hooks that last for a `with` block, and fire only in the thread that made them."""

    def before(self, module: nn.Module, hook: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        thread = threading.get_ident()

        def guarded(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return hook(args, kwargs) if threading.get_ident() == thread else None

        self.enter_context(module.register_forward_pre_hook(guarded, with_kwargs=True))

    def after(self, module: nn.Module, hook: Callable[[Any], Any], first: bool = False) -> None:
        thread = threading.get_ident()

        def guarded(_: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            return hook(output) if threading.get_ident() == thread else None

        self.enter_context(module.register_forward_hook(guarded, prepend=first))


@contextmanager
def differentiable() -> Iterator[None]:
    """Enable gradients, even inside the caller's no_grad or inference_mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a `with` block. Each submodule gets its own flags back."""
    switched_on = [(part, flag) for part in module.modules() for flag in TRAINING_FLAGS if vars(part).get(flag) is True]
    try:
        for part, flag in switched_on:
            setattr(part, flag, False)
        yield
    finally:
        for part, flag in switched_on:
            setattr(part, flag, True)


def stream_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The tokens in a module's arguments: the first tensor, which may be in a list."""
    if not (tensors := operands(args, kwargs)):
        raise InputError("A block of this model is given no tensor. Pass it its tokens as a tensor, or in a list.")
    return tensors[0]


def with_stream_in(
    args: tuple[Any, ...], kwargs: dict[str, Any], tokens: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments with other tokens. Lists are copied."""
    old = stream_in(args, kwargs)
    return _with_swapped(args, old, tokens), {name: _with_swapped(value, old, tokens) for name, value in kwargs.items()}


def _with_swapped(value: Any, old: Tensor, new: Tensor) -> Any:
    """Return the value with `new` in place of `old`, also inside lists and tuples.

    As a recursive closure, this would be a reference cycle, which keeps the tensors until the garbage collector runs.
    """
    if type(value) in (list, tuple):
        return type(value)(_with_swapped(item, old, new) for item in value)
    return new if value is old else value


def stream_out(output: Any) -> Tensor:
    """The tokens in a module's result, which may be a tuple or a list."""
    tokens: Tensor = output[0] if isinstance(output, tuple | list) else output
    return tokens


def with_stream_out(output: Any, tokens: Tensor) -> Any:
    if isinstance(output, list):
        return [tokens, *output[1:]]
    return (tokens, *output[1:]) if isinstance(output, tuple) else tokens


def result_form(output: Any) -> Any:
    """Return the structure of a module's result without its tensors, for `with_stream_out` to fill in."""
    if isinstance(output, list):
        return [None] * len(output)
    return (None,) * len(output) if isinstance(output, tuple) else None
