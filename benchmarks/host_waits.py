"""What would keep a GPU idle in each batch or step of the long commands. It needs no GPU.

It counts the operations that Python starts, and the waits. A wait is a copy between the host and the device, or a read
of a value. A narrow ViT with 12 blocks and random weights runs on the stand-in for a GPU from tests/devices. A wide
model gets smaller batches and stacks, and so takes more. The counts leave out the conversions of mixed precision.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import transformers as hf
from timing import crops, phase_of

import vitscope
from vitscope.cli import app
from vitscope.runs.progress import watching


class Step(NamedTuple):
    operations: int
    waits: Counter[tuple[str, str]]


def steps_by_phase(work: Callable[[], object]) -> dict[str, list[Step]]:
    """For each progress bar, what happens between one of its steps and the next. The first step includes its set-up."""
    from devices.simulated_gpu import operations, waits

    steps: dict[str, list[Step]] = defaultdict(list)

    def note(title: str, done: int, total: int) -> None:
        if done and waits:
            steps[phase_of(title)].append(Step(operations.total(), waits.copy()))
        waits.clear()
        operations.clear()

    with watching(note):
        work()
    return steps


def save_backbone(folder: Path) -> Path:
    hf.set_seed(0)
    config = hf.ViTConfig(hidden_size=32, num_hidden_layers=12, num_attention_heads=2, intermediate_size=64)
    hf.ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    hf.ViTImageProcessor().save_pretrained(folder)
    return folder


def main() -> None:
    from devices import simulated_gpu

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", action="store_true", help="also name the lines of code that wait")
    args = parser.parse_args()
    simulated_gpu.install()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos, probe = crops(folder / "photos", 96), folder / "probe"
        model = vitscope.fit_probe(save_backbone(folder / "backbone"), photos, probe, progress=False).model
        explain = ["explain", str(photos), f"--model={probe}", f"--out={folder / 'out'}"]
        small = {"features": 128, "steps": 120, "progress": False}
        commands = {
            "explain": partial(app, explain, standalone_mode=False),
            "audit": partial(vitscope.audit, model, photos, progress=False),
            "features train": partial(vitscope.train_features, model, photos, **small),
            "transcoder train": partial(vitscope.train_transcoder, model, photos, **small),
            "compact train": partial(vitscope.train_compact, photos, shots=8, epochs=4, progress=False),
        }
        print("| Command | Phase | Operations in its median step | Waits |\n|---|---|---|---|")
        for command, work in commands.items():
            for phase, steps in steps_by_phase(work).items():
                if len(steps) > 1:
                    operations = median_low(step.operations for step in steps)
                    waits = sorted((step.waits for step in steps), key=Counter.total)[(len(steps) - 1) // 2]
                    lines = f" {waits.most_common()}" if args.lines else ""
                    print(f"| `{command}` | {phase} | {operations:,} | {waits.total()} |{lines}", flush=True)


if __name__ == "__main__":
    main()
