"""What the speed benchmarks share: jobs that take turns, and models and photos that need no download."""

import argparse
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import timm
import torch
from PIL import Image
from suites import MODELS

import vitscope
from vitscope.data.images import SAMPLE

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # for its tiny models
SAME_SHAPE = {"vit": "vit_base_patch16_224", "dinov2": "vit_small_patch14_dinov2"}
Seconds = dict[str, list[float]]


def options(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def real_or_random(key: str, device: str, dtype: str | None = None, side: int = 224) -> vitscope.Model:
    """The pretrained model, or a random one of the same shape if it cannot be downloaded."""
    try:
        return vitscope.load(MODELS[key], device=device, dtype=dtype, image_size=side)
    except vitscope.InputError:
        print(f"{MODELS[key]} cannot be downloaded, so the weights are random.")
        torch.manual_seed(0)
        module = timm.create_model(SAME_SHAPE[key], img_size=side, init_values=1.0)
        return vitscope.load(module, device=device, dtype=dtype, image_size=side)


def crops(folder: Path, count: int) -> Path:
    """Fill a folder with `count` JPEGs cut from the sample photos, with one class for each photo."""
    generator, photos = random.Random(0), sorted(SAMPLE.parent.glob("*.png"))
    for number in range(count):
        path = photos[number % len(photos)]
        photo, side = Image.open(path).convert("RGB"), generator.randint(120, 300)
        left, top = (generator.randint(0, length - side) for length in photo.size)
        (folder / path.stem).mkdir(parents=True, exist_ok=True)
        photo.crop((left, top, left + side, top + side)).resize((256, 256)).save(folder / path.stem / f"{number}.jpg")
    return folder


def in_turns(jobs: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True) -> Seconds:
    """Each job's time in each round. They take turns, so a change in the machine's speed affects all alike."""
    seconds: Seconds = {name: [] for name in jobs}
    for _ in range(rounds + warm_up):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: taken[warm_up:] for name, taken in seconds.items()}


def ratio(seconds: Seconds, job: str, base: str) -> str:
    """The median over rounds, with the range."""
    ratios = [first / second for first, second in zip(seconds[job], seconds[base], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def phase_of(title: str) -> str:
    """A progress bar's title, without a round's number or a remark."""
    return re.split(r",| \(", title)[0]


def print_times(seconds: Seconds) -> None:
    for name, taken in seconds.items():
        print(f"{name}: {statistics.median(taken):.3g} s")
