"""Building a network from a name: a hub id, a folder, timm/NAME, torchvision/NAME or open_clip/NAME."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscope.data.preprocess import Size
from vitscope.errors import InputError, did_you_mean, first_line
from vitscope.models.families import find_backbone
from vitscope.models.hub import check_obtainable, local_only, quiet_transformers
from vitscope.models.language.families import writes_text
from vitscope.models.weights import class_count, fill, read_weights

SUGGESTED = ("google/vit-base-patch16-224", "facebook/dinov2-small", "google/siglip2-base-patch16-224")


def build(name: str, weights: Path | None, size: Size | None, dtype: torch.dtype = torch.float32) -> nn.Module:
    prefix, _, rest = name.partition("/")
    if not Path(name).is_dir():
        if prefix == "timm":
            return _timm(rest, weights, size)
        if prefix == "torchvision":
            return _torchvision(rest, weights, size)
        if prefix == "open_clip":
            return _open_clip(rest, weights, size)
    if weights:
        raise InputError(
            "--weights goes with timm/NAME, torchvision/NAME or open_clip/NAME. "
            "For a transformers model, give --model the folder from save_pretrained."
        )
    return _transformers(name, size, dtype)


def _transformers(name: str, size: Size | None, dtype: torch.dtype) -> nn.Module:
    import transformers

    if Path(name).is_file():
        raise InputError(
            f"{name} is a file. Name its architecture: --model timm/NAME or torchvision/NAME, with --weights."
        )
    if Path(name).is_dir() and _folder_config(Path(name)).keys() & {"architecture", "architectures"} == {
        "architecture"
    }:
        return _timm(f"local-dir:{name}", None, size)
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"The model folder {name} does not exist. Check the path.")
    with quiet_transformers():
        local = local_only(name)
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, local_files_only=local)
        except (OSError, ValueError) as error:
            advice = did_you_mean(name, SUGGESTED, "Give a hub id, a folder, timm/NAME or torchvision/NAME.")
            raise InputError(
                f"Cannot load the model {name!r}: it is unknown, private or out of reach. {advice}"
            ) from error
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised, so it has no usable gradient. Load the unquantised checkpoint.")
        if config.model_type == "timm_wrapper":
            if not config.architectures:
                check_obtainable(name, name)
                return _timm(f"hf-hub:{name}", None, size)
        elif not hasattr(getattr(config, "vision_config", config), "patch_size"):
            raise InputError(
                f"{name} is a {config.model_type} model, not a Vision Transformer. Choose one, such as {SUGGESTED[0]}."
            )
        saved_as = (config.architectures or [""])[0]
        # Pretraining heads, as for masked images, are left behind: only classifiers and projections are read.
        with_head = "ImageClassification" in saved_as or saved_as.endswith("WithProjection")
        kind = getattr(transformers, saved_as, None) if with_head else transformers.AutoModel
        if writes_text(config):
            kind = transformers.AutoModelForImageTextToText
        try:
            module, report = (kind or transformers.AutoModelForImageClassification).from_pretrained(
                name, dtype=dtype, use_kernels=False, output_loading_info=True, local_files_only=local
            )
        except Exception as error:  # each weight format fails with an error class of its own
            raise InputError(
                f"Cannot load the weights of {name}: {first_line(error)}. Download or save it again."
            ) from error
    if missing := sorted(
        key for key in report["missing_keys"] if "pooler.dense" not in key and "mask_token" not in key
    ):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model again.")
    if saved_as and not hasattr(transformers, saved_as) and report["unexpected_keys"]:
        raise InputError(
            f"{name} was saved from your own class {saved_as}, with extra weights such as "
            f"{min(report['unexpected_keys'])}. Build it in Python and pass the live module to vitscope.load."
        )
    result: nn.Module = module
    return result


def _folder_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{folder} has no readable config.json. Give a folder from save_pretrained or vitscope probe."
        ) from error


def _timm(name: str, weights: Path | None, size: Size | None) -> nn.Module:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"timm has no model {name!r}. {did_you_mean(name, timm.list_models(), 'See timm.list_models().')}"
        )
    if ":" not in name:
        with torch.device("meta"):  # costs nothing, and refuses a convolutional network before it is downloaded
            family, _ = find_backbone(timm.create_model(name.split(".")[0]))
        if weights is None:
            with suppress(RuntimeError):  # an unknown tag, which create_model reports
                check_obtainable(getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None), f"timm/{name}")
    options: dict[str, Any] = {"img_size": size} if size else {}
    state = read_weights(weights) if weights else None
    if state is not None:
        options["num_classes"] = class_count(state, ("head.weight", "head.fc.weight"))
        if "fc_norm.weight" in state and "attn_pool.latent" not in state and ":" not in name and not family.windowed:
            options["global_pool"] = "avg"  # how MAE-style fine-tuning leaves a ViT
    try:
        module: nn.Module = timm.create_model(name, pretrained=state is None, **options)
    except Exception as error:  # the hub's client raises many kinds
        raise InputError(
            f"Cannot load timm/{name}: {first_line(error)}. Check the name, or give --weights FILE."
        ) from error
    if state is not None and weights:
        fill(module, state, weights, f"timm/{name}")
    return module


def _torchvision(name: str, weights: Path | None, size: Size | None) -> nn.Module:
    from torchvision import models

    known = models.list_models(include="vit_*")
    if name not in known:
        raise InputError(
            f"torchvision has no ViT {name!r}. {did_you_mean(name, known, 'It has ' + ', '.join(known) + '.')}"
        )
    if size and size[0] != size[1]:
        raise InputError("torchvision's ViT takes only square images. Give --image-size one number.")
    module: Any
    if weights is None:
        released = models.get_model_weights(name).DEFAULT
        try:
            module = models.get_model(name, weights=released)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot download torchvision/{name}: {first_line(error)}. Give --weights FILE."
            ) from error
        module.released_weights = released
        return module
    state = read_weights(weights)
    # Fine-tuning recipes replace either `heads.head` or all of `heads`.
    state = {
        {"heads.weight": "heads.head.weight", "heads.bias": "heads.head.bias"}.get(k, k): v for k, v in state.items()
    }
    classes = class_count(state, ("heads.head.weight",))
    module = models.get_model(name, num_classes=max(classes, 1), **({"image_size": size[0]} if size else {}))
    if not classes:
        module.heads = nn.Identity()
    fill(module, state, weights, f"torchvision/{name}")
    return module


def _open_clip(name: str, weights: Path | None, size: Size | None) -> nn.Module:
    """`name` is ARCHITECTURE/TAG, or ARCHITECTURE with a weights file."""
    try:
        import open_clip
    except ImportError as error:
        raise InputError("open_clip is not installed. Run: pip install open_clip_torch") from error
    architecture, _, tag = name.partition("/")
    if architecture not in open_clip.list_models():
        advice = did_you_mean(architecture, open_clip.list_models(), "See open_clip.list_models().")
        raise InputError(f"open_clip has no model {architecture!r}. {advice}")
    if not (tag or weights):
        raise InputError(f"Say which weights to use: open_clip/{architecture}/TAG, or --weights FILE.")
    if weights is None:
        check_obtainable(open_clip.get_pretrained_cfg(architecture, tag).get("hf_hub"), f"open_clip/{name}")
    try:
        module: Any = open_clip.create_model(architecture, pretrained=str(weights or tag), force_image_size=size)
    except Exception as error:  # the hub's client raises many kinds
        raise InputError(
            f"Cannot load open_clip/{name}: {first_line(error)}. See open_clip.list_pretrained()."
        ) from error
    module.make_tokenizer = lambda: open_clip.get_tokenizer(architecture)
    return module
