"""The errors and warnings of vitscope, and helpers for their messages."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Bad input or usage. The message is one line that names the cause and the remedy."""


class MissingRuleWarning(UserWarning):
    """The model has a non-linear operation with no LRP rule, so the plain gradient is used for that operation."""


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    """Return a sentence that suggests the closest known words, or `otherwise` if none is close."""
    by_fold = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(word.casefold(), by_fold, n=3)
    return f"Did you mean {' or '.join(repr(by_fold[name]) for name in near)}?" if near else otherwise


def first_line(error: BaseException) -> str:
    """Return the start of another library's error message, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def check_choice(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        remedy = did_you_mean(str(name), known, f"Use one of {', '.join(known)}.")
        raise InputError(f"There is no {kind} {name!r}. {remedy}")


def check_counts(**counts: int | None) -> None:
    """Raise unless each count is at least 1. None means the default, and passes."""
    for name, value in counts.items():
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}. Give 1 or more.")
