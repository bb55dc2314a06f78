"""An architecture's own options, as the command line spells them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vitscope.errors import InputError

_BEFORE_A_NAME = re.compile(r"[,\s]+(?=[^\W\d]\w*\s*=)")
_EXAMPLE = "Give NAME=VALUE pairs, as in global_pool=avg,fc_norm=false."


def read_model_args(given: str | Mapping[str, Any]) -> dict[str, Any]:
    """Read a mapping, a JSON object, or NAME=VALUE pairs. The values must be valid JSON, because they are stored."""
    if isinstance(given, str):
        parsed = _value(given)
        given = parsed if isinstance(parsed, dict) else dict(map(_pair, _BEFORE_A_NAME.split(given.strip())))
    try:
        return dict(json.loads(json.dumps(dict(given))))
    except (TypeError, ValueError) as error:
        raise InputError(
            "model_args takes names with numbers, strings and lists. For other values, pass the live module."
        ) from error


def _pair(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"{text!r} is not a valid entry for --model-args. {_EXAMPLE}")
    return name, _value(value)


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text
