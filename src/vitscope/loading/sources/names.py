"""What a model's name says: which library builds it, and from what."""

import json
import os
import re
from pathlib import Path
from typing import Any

from vitscope.errors import InputError
from vitscope.loading.adapters import ADAPTER_CONFIG, is_adapter_folder
from vitscope.models.hub import hub_file
from vitscope.models.provenance import CODE_NAME, is_code

_LOCAL = re.compile(r"(?:timm/|(open_clip/))?local-dir:(.+)")
_OPEN_CLIP_CONFIG = "open_clip_config.json"


def absolute(name: str) -> str:
    """Make any local path in the name absolute, so that a stored name works from any folder."""
    if code := CODE_NAME.fullmatch(name):
        return f"{os.path.abspath(code[1])}:{code[2]}"
    if local := _LOCAL.fullmatch(name):
        folder = os.path.abspath(os.path.expanduser(local[2]))
        return f"open_clip/local-dir:{folder}" if local[1] else folder
    return os.path.abspath(name) if os.path.exists(name) else name


def parse(name: str, revision: str | None) -> tuple[str, str]:
    """Return the library, and the name by which that library knows the model."""
    name = absolute(name) if _LOCAL.fullmatch(name) else name
    library, identifier = _parse(name, revision)
    on_hub = identifier.startswith("hf-hub:") or (library in ("transformers", "peft") and not os.path.isdir(name))
    if revision and not (on_hub or (library == "timm" and ":" not in identifier)):
        raise InputError(f"{name} is not a hub id, so it has no revisions. Leave out --revision.")
    return library, identifier


def _parse(name: str, revision: str | None) -> tuple[str, str]:
    if is_code(name):
        return "code", name
    if os.path.isdir(name):
        return _parse_folder(name)
    if name.endswith(".py"):
        raise InputError(f"Say which function of {name} builds the model, as in {name}:build_model.")
    if os.path.isfile(name):
        raise InputError(
            f"{name} is a file. Name its architecture: --model timm/NAME or torchvision/NAME, with --weights."
        )
    prefix, _, rest = name.partition("/")
    if prefix in ("timm", "torchvision", "open_clip"):
        return prefix, rest
    if name.startswith(("hf-hub:", "hf_hub:")):
        repository, _, pinned = name.partition(":")[2].partition("@")
        is_open_clip = hub_file(repository, _OPEN_CLIP_CONFIG, revision or pinned or None)
        return "open_clip" if is_open_clip else "timm", f"hf-hub:{name.partition(':')[2]}"
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"The model folder {name} does not exist. Check the path.")
    return _parse_hub_id(name, revision)


def _parse_folder(name: str) -> tuple[str, str]:
    folder = Path(name)
    if is_adapter_folder(folder):
        return "peft", name
    if (folder / _OPEN_CLIP_CONFIG).is_file() and not (folder / "config.json").is_file():
        return "open_clip", f"local-dir:{name}"
    return ("timm", f"local-dir:{name}") if _is_timm_config(read_config(folder)) else ("transformers", name)


def _parse_hub_id(name: str, revision: str | None) -> tuple[str, str]:
    if config := hub_file(name, "config.json", revision):
        return ("timm", f"hf-hub:{name}") if _is_timm_config(read_config(config.parent)) else ("transformers", name)
    if hub_file(name, ADAPTER_CONFIG, revision):
        return "peft", name
    if hub_file(name, _OPEN_CLIP_CONFIG, revision):
        return "open_clip", f"hf-hub:{name}"
    return "transformers", name  # its loader then reports why the model is unavailable


def _is_timm_config(config: dict[str, Any]) -> bool:
    return "architecture" in config and not config.get("architectures")


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{folder} has no readable config.json. Give a folder from save_pretrained or vitscope probe."
        ) from error
