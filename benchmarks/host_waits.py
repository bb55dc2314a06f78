"""How often the host would wait for a GPU in each batch or step of the long commands. It needs no GPU.

A wait is a copy between the two, or a read of a value. A narrow ViT with 12 blocks and random weights runs on the
stand-in for a GPU from tests/devices. The counts depend on the number of blocks, and not on their width.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import transformers as hf
from timing import crops, phase_of

import vitscope
from vitscope.cli import app
from vitscope.runs.progress import watching


def waits_by_phase(work: Callable[[], object], waits: Counter[tuple[str, str]]) -> dict[str, list[Counter]]:
    """For each progress bar, the waits between one of its steps and the next. The first step includes its set-up."""
    steps: dict[str, list[Counter]] = defaultdict(list)

    def note(title: str, done: int, total: int) -> None:
        if done and waits:
            steps[phase_of(title)].append(waits.copy())
        waits.clear()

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
        photos, few, probe = crops(folder / "photos", 96), crops(folder / "few", 24), folder / "probe"
        model = vitscope.fit_probe(save_backbone(folder / "backbone"), photos, probe, progress=False).model
        explain = ["explain", str(few), f"--model={probe}", f"--out={folder / 'out'}"]
        small = {"features": 128, "steps": 120, "progress": False}
        commands = {
            "explain": partial(app, explain, standalone_mode=False),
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
