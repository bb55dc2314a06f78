"""Reading and writing other libraries' autoencoder files. Nothing is rescaled, since that would change the top k."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from vitscope.errors import InputError, first_line
from vitscope.features.autoencoder import Autoencoder
from vitscope.runs.files import read_json, replacing, write_json

SAELENS_WEIGHTS, SAELENS_CONFIG = "sae_weights.safetensors", "cfg.json"
KIM = "Kim et al."
_KIM_PATH = re.compile(r"K(\d+)_R[\d.]+/L(\d+)/[^/]+\.pth$")
_THRESHOLDED = "jumprelu", "batchtopk", "matryoshka_batchtopk"
# dictionary_learning's classes, and the architecture of each
_DICTIONARY_CLASSES = {
    "AutoEncoder": "standard",
    "AutoEncoderTopK": "topk",
    "JumpReluAutoEncoder": "jumprelu",
    "BatchTopKSAE": "batchtopk",
    "MatryoshkaBatchTopKSAE": "batchtopk",
}
# These settings mean that the autoencoder does not reconstruct all tokens of a block's output.
_REFUSED = {
    "cls_token_only": "was trained on the class token alone",
    "use_patches_only": "was trained without the class token",
    "is_transcoder": "is a transcoder",
}
_USE_RESIDUAL = "Give an autoencoder of the residual stream."


class Foreign(NamedTuple):
    """An autoencoder from another library."""

    coder: Autoencoder
    layer: int | None  # the block whose output it reads, if the files say
    library: str


def find_files(path: Path) -> Iterator[Path]:
    """Yield the weight files at or under `path`. If a folder holds several epochs, take the last."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    files = [path] if path.is_file() else [p for p in path.rglob("*") if p.suffix in (".safetensors", ".pt", ".pth")]
    files = [file for file in files if file == path or "sparsity" not in file.name]
    final = "sae.safetensors", SAELENS_WEIGHTS, "ae.pt"  # not optimisers, or earlier steps
    files = [file for file in files if file.name in final] or files
    for folder in sorted({file.parent for file in files}):
        beside = (file for file in files if file.parent == folder)
        yield max(beside, key=lambda file: [int(n) for n in re.findall(r"\d+", file.name)])


def read_foreign(file: Path) -> Foreign:
    try:
        if file.name == "sae.safetensors":
            return _sparsify(file)
        if match := _KIM_PATH.search(file.absolute().as_posix()):
            tensors = _tensors(file)
            tensors["b_enc"] = torch.zeros(len(tensors["W_dec"]))  # their code stores this bias, but never uses it
            return Foreign(_coder(tensors, int(match[1]), True, True), int(match[2]), KIM)
        if file.with_name(SAELENS_CONFIG).is_file():
            return _saelens(file)
        if file.with_name("config.json").is_file():
            config = read_json(file.with_name("config.json"))
            return _dictionary_learning(file, config["trainer"]) if "trainer" in config else _prisma(file, config)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} or its config lacks {error}. Give the files that its library saved.") from error
    raise InputError(f"{file} has no cfg.json or config.json beside it, and its path is not K*_R*/L*/. Add its config.")


def write_saelens(coder: Autoencoder, folder: Path, layer: int, model_name: str) -> None:
    tensors = {
        "W_enc": coder.encoder.T,
        "b_enc": coder.encoder_bias,
        "W_dec": coder.decoder,
        "b_dec": coder.decoder_bias,
        **({} if coder.threshold is None else {"threshold": coder.threshold}),
    }
    architecture = "topk" if coder.k else "standard" if coder.threshold is None else "jumprelu"
    with replacing(folder / SAELENS_WEIGHTS) as temporary:
        temporary.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))
    config = {
        "architecture": architecture,
        **({"k": coder.k} if coder.k else {}),
        "d_in": coder.width,
        "d_sae": coder.features,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": coder.centres,
        "normalize_activations": "layer_norm" if coder.standardises else "none",
        # Without a version, SAELens would read this as its format from before 6.0.
        "metadata": {
            "sae_lens_version": "6.0.0",
            "model_name": model_name,
            "hook_name": f"blocks.{layer}.hook_resid_post",
        },
    }
    write_json(folder / SAELENS_CONFIG, config)


def _saelens(file: Path) -> Foreign:
    config, tensors = read_json(file.with_name(SAELENS_CONFIG)), _tensors(file)
    if config.get("rescale_acts_by_decoder_norm"):  # fold it into the weights, which changes no output
        norms = tensors["W_dec"].float().norm(dim=1)
        tensors |= {"W_enc": tensors["W_enc"] * norms, "b_enc": tensors["b_enc"] * norms}
        tensors["W_dec"] = tensors["W_dec"] / norms[:, None]
    about = config | config.get("metadata", {})
    hook = about.get("hook_name") or about.get("hook_point") or ""  # SAELens before 3.0 says hook_point
    coder = _configured(tensors, config, file, config.get("apply_b_dec_to_input", True))
    return Foreign(coder, _hooked_layer(hook, file), "SAELens")


def _prisma(file: Path, config: dict[str, Any]) -> Foreign:
    config = {"normalize_activations": "layer_norm"} | config
    hook = f"blocks.{config['hook_point_layer']}.{config.get('layer_subtype', 'hook_resid_post')}"
    return Foreign(_configured(_tensors(file), config, file, True), _hooked_layer(hook, file), "ViT-Prisma")


def _dictionary_learning(file: Path, config: dict[str, Any]) -> Foreign:
    tensors, kind = _tensors(file), config["dict_class"]
    if re.search("mlp|att", str(config.get("submodule_name"))):
        raise InputError(f"{file} reads {config['submodule_name']}, which is not a block's output. {_USE_RESIDUAL}")
    settings = {"architecture": _DICTIONARY_CLASSES.get(kind, kind), "k": config.get("k")}
    if "encoder.weight" in tensors and kind in _DICTIONARY_CLASSES:
        tensors |= {"W_enc": tensors["encoder.weight"].T, "b_enc": tensors["encoder.bias"]}
        tensors |= {"W_dec": tensors["decoder.weight"].T, "b_dec": tensors["bias" if "bias" in tensors else "b_dec"]}
    coder = _configured(tensors, settings, file, kind != "JumpReluAutoEncoder")
    return Foreign(coder, config.get("layer"), "dictionary_learning")


def _sparsify(file: Path) -> Foreign:
    config, tensors = read_json(file.with_name("cfg.json")), _tensors(file)
    if config.get("transcode") or config.get("skip_connection") or config.get("activation", "topk") != "topk":
        raise InputError(f"{file} is a transcoder, or is not TopK. Give a plain TopK autoencoder.")
    tensors |= {"W_enc": tensors["encoder.weight"].T, "b_enc": tensors["encoder.bias"]}
    return Foreign(
        _coder(tensors, config["k"], False, True), _hooked_layer(file.absolute().parent.name, file), "sparsify"
    )


def _coder(
    tensors: dict[str, Tensor], k: int | None, standardises: bool, centres: bool, threshold: Tensor | None = None
) -> Autoencoder:
    weights = tensors["W_enc"].T, tensors["b_enc"], tensors["W_dec"], tensors["b_dec"]
    return Autoencoder(*weights, k, standardises, centres, threshold)


def _configured(tensors: dict[str, Tensor], config: dict[str, Any], file: Path, centres: bool) -> Autoencoder:
    """Build the autoencoder from a config with SAELens's keys, which ViT-Prisma also uses."""
    for setting, meaning in _REFUSED.items():
        if config.get(setting):
            raise InputError(f"{file} {meaning} ({setting}). Give an autoencoder of all of a block's tokens.")
    kind = config.get("architecture", "standard")
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if kind not in ("standard", "topk", *_THRESHOLDED) or activation not in ("relu", "topk"):
        raise InputError(
            f"{file} is a {kind} autoencoder with {activation}. Give a JumpReLU, a BatchTopK, a TopK or a ReLU one."
        )
    if kind in _THRESHOLDED:
        return _coder(tensors, None, _standardises(config, file), centres, _threshold(tensors, kind, file))
    k = int(config.get("k") or config["activation_fn_kwargs"]["k"]) if "topk" in (kind, activation) else None
    return _coder(tensors, k, _standardises(config, file), centres)


def _threshold(tensors: dict[str, Tensor], kind: str, file: Path) -> Tensor:
    """(features,). BatchTopK stores a single threshold, which after training replaces its top k over a batch."""
    if "log_threshold" in tensors:
        return tensors["log_threshold"].exp()
    threshold = tensors.get("threshold", tensors.get("topk_threshold"))
    if threshold is None or (kind != "jumprelu" and threshold.max() <= 0):
        raise InputError(
            f"{file} holds no threshold, so its activations would depend on the batch. Use a later checkpoint."
        )
    threshold = threshold.clamp_min(0)  # it follows a ReLU
    return threshold.flatten().repeat(len(tensors["W_dec"])) if threshold.numel() == 1 else threshold


def _standardises(config: dict[str, Any], file: Path) -> bool:
    kind = config.get("normalize_activations") or "none"
    if kind not in ("none", "layer_norm"):
        raise InputError(
            f"{file} normalises its input by {kind}, but does not store the factor. Fold the factor into the weights."
        )
    return bool(kind == "layer_norm")


def _hooked_layer(hook: str, file: Path) -> int | None:
    if not (match := re.search(r"\.(\d+)(?:\.(.+))?$", hook)):
        return None
    if match[2] not in (None, "hook_resid_post", "hook_resid_pre") or (match[1], match[2]) == ("0", "hook_resid_pre"):
        raise InputError(f"{file} reads {hook}, which is not a block's output. {_USE_RESIDUAL}")
    return int(match[1]) - (match[2] == "hook_resid_pre")


def _tensors(file: Path) -> dict[str, Tensor]:
    try:
        stored = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} holds pickled objects, such as a config, which could run code. Save its state_dict alone."
        ) from error
    except (SafetensorError, RuntimeError, OSError, EOFError) as error:
        raise InputError(f"{file} is cut off or damaged ({first_line(error)}). Download it again.") from error
    return dict(stored.get("model_state_dict", stored.get("state_dict", stored)))
