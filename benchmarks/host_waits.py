"""How often the host would wait for a GPU in each batch or step of the long commands. It needs no GPU.

A wait is a copy between the two, or a read of a value. The model is DINOv2-S on small images, on the stand-in for a GPU
from tests/devices. The counts depend on the number of blocks, and not on the size of an image.
"""

import argparse
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from timing import crops, real_or_random

import vitscope
from vitscope.cli import app
from vitscope.runs.progress import watching


def waits_by_phase(work: Callable[[], object], waits: Counter[tuple[str, str]]) -> dict[str, list[Counter]]:
    """For each progress bar, the waits between one of its steps and the next. The first step includes its set-up."""
    steps: dict[str, list[Counter]] = defaultdict(list)

    def note(title: str, done: int, total: int) -> None:
        if done and waits:
            steps[re.split(r",| \(", title)[0]].append(waits.copy())
        waits.clear()

    with watching(note):
        work()
    return steps


def main() -> None:
    from devices import simulated_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", action="store_true", help="also name the lines of code that wait")
    args = parser.parse_args()
    simulated_gpu.install()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos, probe, out = crops(folder / "photos", 48), folder / "probe", folder / "out"
        backbone = real_or_random("dinov2", simulated_gpu.NAME, side=56)
        model = vitscope.fit_probe(backbone, photos, probe, progress=False).model
        small = {"features": 768, "steps": 90, "progress": False}
        commands = {
            "explain": partial(
                app, ["explain", str(photos), f"--model={probe}", f"--out={out}"], standalone_mode=False
            ),
            "audit": partial(vitscope.audit, model, photos, progress=False),
            "features train": partial(vitscope.train_features, model, photos, **small),
            "transcoder train": partial(vitscope.train_transcoder, model, photos, **small),
            "compact train": partial(vitscope.train_compact, photos, shots=8, epochs=4, progress=False),
        }
        print("| Command | Phase | Waits in its median step |\n|---|---|---|")
        for command, work in commands.items():
            for phase, steps in waits_by_phase(work, simulated_gpu.waits).items():
                typical = sorted(steps, key=Counter.total)[(len(steps) - 1) // 2]
                if len(steps) > 1:
                    lines = f" {typical.most_common()}" if args.lines else ""
                    print(f"| `{command}` | {phase} | {typical.total()} |{lines}", flush=True)


if __name__ == "__main__":
    main()
