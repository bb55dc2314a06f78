"""`Question`: what to ask a vision-language model about every photo."""

from dataclasses import dataclass

MAX_TOKENS = 32  # of a generated answer, by default


@dataclass(frozen=True)
class Question:
    """`vitscope.explain` documents the fields. For a model that writes no text, `prompt` and `answer` must be None."""

    prompt: str | None = None
    answer: str | None = None
    tiles: bool = True
    max_tokens: int = MAX_TOKENS
    checkpoint: bool | None = None


NO_QUESTION = Question()
