"""torchvision's models: NAME, or NAME/WEIGHTS for other weights than its default."""

from typing import Any

from torch import nn

from vitscope.errors import InputError, check_choice, did_you_mean, first_line
from vitscope.loading.sources.source import Source, build_on_meta

_SIZED = {"vit_": "image_size", "maxvit_": "input_size"}  # these are built for one size, under this argument


def build(source: Source) -> nn.Module:
    from torchvision import models

    source.refuse_model_args("weights", "weights_backbone")
    name, _, tag = source.name.replace(".", "/").partition("/")
    if name not in (known := models.list_models()):
        advice = did_you_mean(name, known, "See torchvision.models.list_models().")
        raise InputError(f"torchvision has no model {name!r}. {advice}")
    releases = models.get_model_weights(name).__members__
    tag = tag.upper().rpartition("/")[2]
    check_choice(f"release of {name}'s weights", tag or "DEFAULT", releases)
    released = releases[tag or "DEFAULT"]
    module = _from_file(source, name, released) if source.file else _create(source, name, weights=released)
    if tag or not source.file:
        module.released_weights = released
    return module


def _from_file(source: Source, name: str, released: Any) -> Any:
    assert source.file is not None
    options: dict[str, Any] = {}
    if argument := next((argument for start, argument in _SIZED.items() if name.startswith(start)), None):
        height, width = source.size or released.transforms().crop_size[:1] * 2
        if argument == "image_size" and height != width:
            raise InputError("torchvision's ViT takes only square images. Give --image-size one number.")
        options[argument] = height if argument == "image_size" else (height, width)
    empty = build_on_meta(lambda: _create(source, name, **options))
    head = [path for path, layer in empty.named_modules() if isinstance(layer, nn.Linear)][-1:]
    state = source.file.state_for(empty)
    if head == ["heads.head"]:  # fine-tuning recipes replace either `heads.head` or all of `heads`
        renames = {"heads.weight": "heads.head.weight", "heads.bias": "heads.head.bias"}
        state = {renames.get(key, key): value for key, value in state.items()}
    module = _create(source, name, **options)
    for path in head:
        weight = state.get(f"{path}.weight")
        inputs = module.get_submodule(path).in_features
        layer = nn.Identity() if weight is None else nn.Linear(inputs, len(weight), f"{path}.bias" in state)
        module.set_submodule(path, layer)
    source.file.fill(module, f"torchvision/{name}", state)
    return module


def _create(source: Source, name: str, **options: Any) -> Any:
    from torchvision import models

    try:
        return models.get_model(name, **options | source.model_args)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"Cannot build torchvision/{name}: {first_line(error)}. Check --model-args and --image-size."
        ) from error
    except (OSError, RuntimeError) as error:
        if "weights" not in options:
            raise
        raise InputError(f"Cannot download torchvision/{name}: {first_line(error)}. Give --weights FILE.") from error
