"""timm's models: NAME, NAME.TAG, hf-hub:ID and local-dir:FOLDER."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from vitscope.errors import InputError, did_you_mean, first_line
from vitscope.loading.sources.names import read_config
from vitscope.loading.sources.source import Source, build_on_meta
from vitscope.loading.weights import State, class_count
from vitscope.models.hub import check_access, check_obtainable, offline_if_unreachable

_CHUNKED = re.compile(r"\bblocks\.\d+\.(?=\d+\.(norm|attn|ls|mlp))")  # as DINOv2's training groups its blocks


def build(source: Source) -> nn.Module:
    import timm

    source.refuse_model_args("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir")
    name = source.name
    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"timm has no model {name!r}. {did_you_mean(name, timm.list_models(), 'See timm.list_models().')}"
        )
    options: dict[str, Any] = {"img_size": source.size} if source.size else {}
    module = _from_file(source, options) if source.file else _pretrained(source, options)
    if name.startswith("local-dir:"):  # timm drops the keys that it has no use for
        module.pretrained_cfg["problem_type"] = read_config(Path(name.partition(":")[2])).get("problem_type")
    return module


def _pretrained(source: Source, options: dict[str, Any]) -> Any:
    import timm

    name, pin = source.name, f"@{source.revision}" if source.revision else ""
    repository: str | None = None
    if name.startswith("hf-hub:"):
        repository = name.partition(":")[2]
        check_obtainable(repository, name)
    elif ":" not in name:
        with suppress(RuntimeError):  # an unknown tag, which create_model reports
            repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
            check_obtainable(repository, f"timm/{name}")
            if pin and repository:
                options = options | {"pretrained_cfg_overlay": {"hf_hub_id": repository + pin}}
    if source.adapter:
        heads = _classifiers(build_on_meta(lambda: _create(source, options)))
        options = options | {"num_classes": class_count(source.adapter.state, heads) or None}
    with offline_if_unreachable(repository):
        return _create(source, options, pretrained=True)


def _from_file(source: Source, options: dict[str, Any]) -> Any:
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    assert source.file is not None
    empty = build_on_meta(lambda: _create(source, options))
    is_vit = isinstance(empty, VisionTransformer)
    file = source.file.renamed(lambda key: _CHUNKED.sub("blocks.", key)) if is_vit else source.file
    state = file.state_for(empty)
    module = _create(source, options | _options_from_weights(state, empty))
    if is_vit and ("register_tokens" in state or "blocks.0.mlp.w12.weight" in state) and "mask_token" in state:
        state = checkpoint_filter_fn(state, module)  # DINOv2's own layout
    file.fill(module, f"timm/{source.name}", state)
    return module


def _options_from_weights(state: State, empty: Any) -> dict[str, Any]:
    """Infer from the weights how the architecture was set up."""
    options: dict[str, Any] = {"num_classes": class_count(state, _classifiers(empty))}
    first, usual = f"{empty.pretrained_cfg.get('first_conv')}.weight", empty.state_dict()
    if first in state and first in usual and state[first].ndim == 4 and state[first].shape[1] != usual[first].shape[1]:
        options["in_chans"] = state[first].shape[1]
    if "fc_norm.weight" in state and "fc_norm.weight" not in usual and "attn_pool.latent" not in state:
        options["global_pool"] = "avg"  # how MAE-style fine-tuning leaves a ViT
    return options


def _classifiers(module: Any) -> list[str]:
    named = module.pretrained_cfg.get("classifier") or ()
    return [f"{name}.weight" for name in (*([named] if isinstance(named, str) else named), "head", "head.fc")]


def _create(source: Source, options: dict[str, Any], pretrained: bool = False) -> Any:
    """The user's --model-args override the inferred `options`."""
    import timm

    pinned = source.revision and source.name.startswith("hf-hub:")
    name = f"{source.name.partition('@')[0]}@{source.revision}" if pinned else source.name
    try:
        return timm.create_model(name, pretrained=pretrained, **options | source.model_args)
    except Exception as error:  # the hub's client raises many kinds
        if isinstance(error, TypeError) and "img_size" in str(error) and "img_size" in options:  # it takes any size
            return _create(source, {key: value for key, value in options.items() if key != "img_size"}, pretrained)
        if isinstance(error, NotImplementedError | RuntimeError) and "meta" in str(error).lower():
            raise  # `build_on_meta` then builds it on the CPU
        check_access(error, name)
        remedy = "Check the name and --model-args." if source.model_args else "Check the name, or give --weights FILE."
        raise InputError(f"Cannot load timm/{source.name}: {first_line(error)}. {remedy}") from error
