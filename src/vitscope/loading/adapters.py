"""PEFT adapters, such as LoRA. They are merged into the weights, so that the result is a plain network."""

import copy
import json
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vitscope.errors import InputError, first_line
from vitscope.extras import require
from vitscope.loading.placement import check_rules_can_run
from vitscope.loading.weights import WeightsFile
from vitscope.models.hub import Repository, hub_file, quiet_transformers, repositories_of
from vitscope.models.provenance import moved_along
from vitscope.tracing.calling import library
from vitscope.tracing.twins import replaced

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."  # every key in those files starts with it


def is_adapter_folder(folder: str | Path) -> bool:
    return (Path(folder) / ADAPTER_CONFIG).is_file()


@dataclass(frozen=True)
class Adapter:
    """A saved adapter. `state` holds its tensors, including any head, under their names in the base model."""

    repository: Repository
    folder: Path
    config: Any
    state: dict[str, Tensor]

    @classmethod
    def read(cls, name: str, revision: str | None) -> "Adapter":
        def fetch(file: str) -> Path | None:
            path = Path(name, file) if os.path.isdir(name) else hub_file(name, file, revision)
            return path if path and path.is_file() else None

        peft = require("peft", "peft", f"The adapter {name}")
        if not (weights := next(filter(None, map(fetch, _WEIGHTS)), None)):
            raise InputError(f"The adapter {name} has no {_WEIGHTS[0]}. Save it again with save_pretrained.")
        try:
            config = peft.PeftConfig.from_pretrained(str(weights.parent))
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"peft cannot read the {ADAPTER_CONFIG} of {name} ({first_line(error)}). Save it again."
            ) from error
        _check_mergeable(config)
        state = WeightsFile.read(weights).renamed(lambda key: key.removeprefix(_PREFIX)).tensors
        return cls(Repository(name, revision), weights.parent, config, state)

    @property
    def base_class(self) -> str:
        """The name of the class that the adapter was trained on, or "" if peft did not record it."""
        return str((self.config.auto_mapping or {}).get("base_model_class", ""))

    def base_model(self) -> str:
        """Return the name of the model that the adapter was trained on. A local folder may have moved with it."""
        base = self.config.base_model_name_or_path
        if not base:
            raise InputError(f"The adapter {self.repository.name} does not name its model. Give it as --base-model.")
        beside = self.folder.absolute().parent / base  # a relative path starts where both were saved
        base = str(beside) if beside.is_dir() and not os.path.isdir(base) else moved_along(base, None, self.folder)
        if (os.path.isabs(base) or base.startswith(".")) and not os.path.exists(base):
            raise InputError(
                f"The adapter {self.repository.name} was trained on {base}, which has moved. "
                "Say where it is now, with --base-model."
            )
        return base

    def merged_into(self, base: Any) -> nn.Module:
        """Return `base` with the adapter merged in. This changes `base`."""
        import peft
        from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

        name, remedy = self.repository.name, "Give the model that it was trained on as --base-model."
        marker = PEFT_TYPE_TO_PREFIX_MAPPING[self.config.peft_type]  # such as "lora_"
        config, state = self._with_current_names(base, marker)
        try:
            with quiet_transformers(), warnings.catch_warnings(action="ignore"):  # what matters is raised below
                adapted = peft.PeftModel(base, config)
                report = peft.set_peft_model_state_dict(adapted, {_PREFIX + key: state[key] for key in state})
        except (ValueError, RuntimeError, KeyError, TypeError) as error:
            raise InputError(f"The adapter {name} does not fit its model: {first_line(error)}. {remedy}") from error
        # With bias="all", peft saves a head's bias a second time, under a name that it does not read back.
        unread = [key for key in report.unexpected_keys if not key.endswith(".bias") or ".modules_to_save." not in key]
        if unfit := [*unread, *(key for key in report.missing_keys if marker in key)]:
            raise InputError(f"The adapter {name} does not fit its model, for example at {unfit[0]}. {remedy}")
        module: Any = merged(adapted)
        module.repositories = [self.repository, *repositories_of(base)]
        if hasattr(module, "config") and (labels := self._labels()):
            module.config.id2label = labels
        return module

    def _with_current_names(self, base: nn.Module, marker: str) -> tuple[Any, dict[str, Tensor]]:
        """Return the config and tensors under `base`'s layer names. transformers 5 renamed many layers."""
        config = copy.deepcopy(self.config)
        layers = {key.partition(f".{marker}")[0] for key in self.state if f".{marker}" in key}
        if layers <= dict(base.named_modules()).keys() or library(base) != "transformers":
            return config, self.state
        from peft.utils.other import get_pattern_key
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        renamings = [step for step in get_model_conversion_mapping(base) if isinstance(step, WeightRenaming)]

        def renamed(key: str) -> str:
            return str(rename_source_key(key, renamings, [])[0])

        names = {layer: renamed(f"{layer}.weight").removesuffix(".weight") for layer in layers}
        config.target_modules = set(names.values())
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
        for setting in ("rank_pattern", "alpha_pattern"):
            values = getattr(config, setting, None) or {}
            patterns = {new: get_pattern_key(values, old) for old, new in names.items()}
            setattr(config, setting, {new: values[pattern] for new, pattern in patterns.items() if pattern in values})
        state = {}
        for key, value in self.state.items():
            layer, dot, rest = key.partition(f".{marker}")
            state[names[layer] + dot + rest if dot else renamed(key)] = value
        return config, state

    def _labels(self) -> dict[int, str]:
        """Return the labels in a config.json that was saved beside the adapter."""
        try:
            names = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))["id2label"]
            return {int(index): name for index, name in names.items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {}


def merged(module: Any) -> nn.Module:
    """Return a shallow copy of a network with its active adapters merged in. Only the adapted layers are copied."""
    if "peft" not in sys.modules:  # then the module cannot have an adapter
        return module
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for part in module.modules():
        for config in part.peft_config.values() if isinstance(part, PeftModel) else ():
            _check_mergeable(config)
    while isinstance(module, PeftModel | PeftMixedModel | BaseTuner):
        module = module.model if isinstance(module, BaseTuner) else module.base_model
    layers: dict[nn.Module, nn.Module] = {}
    inside: set[nn.Module] = set()
    for layer in module.modules():
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper) and layer not in inside:
            check_rules_can_run(layer)
            layers[layer] = _merged_layer(copy.deepcopy(layer))
            inside.update(layer.modules())
    twin = replaced(module, layers)
    if layers:  # otherwise transformers would still treat it as adapted, and save only the adapter
        vars(twin).pop("peft_config", None)
        vars(twin).pop("_hf_peft_config_loaded", None)
    return twin


def _merged_layer(layer: Any) -> nn.Module:
    """Return the layer with its adapter merged in. This changes `layer`."""
    if hasattr(layer, "original_module") and (layer.disable_adapters or not layer.active_adapters):
        return layer.original_module
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    merge = not layer.disable_adapters and not getattr(layer, "merged", False)
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return merged(layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None))
        if merge:
            layer.merge()
    except (NotImplementedError, ValueError) as error:
        raise InputError(
            f"peft cannot merge this adapter's {type(layer).__name__} ({first_line(error)}). "
            "Use an adapter such as LoRA."
        ) from error
    return merged(layer.get_base_layer())


def _check_mergeable(config: Any) -> None:
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            "This adapter adds prompts, which cannot be merged into the weights. Use an adapter such as LoRA."
        )
