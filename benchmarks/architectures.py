"""Every architecture with attention in timm, and among the image classifiers of transformers, with random weights.

Each map is checked without vitscope: its score must be the network's own, and input × gradient must be autograd's.
"""

import argparse
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import timm
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

import vitscope
from vitscope.errors import MissingRuleWarning

ATTENTION = re.compile("Att(n|ention)|MHSA|MSA|XCA|MLA")
OVER_CHANNELS = re.compile("Split|SelectiveKernel|ChannelAttn|SpatialAttn|EcaModule|CoordAttn|StripAttn|SimpleCoord")
SMALL_FIRST = (
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "b0",
    "m0",
    "s0",
    "tiny",
    "_t",
    "xs",
    "mini",
    "small",
    "_s",
    "base",
)
CANDIDATES = 3  # of each of timm's files, by their names
LARGEST_SIDE = 256


def has_attention(network: nn.Module) -> bool:
    kinds = {type(layer).__name__ for layer in network.modules()}
    return any(ATTENTION.search(kind) and not OVER_CHANNELS.search(kind) for kind in kinds)


def smallest_in_timm(file: str) -> str | None:
    def guessed_size(name: str) -> tuple[int, str]:
        return next((place for place, word in enumerate(SMALL_FIRST) if word in name), len(SMALL_FIRST)), name

    sizes = {}
    names = [name for name in timm.list_models(module=file) if not name.startswith("test_")]
    for name in sorted(names, key=guessed_size)[:CANDIDATES]:
        with torch.device("meta"):
            network = timm.create_model(name)
        if has_attention(network):
            sizes[name] = sum(weight.numel() for weight in network.parameters())
    return min(sizes, key=sizes.get, default=None)


def from_timm(name: str) -> tuple[nn.Module, dict]:
    if max(timm.get_pretrained_cfg(name).input_size) > LARGEST_SIDE:
        with suppress(TypeError, AssertionError):
            side = 224 if timm.get_pretrained_cfg(name).input_size[-1] % 14 == 0 else LARGEST_SIDE
            return timm.create_model(name, num_classes=5, img_size=side), {"image_size": side}
    return timm.create_model(name, num_classes=5), {}


def from_transformers(kind: str, name: str) -> nn.Module:
    """Its default configuration, with two blocks where it has one stack of them."""
    config = transformers.AutoConfig.for_model(kind, num_labels=5)
    vision = getattr(config, "vision_config", config)
    if not hasattr(vision, "depths") and isinstance(vars(vision).get("num_hidden_layers"), int):
        vision.num_hidden_layers = 2
    return getattr(transformers, name)(config)


def networks(library: str, wanted: list[str]) -> Iterator[tuple[str, Callable[[], tuple[nn.Module, dict]]]]:
    if library == "timm":
        for file in timm.list_modules():
            if (not wanted or file in wanted) and (name := smallest_in_timm(file)):
                yield name, partial(from_timm, name)
        return
    for kind, names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items():
        for name in [names] if isinstance(names, str) else names:
            if (not wanted or kind in wanted) and kind != "timm_wrapper":
                yield name, partial(lambda *args: (from_transformers(*args), {}), kind, name)


def own_logits(network: nn.Module, pixels: Tensor) -> Tensor:
    if type(network).__name__.startswith("Siglip2"):
        side = network.config.vision_config.patch_size
        patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        flat = patches.flatten(3).flatten(1, 2)
        return network(flat, torch.ones(flat.shape[:2], dtype=torch.int32), torch.tensor([patches.shape[1:3]])).logits
    result = network(pixels)
    return getattr(result, "logits", result)


@torch.no_grad()
def calibrate(network: nn.Module, pixels: Tensor) -> None:
    """Give each BatchNorm real statistics, without which the signal of a deep random network dies away."""
    if norms := [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
        own_logits(network, pixels)
        network.eval()


def outcome(network: nn.Module, options: dict) -> tuple[str, str]:
    """Return the kind of outcome, and a remark."""
    with torch.no_grad():
        for weight in network.eval().parameters():
            if not weight.any():  # a head or a branch that starts at zero would hide everything
                weight.normal_(0, 0.02)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = vitscope.load(network, **options)
            calibrate(network, model.network.noise(2))
            pixels = torch.randn(1, *model.preprocess.shape).requires_grad_()
            default, plain = (vitscope.explain(model, pixels[0], 1, m, check=False) for m in (None, "input-x-grad"))
        except vitscope.InputError as error:
            return "refused", str(error)
    score = own_logits(network, pixels)[0, 1]
    expected = (pixels * torch.autograd.grad(score, pixels)[0])[0].sum(0)
    is_right = abs(default.score - score) <= 1e-3 * max(1, abs(score)) and default.relevance.any()
    if not (is_right and (plain.relevance - expected).abs().max() <= 1e-2 * expected.abs().max()):
        return "wrong", f"score {default.score:.4g} against {score:.4g}"
    messages = [str(each.message) for each in caught if each.category is MissingRuleWarning]
    no_grid = model.structure.why_not("grid")
    return "map, no grid" if no_grid else "map and grid", "; ".join(filter(None, [no_grid, *messages]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("timm", "transformers"))
    parser.add_argument("only", nargs="*", help="timm's files, or model types; all by default")
    args, counts = parser.parse_args(), Counter()
    for name, build in networks(args.library, args.only):
        torch.manual_seed(0)
        try:
            network, options = build()
        except (ImportError, ValueError) as error:  # it needs another package, or its default config is broken
            print(f"| {name} | not built | {str(error).strip().splitlines()[0]} |")
            continue
        if has_attention(network):
            try:
                kind, remark = outcome(network, options)
            except Exception as error:  # it is what this benchmark counts
                kind, remark = "crashed", repr(error)
            counts[kind] += 1
            print(f"| {name} | {kind} | {remark} |", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
