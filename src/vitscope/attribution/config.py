"""The options that say what to ask a vision-language model. Every job that makes heatmaps shares them."""

from dataclasses import dataclass

from vitscope.runs.config import Config, option
from vitscope.vlm.question import MAX_TOKENS, Question

_PANEL = "Vision-language models"


@dataclass(frozen=True, kw_only=True)
class QuestionConfig(Config):
    prompt: str | None = option(None, "What to ask the model about the image.", panel=_PANEL)
    answer: str | None = option(None, "Explain this answer instead of one that the model generates.", panel=_PANEL)
    tiles: bool = option(True, "With --no-tiles the model sees the photo as one tile, which is faster.", panel=_PANEL)
    max_tokens: int = option(MAX_TOKENS, "The maximum number of tokens to generate.", minimum=1, panel=_PANEL)
    checkpoint: bool | None = option(
        None, "Use gradient checkpointing to save memory. Default: if a pass would keep over 4 GB.", panel=_PANEL
    )

    @property
    def question(self) -> Question:
        return Question(self.prompt, self.answer, self.tiles, self.max_tokens, self.checkpoint)
