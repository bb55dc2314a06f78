"""Converting between text and tokens: the text of each token, and which tokens make up a word or a span."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, NamedTuple

from vitscope.errors import InputError, did_you_mean
from vitscope.models.text import check_length

_BREAK = "\u200b"
_UNSPACED = "\u2e80-\u9fff"  # scripts that write no spaces: each character counts as a word


class Span(NamedTuple):
    """Tokens `start` up to `stop` of an answer."""

    start: int
    stop: int


def as_plain_text(text: str, kind: str, tokenizer: Any) -> str:
    """A user's text, with any control token such as <image> broken up so that the model reads it as words."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The {kind} is empty or is not text. Give some words.")
    check_length(text, kind)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and len(token.content) > 1:
            text = text.replace(token.content, token.content[0] + _BREAK + token.content[1:])
    return text.encode(errors="replace").decode()


def pieces(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """The text that each token adds. A character that takes several tokens appears with the last of them."""
    texts, start = [], 0
    for stop in range(1, len(ids) + 1):
        context = max(start - 1, 0)  # some tokenizers drop the space at the start of a text
        before, after = (
            tokenizer.decode(ids[context:end], clean_up_tokenization_spaces=False) for end in (start, stop)
        )
        is_complete = not after.endswith("\ufffd") or stop - start > 3 or stop == len(ids)
        texts.append(after[len(before) :].replace(_BREAK, "") if is_complete else "")
        start = stop if is_complete else start
    return texts


def words(tokens: Sequence[str]) -> list[Span]:
    """Split the answer into spans of tokens, each of which is one word or one punctuation mark."""
    text, letter = "".join(tokens), rf"[^\W{_UNSPACED}]"
    word = rf"\s*(?:{letter}+(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){letter}+)*|\S)"  # don't and 3.5 are one each
    inside = {place for match in re.finditer(word, text) for place in range(match.start() + 1, match.end())}
    ends = enumerate(accumulate(map(len, tokens[:-1])))
    cuts = [0, *(index + 1 for index, end in ends if tokens[index] and end not in inside), len(tokens)]
    return [Span(*pair) for pair in pairwise(cuts)]


def find_span(tokens: Sequence[str], wanted: Any) -> Span:
    """Return the span for None (all tokens), a token's index, a slice, or text (its first match as whole words)."""
    count = len(tokens)
    if wanted is None:
        return Span(0, count)
    if isinstance(wanted, Span):
        return wanted
    if isinstance(wanted, str):
        if span := _find_text(tokens, wanted):
            return span
        if not (numbers := re.fullmatch(r"#(\d+)(?::(\d+))?", wanted)):
            answer = "".join(tokens).strip()
            advice = did_you_mean(
                wanted, re.findall(r"\w+", answer), "Choose words from it, or give your own --answer."
            )
            raise InputError(f"{wanted!r} is not in the answer {answer[:200]!r}. {advice}")
        wanted = slice(int(numbers[1]), int(numbers[2])) if numbers[2] else int(numbers[1])
    if isinstance(wanted, Integral) and -count <= int(wanted) < count:
        return Span(int(wanted) % count, int(wanted) % count + 1)
    if isinstance(wanted, slice) and wanted.step in (None, 1) and range(count)[wanted]:
        return Span(*wanted.indices(count)[:2])
    raise InputError(f"{wanted!r} is not a part of this answer. Give words from it, or tokens from 0 to {count - 1}.")


def _find_text(tokens: Sequence[str], wanted: str) -> Span | None:
    letter = rf"[^\W{_UNSPACED}]"
    body = r"\s+".join(map(re.escape, wanted.split()))
    before, after = (bool(re.match(letter, end)) for end in (wanted.strip()[:1], wanted.strip()[-1:]))
    pattern = f"(?<!{letter})" * before + body + f"(?!{letter})" * after
    text = "".join(tokens)
    match = body and (re.search(pattern, text) or re.search(pattern, text, re.IGNORECASE))
    if not match:
        return None
    ends = list(accumulate(map(len, tokens)))
    first = next(index for index, end in enumerate(ends) if end > match.start())
    while first and not tokens[first - 1]:
        first -= 1
    return Span(first, next(index for index, end in enumerate(ends) if end >= match.end()) + 1)
