"""What the default arithmetic changes, against `--dtype float32`, on real models and photos.

bfloat16 is emulated where it is not native. That is slow, and rounds as the instructions do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from suites import MODELS, arguments, imagenette_model
from torch import Tensor

import vitscope
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import unexplained
from vitscope.models import precision
from vitscope.sparse.activations import Activations

LXT = vitscope.LRP(attention="cp", residual_gamma=0, attention_gamma=0)
METHODS = ["contrastive-reslrp", "gated-reslrp", "reslrp-gamma", "reslrp", "attnlrp", "cp-lrp", "libra-fullgrad+", LXT]


@contextmanager
def bfloat16(native: bool) -> Iterator[None]:
    with mock.patch.object(precision, "has_native_bfloat16", lambda device: native):
        yield


def heatmaps(model: vitscope.Model, photos: list[Example]) -> None:
    exact = model.derive(mixed_precision=False)

    def maps(model: vitscope.Model, method: str | vitscope.LRP) -> Tensor:
        found = vitscope.explain(model, [photo.source for photo in photos], method=method, progress=False)
        return torch.stack([explanation.relevance.flatten() for explanation in found]).double()

    defined = [method.name for method in vitscope.methods(model) if not method.why_not]
    for method in [method for method in METHODS if method is LXT or method in defined]:
        reference, cells = maps(exact, method), []
        for native in (False, True):
            with bfloat16(native):
                cells.append(f"{torch.cosine_similarity(maps(model, method), reference).min():.5f}")
        print(f"| {model.name} | {'LXT' if method is LXT else method} | {' | '.join(cells)} |", flush=True)


def passes(model: vitscope.Model, photos: list[Example]) -> None:
    """Occlusion, collected activations and the encoder's product."""
    srg, tokens = {}, {}
    for native in (False, True):
        with bfloat16(native):
            result = vitscope.evaluate(model, photos, ["reslrp", "rollout", "random"], "srg", progress=False)
            srg[native] = torch.tensor(
                [list(result.scores("srg", name).values()) for name in ("reslrp", "rollout", "random")]
            )
            tokens[native] = Activations(model, photos, [10]).read(range(len(photos)))[10].unpack().flatten(0, 1)
    print(f"A photo's SRG differs by at most {(srg[True] - srg[False]).abs().max():.3f}, of {srg[False][0].mean():.2f}")
    errors = (tokens[True] - tokens[False]).norm(dim=1) / tokens[False].norm(dim=1)
    print(f"Tokens of block 10 differ by {errors.mean():.2%}")
    standard = standardise(tokens[False]).tokens
    coder = Autoencoder.initial(standard[::2], 3072, 32, 0)
    with precision.lowered(torch.bfloat16):
        low = unexplained(coder, standard[1::2])
    print(f"An autoencoder's FVU is {low:.4f} against {unexplained(coder, standard[1::2]):.4f}")


def main(data: Path, out: Path, keys: list[str], count: int) -> None:
    photos = read_data(data / "imagenette/val", limit=count)
    print("| Model | Method | Least cosine, without bfloat16 | With it |\n|---|---|---|---|")
    for key in keys:
        heatmaps(imagenette_model(key, data, out), photos)
    if "dinov2" in keys:
        passes(imagenette_model("dinov2", data, out), photos)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=3)
    args = parser.parse_args()
    main(args.data, args.out, args.model or list(MODELS), args.images)
