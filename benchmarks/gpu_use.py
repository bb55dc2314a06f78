"""The long commands on a CUDA GPU: their time in each precision, and the share of it in which the GPU is busy.

The share is NVML's, which needs `pip install nvidia-ml-py`. It counts any moment at which a kernel runs, however small.
The model is DINOv2-S with a probe, and the photos are Waterbirds' training set.
"""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import torch
from audit_cost import photos
from suites import MODELS, arguments
from timing import phase_of

import vitscope
from vitscope.cli import app
from vitscope.runs.progress import watching

EVERY = 0.05  # seconds between samples
PRECISIONS = {"mixed": (None, "highest"), "float32": ("float32", "highest"), "TF32": ("float32", "high")}
COMMANDS = "explain", "audit", "features", "transcoder"


@contextmanager
def sampling() -> Iterator[dict[str, list[int]]]:
    """Yield the GPU's use in percent, as samples under the title of the progress bar that was open."""
    samples: dict[str, list[int]] = defaultdict(list)
    phase, finished = "Between phases", Event()

    def note(title: str, done: int, total: int) -> None:
        nonlocal phase
        phase = phase_of(title) if done < total else "Between phases"

    def sample() -> None:
        while not finished.wait(EVERY):
            samples[phase].append(torch.cuda.utilization())

    with ThreadPoolExecutor(1) as pool, watching(note):
        sampler = pool.submit(sample)
        try:
            yield samples
        finally:
            finished.set()
        sampler.result()


def report(name: str, precision: str, work: Callable[[], Any], by_phase: bool) -> Any:
    started = time.perf_counter()
    with sampling() as samples:
        result = work()
    seconds, every = time.perf_counter() - started, [use for uses in samples.values() for use in uses]
    print(f"| `{name}` | {precision} | {seconds:.1f} | {fmean(every):.0f}% |", flush=True)
    for phase, uses in samples.items() if by_phase else ():
        print(f"| | {phase} | {seconds * len(uses) / len(every):.1f} | {fmean(uses):.0f}% |", flush=True)
    return result


def measure(args: Namespace, folder: Path, precision: str) -> None:
    data, commands, count = args.data, args.commands, args.images
    options = {"progress": False} | ({"batch_size": args.batch_size} if args.batch_size else {})
    dtype, products = PRECISIONS[precision]
    torch.set_float32_matmul_precision(products)
    examples, run = photos(data, count), partial(report, precision=precision, by_phase=args.phases)
    vitscope.fit_probe(MODELS["dinov2"], examples[:100], folder / "probe", progress=False)
    model = vitscope.load(folder / "probe", dtype=dtype)
    if "explain" in commands:
        words = ["explain", str(data / "waterbirds/train.csv"), f"--limit={count // 10}", f"--model={folder / 'probe'}"]
        words += [f"--out={folder / 'maps'}", *([f"--dtype={dtype}"] if dtype else [])]
        words += [f"--batch-size={args.batch_size}"] if args.batch_size else []
        run("explain", work=partial(app, words, standalone_mode=False))
    if "audit" in commands:
        audit = run("audit", work=partial(vitscope.audit, model, examples, folder / "audit", **options))
        scene = next(cue.id for cue in audit.cues if cue.kind == "scene")
        run("repair", work=partial(vitscope.repair, audit, folder / "repaired", ignore=scene, **options))
    if "features" in commands:
        run("features train", work=partial(vitscope.train_features, model, examples, folder / "f", **options))
    if "transcoder" in commands:
        run("transcoder train", work=partial(vitscope.train_transcoder, model, examples, folder / "t", **options))


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--images", type=int, default=1000, help="explain takes a tenth of them")
    parser.add_argument("--batch-size", type=int, help="by default, each command has its own")
    parser.add_argument("--phases", action="store_true", help="add a row for each phase")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU. host_waits.py needs none.")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("| Command | Precision | Seconds | GPU busy |\n|---|---|---|---|")
    for precision in args.precisions:
        with TemporaryDirectory() as folder:
            measure(args, Path(folder), precision)


if __name__ == "__main__":
    main()
