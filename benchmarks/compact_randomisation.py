"""Why does evidence survive random weights? If two unrelated random networks agree, the image alone makes the map."""

from itertools import combinations
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from suites import arguments

from vitscope.compact.conventions import PATCH
from vitscope.compact.network import Conditioning, ZachViT
from vitscope.compact.recipe import DEFAULT
from vitscope.compact.splits import images_of
from vitscope.data.dataset import read_data
from vitscope.metrics.robustness import rank_correlation


def likeness(first: torch.Tensor, second: torch.Tensor) -> float:
    return fmean(abs(rank_correlation(*pair)) for pair in zip(first, second, strict=True))


@torch.no_grad()
def main(data: Path) -> None:
    paths = (data / f"medmnist/{name}mnist.npz" for name in ("breast", "pneumonia"))
    images = torch.from_numpy(images_of([each for path in paths for each in read_data(path, 8, split="val")])) / 255
    brightness = F.avg_pool2d(images.mean(1), PATCH)
    assert DEFAULT.conditioning
    print("| Input | Two random networks | A random network and each patch's brightness |\n|---|---|---|")
    for name, conditioning in (("The paper's", None), ("Ours", Conditioning(*DEFAULT.conditioning))):
        maps = [ZachViT(1, dropout=0, conditioning=conditioning, seed=seed).evidence(images) for seed in range(5)]
        between = fmean(likeness(*pair) for pair in combinations(maps, 2))
        print(f"| {name} | {between:.2f} | {fmean(likeness(each, brightness) for each in maps):.2f} |")


if __name__ == "__main__":
    main(arguments(__doc__, models=False).parse_args().data)
