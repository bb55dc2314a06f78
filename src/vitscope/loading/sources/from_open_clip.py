"""open_clip's models: ARCHITECTURE/TAG, ARCHITECTURE with a weights file, hf-hub:ID and local-dir:FOLDER."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from vitscope.errors import InputError, check_choice, did_you_mean, first_line
from vitscope.loading.sources.source import Source
from vitscope.models.hub import check_access, check_obtainable

_PREPROCESSING = "mean", "std", "interpolation", "resize_mode", "fill_color"


def build(source: Source) -> nn.Module:
    try:
        import open_clip
    except ImportError as error:
        raise InputError("open_clip is not installed. Run: pip install open_clip_torch") from error
    source.refuse_model_args("weights_only", "cache_dir", *(name for name in source.model_args if "pretrained" in name))
    if source.name.startswith(("hf-hub:", "local-dir:")):
        name, options = _with_own_config(source), dict[str, Any]()
    else:
        name, options = _registered(source, open_clip)
    if source.file:
        options |= {"pretrained": None, "load_weights": False, "pretrained_text": False}
    try:
        with _without_warnings():
            module: Any = open_clip.create_model(
                name,
                require_pretrained=not source.file,
                **{"force_image_size": source.size} | options | source.model_args,
            )
    except Exception as error:  # the hub's client raises many kinds
        check_access(error, source.name)
        raise InputError(
            f"Cannot load open_clip/{source.name}: {first_line(error)}. See open_clip.list_pretrained()."
        ) from error
    if source.file:
        _fill(module, source)
    module.make_tokenizer = lambda: open_clip.get_tokenizer(name)
    return module


def _with_own_config(source: Source) -> str:
    """Return open_clip's name for a hub model or a folder, which brings its own config."""
    from huggingface_hub import snapshot_download

    schema, _, repository = source.name.partition(":")
    repository, _, revision = repository.partition("@")
    if schema == "local-dir":
        return source.name
    check_obtainable(repository, source.name)
    if not (source.revision or revision):
        return source.name
    try:  # open_clip takes no revision
        files = ["open_clip_*", "*.json", "*.txt", "*.model"]
        return f"local-dir:{snapshot_download(repository, revision=source.revision or revision, allow_patterns=files)}"
    except Exception as error:  # the hub's client raises many kinds
        check_access(error, repository)
        raise InputError(f"Cannot download {repository}: {first_line(error)}. Check the name.") from error


def _registered(source: Source, open_clip: Any) -> tuple[str, dict[str, Any]]:
    """Return the architecture, and the options that select its tag's weights, activation and preprocessing."""
    architecture, _, tag = source.name.partition("/")
    if architecture not in open_clip.list_models():
        advice = did_you_mean(architecture, open_clip.list_models(), "See open_clip.list_models().")
        raise InputError(f"open_clip has no model {architecture!r}. {advice}")
    if not tag:
        if not source.file:
            raise InputError(f"Say which weights to use: open_clip/{architecture}/TAG, or --weights FILE.")
        return architecture, {}
    if not (release := open_clip.get_pretrained_cfg(architecture, tag)):
        if not (tags := open_clip.list_pretrained_tags_by_model(architecture)):
            raise InputError(f"open_clip has no tags for {architecture}. Leave out the tag, and give --weights FILE.")
        check_choice(f"{architecture} tag", tag, tags)
    if not source.file:
        check_obtainable(release.get("hf_hub"), f"open_clip/{source.name}")
    return architecture, {
        "pretrained": tag,
        "force_quick_gelu": release.get("quick_gelu", False),
        "force_preprocess_cfg": {key: release[key] for key in _PREPROCESSING if key in release},
    }


def _fill(module: Any, source: Source) -> None:
    """open_clip reads its own checkpoints, and converts older layouts. Any other file is searched for the model."""
    import open_clip

    assert source.file is not None
    if source.weights_key is None:
        try:
            open_clip.load_checkpoint(module, str(source.weights), strict=True, weights_only=True)
        except Exception:  # its readers fail in many ways, and `fill` names what does not fit
            pass
        else:
            return
    source.file.fill(module, f"open_clip/{source.name}")


@contextmanager
def _without_warnings() -> Iterator[None]:
    """open_clip would warn that the model has no weights, although they are loaded right afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
