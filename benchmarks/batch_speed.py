"""Heatmaps for a batch on a GPU, against plain passes. ViT-B/16 has random weights, so nothing is downloaded."""

import time
from collections.abc import Callable
from itertools import product
from statistics import median

import timm
import torch
from timing import options

import vitscope

TARGET = 285


def jobs(device: str, dtype: str, batch_size: int) -> dict[str, Callable[[], object]]:
    model = vitscope.load(
        timm.create_model("vit_base_patch16_224"), device=device, dtype=None if dtype == "mixed" else dtype
    )
    module, pixels = model.module.eval().requires_grad_(False), torch.randn(batch_size, 3, 224, 224)

    def gradient() -> object:
        x = pixels.to(model.device, model.dtype, copy=True).requires_grad_()
        return torch.autograd.grad(module(x)[:, TARGET].sum(), x)[0].cpu()

    def explain(method: str) -> Callable[[], object]:
        return lambda: vitscope.explain(model, list(pixels), TARGET, method, batch_size=batch_size, progress=False)

    return {
        "A plain gradient": gradient,
        **{f"`{method}`": explain(method) for method in ("reslrp", "contrastive-reslrp", "measured-reslrp")},
    }


def measure(job: Callable[[], object], cuda: bool) -> tuple[float, float]:
    """Seconds and the GPU's peak in GB. Each job brings its result to the CPU, so the GPU has finished."""
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    job()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() / 1e9 if cuda else float("nan")


def main() -> None:
    parser = options(__doc__, rounds=5)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "mixed", "bfloat16"])
    args = parser.parse_args()
    if args.device == "cpu":
        print("This benchmark is for GPUs: a single image already keeps a CPU busy.")
        return
    print("| Batch | Precision | Run | Images a second | Plain gradients | Peak, GB |\n|---|---|---|---|---|---|")
    for size, dtype in product(args.batch_sizes, args.dtypes):
        by_name = jobs(args.device, dtype, size)
        runs = [[measure(job, "cuda" in args.device) for job in by_name.values()] for _ in range(args.rounds + 1)][1:]
        for column, name in enumerate(by_name):
            rate = size / median(run[column][0] for run in runs)
            ratio = median(run[column][0] / run[0][0] for run in runs)
            print(f"| {size} | {dtype} | {name} | {rate:.0f} | {ratio:.2f} | {runs[-1][column][1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
