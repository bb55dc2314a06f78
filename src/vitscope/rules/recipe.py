"""`LRP`: which rule each operation gets."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Literal

from vitscope.errors import InputError, check_choice

Gamma = float | tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class LRP:
    """Your own recipe of LRP rules, to pass as the `method` of `explain` or `evaluate`.

    The defaults are those of the method `reslrp-gamma`. A γ of 0 gives the plain rule. The residual, attention and MLP
    γ can each be a tuple, whose values are spread evenly from the first block to the last.

    Args:
        attention: The rule for attention. "cp" holds the attention weights constant, "attnlrp" sends half the relevance
            through them, and "plain" keeps the ordinary gradient.
        residual_gamma: The γ of the residual additions.
        patch_gamma: The γ of the patch embedding.
        mlp_gamma: The γ of the MLPs' linear layers, and of a stem's convolutions that do not cut patches.
        attention_gamma: The γ of the linear layers in attention.
        head_gamma: The γ of the head's linear layers.
        norm: False keeps the ordinary gradient in the normalisation layers.
        language_attention: The attention rule in the language model of a vision-language model. That part gets no γ.

    Example:
        ```python
        recipe = vitscope.LRP(attention="attnlrp", residual_gamma=0.5)
        vitscope.explain("google/vit-base-patch16-224", "photo.jpg", method=recipe)
        ```
    """

    attention: Literal["cp", "attnlrp", "plain"] = "cp"
    residual_gamma: Gamma = 1.0
    patch_gamma: float = 0.25
    mlp_gamma: Gamma = 0.05
    attention_gamma: Gamma = 0.05
    head_gamma: float = 0.05
    norm: bool = True
    language_attention: Literal["cp", "attnlrp", "plain"] = "attnlrp"

    def __post_init__(self) -> None:
        for rule in (self.attention, self.language_attention):
            check_choice("attention rule", rule, ("cp", "attnlrp", "plain"))
        for kind in ("residual", "patch", "mlp", "attention", "head"):
            given = getattr(self, f"{kind}_gamma")
            values = given if isinstance(given, tuple) and given else (given,)
            if not all(isinstance(value, numbers.Real) and 0 <= float(value) < math.inf for value in values):
                raise InputError(f"{kind}_gamma is {given!r}. Give a number of 0 or more.")

    def gamma(self, kind: str, block: int, blocks: int) -> float:
        """Return the γ for one `kind` of layer, such as "mlp", in block number `block` of `blocks`."""
        given: Gamma = getattr(self, f"{kind}_gamma")
        return given[min(max(block, 0), blocks - 1) * len(given) // blocks] if isinstance(given, tuple) else given


def without_linear_gamma(attention: Literal["cp", "attnlrp", "plain"], residual_gamma: float = 0) -> LRP:
    return LRP(
        attention=attention, residual_gamma=residual_gamma, patch_gamma=0, mlp_gamma=0, attention_gamma=0, head_gamma=0
    )


ATTNLRP = without_linear_gamma("attnlrp")
CP_LRP = replace(without_linear_gamma("cp"), language_attention="cp")
RESLRP = without_linear_gamma("attnlrp", residual_gamma=1)
RESLRP_GAMMA = LRP()
