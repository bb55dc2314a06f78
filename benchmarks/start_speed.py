"""`vitscope explain` on one image as a whole command, against a script that only loads the model in transformers."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from suites import MODELS
from timing import in_turns, options, print_times, ratio

from vitscope.data.images import SAMPLE

LOAD = "from transformers import AutoModelForImageClassification as A; A.from_pretrained({!r}).to({!r})"


def main() -> None:
    args = options(__doc__, rounds=5).parse_args()
    # An installed package has its bytecode cached. The first round writes that of a checkout.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        explain = ["-m", "vitscope", "explain", SAMPLE, "--model", MODELS["vit"], "--device", args.device]
        explain += ["--out", folder]
        commands = {
            "Loading in transformers": ["-c", LOAD.format(MODELS["vit"], args.device)],
            "The cheapest heatmap": [*explain, "--method", "contrastive-reslrp", "--no-check"],
            "The default heatmap and its check": explain,
        }
        run = partial(subprocess.run, env=environment, check=True, capture_output=True)
        jobs = {name: partial(run, [sys.executable, *words]) for name, words in commands.items()}
        seconds = in_turns(jobs, args.rounds)
    print_times(seconds)
    for name in list(commands)[1:]:
        print(f"{name} over loading alone: {ratio(seconds, name, 'Loading in transformers')}")


if __name__ == "__main__":
    main()
