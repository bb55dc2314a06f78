"""`Target`: one number, read from one image's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess
from vitscope.data.synsets import short
from vitscope.errors import InputError
from vitscope.models.model import Model


@dataclass(frozen=True)
class Target:
    """One output, the difference of two, the sum over a span of outputs, or a function.

    With none set, the top class.
    """

    index: int | None = None
    against: int | None = None
    function: Callable[[Tensor], Tensor] | None = None
    span: tuple[int, int] | None = None  # of an answer's tokens

    @property
    def is_class(self) -> bool:
        return self.function is None and self.against is None and self.span is None

    @property
    def is_plain(self) -> bool:
        """Whether the score only adds or subtracts outputs."""
        return type(self) is Target and self.function is None

    def on(self, image: Input, preprocess: Preprocess) -> "Target":
        """Return the target with any region mapped from the photo to the model's input."""
        return self

    def bind(self, outputs: Tensor) -> "Target":
        """Fix every choice that depends on the outputs, so that the target stays the same on a perturbed image."""
        return Target(int(outputs.argmax())) if self == Target() else self

    def __call__(self, outputs: Tensor) -> Tensor:
        """The score, from one image's outputs."""
        if self.span:
            return outputs[slice(*self.span)].sum()
        if self.function is None:
            assert self.index is not None, "bind the top class to the clean image first"
            return outputs[self.index] - (0 if self.against is None else outputs[self.against])
        score = self.function(outputs[None])
        if not isinstance(score, Tensor) or score.numel() != 1 or (outputs.requires_grad and not score.requires_grad):
            raise InputError("A target function must return a tensor with one differentiable number for each image.")
        return score.reshape(())

    def label(self, model: Model) -> str:
        if self.span:
            return "".join((model.labels or [])[slice(*self.span)]).strip()
        if self.function:
            return getattr(self.function, "__name__", "function").replace("<lambda>", "function")
        names = [
            model.labels[i] if model.labels else f"output {i}" for i in (self.index, self.against) if i is not None
        ]
        return names[0] if len(names) == 1 else " vs ".join(map(short, names))

    def probability(self, model: Model, outputs: Tensor) -> float | None:
        probabilities = model.probabilities(outputs[None]) if self.is_class else None
        return None if probabilities is None else probabilities[0, self.index].item()

    def outline(self, model: Model, pixels: Tensor) -> Tensor | None:
        """Return a mask of the part of the input that the target refers to, if there is one."""
        return None
