"""Every command, run once on a made-up model. The `tour` fixture shares the outcome among the tests."""

import io
import json
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import talkers
import torch
import transformers
from helpers import shrink_images, wrapped_functions

import vitscope
from vitscope.cli import main

TRAIN, VAL, IMAGE = "cells/train.csv", "cells/val.csv", "cells/val/rough/0.png"
# In order, since later ones read what earlier ones wrote. A name is the command, and after a comma its variant.
COMMANDS = {
    "methods": "--model tiny",
    "probe": f"{TRAIN} --model tiny --out probe",
    "features train": f"{TRAIN} --model probe --features 16 --k 4 --steps 4 --out features",
    "features rename": "features L1#2 named",
    "features atlas": f"features {TRAIN} --limit 4 --out scratch/atlas",
    "features sweep": f"{TRAIN} --model tiny --features 8 --k 2 --steps 2 --out reports",
    "features detectors": f"features {TRAIN} --layers 0 --out reports",
    "features export": "features --out saelens",
    "features import": "saelens --model probe --out imported",
    "circuit": f"{IMAGE} --features features --nodes 2 --method activation-map --out reports",
    "circuit-eval": f"{TRAIN} --features features --sizes 2,4 --method nodes --limit 2 --out reports",
    "shortcuts": f"{VAL} --features features --top 1 --out reports",
    "edit": f"--features features --remove L1#2,L0#1 --scale L0#3=5 --data {VAL} --out edit",
    "edit, refitted": f"--features features --remove L1#2 --refit --data {TRAIN} --out refitted",
    "audit": f"{TRAIN} --model probe --cue-model self --out audit",
    "repair": f"audit --ignore C0 --test {VAL} --out repaired",
    "compare": f"probe edit {VAL} --limit 4 --out reports",
    "export": "probe --out exported",
    "export, for timm": "probe --format timm --out for-timm",
    "transcoder train": f"{TRAIN} --model probe --activation jumprelu --features 16 --k 4 --steps 4 --out transcoder",
    "transcoder replace": "transcoder --out replacement",
    "transcoder evaluate": f"transcoder {TRAIN} --limit 2 --out reports",
    "transcoder inspect": f"transcoder {IMAGE} --data {TRAIN} --limit 2 --top 2 --out reports",
    "explain": f"{IMAGE} --model probe --save-raw --out reports",
    "explain, a layer": f"{IMAGE} --model probe --layer 0 --save-raw --out scratch/layer",
    "explain, a likeness": f"{IMAGE} --model probe --similar-to cells/val/rough/1.png --save-raw --out scratch/like",
    "explain, a folder": f"{VAL} --model probe --limit 2 --out scratch/folder",
    "occlude": f"{IMAGE} --model probe --top 1 --steps 2 --out reports",
    "evaluate": f"{TRAIN} --model probe --method reslrp --limit 2 --out reports",
    "diagnose": f"{TRAIN} --model probe --limit 2 --out reports",
    "compact train": f"{TRAIN} --shots 1 --epochs 1 --limit 4 --out compact",
    "compact export": "compact",
    "compact verify": f"compact compact/model.onnx {VAL} --limit 2 --out reports",
    "compact predict": f"compact/model.onnx {IMAGE} --out scratch/predicted",
    "compact study": f"{TRAIN} --shots 1 --epochs 1 --seeds 1 --condition raso --maps 0 --limit 4 --out reports",
}


@dataclass
class Tour:
    """What the commands left behind.

    Attributes:
        folder: Where they ran.
        printed: What each printed with --json, by its name in COMMANDS.
        returned: What each public function returned at its first call, by its name.
    """

    folder: Path
    printed: dict = field(default_factory=dict)
    returned: dict = field(default_factory=dict)


def take_tour(folder):
    tour = Tour(folder)

    def record(function, *args, **options):
        result = function(*args, **options)
        tour.returned.setdefault(function.__name__, result)
        return result

    with chdir(folder), wrapped_functions(record):
        save_tiny_model()
        tour.printed["sample-data"] = printed_by("sample-data --count 12 --out cells")
        shrink_images("cells", 16)  # small enough to keep in an archive
        for name, arguments in COMMANDS.items():
            tour.printed[name] = printed_by(f"{name.split(',')[0]} {arguments}")
        call_other_functions(tour.returned)
    return tour


def save_tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained("tiny")


def printed_by(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main([*line.split(), "--json"])
        except SystemExit as stop:
            allowed = (0, 1) if line.startswith("compact verify") else (0,)  # its speed check depends on the machine
            assert (stop.code or 0) in allowed and out.getvalue(), f"vitscope {line}: {err.getvalue()}"
    return json.loads(out.getvalue())


def call_other_functions(returned):
    """Call the public functions that the commands may not have called."""
    model = vitscope.load("probe")
    returned["explain"] = vitscope.explain(model, IMAGE)
    returned["explain_answer"] = vitscope.explain(talkers.model("llava"), talkers.photo(), prompt="Who?", answer="cat")
    vitscope.load_features("features")
    vitscope.load_transcoder("transcoder")
    vitscope.serve(model, VAL, "scratch/served", port=0).stop()
    if "export" not in returned:
        vitscope.export(model, "scratch/exported")
