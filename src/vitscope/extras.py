"""Optional dependencies."""

from importlib import import_module
from typing import Any

from vitscope.errors import InputError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional module, or raise an error that says which extra `purpose` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs vitscope's '{extra}' extra. Install it: pip install '.[{extra}]' in vitscope's folder."
        ) from error
