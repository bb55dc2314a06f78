"""What vitscope needs to know about each kind of vision-language model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from vitscope.errors import InputError
from vitscope.tracing.families import Family
from vitscope.vlm import canvas


@dataclass(frozen=True)
class LanguageFamily:
    """Where a vision-language model keeps its parts. Paths start at the `...ForConditionalGeneration` module.

    Attributes:
        tower: The vision tower's family. Its name is the `model_type` in the model's config.
        tower_at: The path of the vision tower.
        layers: The path of the language model's blocks.
        options: Returns the image processor's arguments, with or without tiles.
        layout: Assembles the processor's output into a canvas.
    """

    tower: Family
    tower_at: str
    layers: str
    options: Callable[[Any, bool], dict[str, Any]]
    layout: Callable[[canvas.Processed], canvas.Canvas]


_LLAVA = LanguageFamily(
    Family("llava", nn.Module, "encoder.layers", "self_attn", "mlp"),
    "model.vision_tower",
    "model.language_model.layers",
    canvas.llava_options,
    canvas.llava,
)
_QWEN = LanguageFamily(
    Family("qwen2_5_vl", nn.Module, "blocks", "attn", "mlp"),
    "model.visual",
    _LLAVA.layers,
    canvas.qwen_options,
    canvas.qwen,
)
_IDEFICS = LanguageFamily(
    replace(_LLAVA.tower, name="idefics3"),
    "model.vision_model",
    "model.text_model.layers",
    canvas.idefics3_options,
    canvas.idefics3,
)
_GEMMA = replace(
    _LLAVA, tower=replace(_LLAVA.tower, name="gemma3"), options=canvas.gemma3_options, layout=canvas.gemma3
)
_SMOLVLM2 = replace(_IDEFICS, tower=replace(_IDEFICS.tower, name="smolvlm"))
_QWEN3 = replace(_QWEN, tower=replace(_QWEN.tower, name="qwen3_vl"))

LANGUAGE_FAMILIES = {record.tower.name: record for record in (_IDEFICS, _SMOLVLM2, _QWEN, _QWEN3, _GEMMA, _LLAVA)}


def writes_text(config: Any) -> bool:
    """Whether a transformers config describes a vision-language model. Raise if its family is not supported."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as KNOWN

    kind = getattr(config, "model_type", None)
    if kind in KNOWN and kind not in LANGUAGE_FAMILIES:
        raise InputError(
            f"vitscope does not know the vision-language family {kind}. Use one of {', '.join(LANGUAGE_FAMILIES)}."
        )
    return kind in LANGUAGE_FAMILIES
