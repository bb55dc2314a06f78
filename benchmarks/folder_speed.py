"""`explain` on a folder with a tiny model, where reading and drawing set the pace, against an older commit."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import transformers as hf
from timing import ROOT, crops, in_turns, options

BASELINE = "a103bf5"
FEW = 8  # a run on this few images measures the start-up time


def save_tiny_model(folder: Path) -> None:
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=32, patch_size=8)).save_pretrained(folder)
    hf.ViTImageProcessor(size=32).save_pretrained(folder)


def explain(source: Path, photos: Path, model: Path, device: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "vitscope", "explain", photos, "--model", model, "--out", out, "--device", device]
        environment = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run([sys.executable, *command], env=environment, check=True, capture_output=True)


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("--images", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        subprocess.run(["git", "-C", ROOT, "archive", "-o", work / "baseline.tar", BASELINE, "src"], check=True)
        subprocess.run(["tar", "-xf", "baseline.tar"], cwd=work, check=True)
        save_tiny_model(work / "model")
        folders = [crops(work / f"photos-{count}", count) for count in (FEW, FEW + args.images)]
        each = []
        for side, source in ((f"Commit {BASELINE}", work / "src"), ("This checkout", ROOT / "src")):
            jobs = {path.name: partial(explain, source, path, work / "model", args.device) for path in folders}
            jobs[folders[0].name]()
            few, many = map(median, in_turns(jobs, args.rounds, warm_up=False).values())
            each.append((many - few) / args.images)
            print(f"{side}: {1 / each[-1]:.1f} images a second, after {few:.1f} s to start", flush=True)
        print(f"Images a second, over the baseline's: {each[0] / each[1]:.1f}")


if __name__ == "__main__":
    main()
