"""transformers' models: a hub id, or a folder from `save_pretrained`."""

import copy
import inspect
import re
from contextlib import suppress
from typing import Any

from torch import nn

from vitscope.errors import InputError, did_you_mean, first_line
from vitscope.loading.sources.source import Source, build_on_meta
from vitscope.loading.weights import State, WeightsFile
from vitscope.models.hub import Repository, check_access, quiet_transformers
from vitscope.vlm.families import writes_text

SUGGESTED = ("google/vit-base-patch16-224", "facebook/dinov2-small", "google/siglip2-base-patch16-224")
_TASKS = "ImageClassification", "SemanticSegmentation", "DepthEstimation", "ObjectDetection", "VideoClassification"
_NO_TASK = re.compile("MaskedImageModeling|PreTraining|Backbone$")  # for these checkpoints, the base model is loaded
_UNREAD = "pooler.dense", "mask_token"  # checkpoints may lack these


def build(source: Source) -> nn.Module:
    repository = Repository(source.name, source.revision)
    with quiet_transformers():
        config = _config(repository, source.model_args)
        kind = _saved_class(config)
        if not any(name.startswith("pixel_values") for name in inspect.signature(kind.forward).parameters):
            raise InputError(
                f"{source.name} is a {config.model_type} model, not a Vision Transformer. "
                f"Choose one, such as {SUGGESTED[0]}."
            )
        module = _from_file(source, config, kind) if source.file else _pretrained(source, repository, config, kind)
    module.name_or_path = module.config.name_or_path = source.name
    module.repositories = [repository]
    return module


def _config(repository: Repository, model_args: dict[str, Any]) -> Any:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(repository.name, trust_remote_code=False, **repository.options)
    except (OSError, ValueError) as error:
        check_access(error, repository.name)
        if isinstance(error, ValueError) and re.search("custom code|does not recognize", str(error)):
            raise InputError(
                f"transformers has no class for {repository.name}, and a checkpoint's own code is never run. "
                "Build it in your own function, and give --model FILE.py:FUNCTION."
            ) from error
        advice = did_you_mean(repository.name, SUGGESTED, "Give a hub id, a folder, timm/NAME or torchvision/NAME.")
        raise InputError(
            f"Cannot load the model {repository.name!r}: it does not exist, is private, or the hub is out of reach. "
            f"{advice}"
        ) from error
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{repository.name} is quantised, so it has no usable gradient. Load the unquantised checkpoint."
        )
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0  # its encoder would hide most of each image, as in pretraining
    known = [name for name in config.to_dict() if not name.startswith("_")]
    for name, value in model_args.items():
        if name not in known:
            advice = did_you_mean(name, known, "See its config.json.")
            raise InputError(f"The config of {repository.name} has no option {name!r}. {advice}")
        try:
            setattr(config, name, value)
        except Exception as error:  # a config's validation has error classes of its own
            raise InputError(f"The config does not take {name}={value!r}. Check --model-args.") from error
    return config


def _saved_as(config: Any) -> str:
    return str((config.architectures or [""])[0])


def _auto_class(task: str, config: Any) -> Any:
    """Return transformers' class for this task and config, or None. With no task, return the base model's class."""
    import transformers

    kinds = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")._model_mapping.get(type(config), None)
    return kinds[0] if isinstance(kinds, tuple | list) else kinds


def _saved_class(config: Any) -> Any:
    """Return the checkpoint's own class, with its task's head. A pretraining head, as for masked images, is dropped."""
    import transformers

    saved_as = _saved_as(config)
    if writes_text(config):
        return _auto_class("ImageTextToText", config)
    if hasattr(transformers, saved_as) and not _NO_TASK.search(saved_as):
        return getattr(transformers, saved_as)
    task = next((task for task in _TASKS if task in saved_as), "")
    if kind := _auto_class(task, config) or _auto_class("", config) or getattr(transformers, saved_as, None):
        return kind
    raise InputError(
        f"transformers has no base model class for {config.model_type}. Pass the live module to vitscope.load."
    )


def _pretrained(source: Source, repository: Repository, config: Any, kind: Any) -> Any:
    import transformers

    name, saved_as, replaced = source.name, _saved_as(config), dict[str, Any]()
    if source.adapter:  # it may have been trained under a new head, which it holds
        replaced = source.adapter.state
        named = getattr(transformers, source.adapter.base_class, None)
        has_head = None if writes_text(config) else _class_with_head(config, kind, WeightsFile(name, replaced))
        kind = named or has_head or kind
        _fit_labels(config, _on_meta(kind, config), replaced)
    try:
        module, report = kind.from_pretrained(name, config=config, **_loading_options(source), **repository.options)
    except Exception as error:  # each weight format fails with an error class of its own
        check_access(error, name)
        remedy = "Check --model-args." if source.model_args else "Download or save it again."
        raise InputError(f"Cannot load the weights of {name}: {first_line(error)}. {remedy}") from error
    if missing := [key for key in _missing_weights(module, report) if key not in replaced]:
        remedy = "Check --model-args." if source.model_args else "Save the whole model again."
        remedy = "Train the adapter with its head in modules_to_save." if source.adapter else remedy
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. {remedy}")
    if saved_as and not hasattr(transformers, saved_as) and report["unexpected_keys"]:
        raise InputError(
            f"{name} was saved from your own class {saved_as}, with extra weights such as "
            f"{min(report['unexpected_keys'])}. Build it in Python and pass the live module to vitscope.load."
        )
    return module


def _from_file(source: Source, config: Any, kind: Any) -> Any:
    """Take the config and processor from the name, and the weights from the file. transformers renames old keys."""
    file = source.file
    assert file is not None
    if not writes_text(config):
        kind = _class_with_head(config, kind, file) or _auto_class("", config) or kind
    empty = _on_meta(kind, config)
    state = file.state_for(empty)
    _fit_labels(config, empty, state)
    module, report = kind.from_pretrained(None, config=config, state_dict=dict(state), **_loading_options(source))
    for key, stored, wanted in sorted(report["mismatched_keys"])[:1]:
        raise InputError(
            f"In {file.name}, {key} has the shape {tuple(stored)}, but {source.name} needs {tuple(wanted)}. "
            "Name the model that it was trained from, or change its config with --model-args."
        )
    file.check_fit(empty, source.name, _missing_weights(module, report), sorted(report["unexpected_keys"]))
    return module


def _loading_options(source: Source) -> dict[str, Any]:
    """With these options, transformers reports weights of the wrong shape, and the caller refuses them."""
    return {"dtype": source.dtype, "use_kernels": False, "output_loading_info": True, "ignore_mismatched_sizes": True}


def _missing_weights(module: Any, report: dict[str, Any]) -> list[str]:
    """Return the weights that the checkpoint lacks. If only a pooler is missing, as after pretraining, remove it."""
    keys = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    keys = {key for key in keys if not any(part in key for part in _UNREAD)}
    if keys and all(key.startswith("pooler.layernorm.") for key in keys):
        module.pooler = None
        return []
    return sorted(keys)


def _on_meta(kind: Any, config: Any) -> Any:
    return build_on_meta(lambda: kind(copy.deepcopy(config)))


def _class_with_head(config: Any, saved: Any, file: WeightsFile) -> Any:
    """Among the classes for this config whose head is in the file, return the one that uses the most weights."""
    counts = {}
    for kind in filter(None, dict.fromkeys([saved, *(_auto_class(task, config) for task in _TASKS)])):
        with suppress(ValueError, TypeError, AttributeError, IndexError, ImportError):  # the config does not suit it
            empty = _on_meta(kind, config)
            given = file.keys_for(empty)
            if any(not key.startswith(f"{empty.base_model_prefix}.") for key in given):
                counts[kind] = len(given)
    return max(counts, key=counts.__getitem__, default=None)


def _fit_labels(config: Any, empty: Any, state: State) -> None:
    """Set the config's number of labels to match these weights. A detector has one more output, for "no object"."""
    outputs = config.num_labels, config.num_labels + 1
    for key, usual in reversed(empty.state_dict().items()):
        if key in state and usual.ndim and len(usual) in outputs and len(state[key]) != len(usual):
            config.num_labels += len(state[key]) - len(usual)
            return
