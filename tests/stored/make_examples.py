"""One small example of each stored format, from a made-up model. Its numbers are no trained weights of any use.

For a new format version, add an archive and keep the older ones: python tests/stored/make_examples.py formats-N.zip
"""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

import vitscope
from vitscope.audits.stored import StoredAudit
from vitscope.cli import app
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.stored import Compact
from vitscope.sparse.examples import recall

COMMANDS = """
probe DATA --model tiny --out probe
features train DATA --model probe --features 16 --k 4 --steps 4 --out features
features rename features L1#2 named
features atlas features DATA --out scratch
features sweep DATA --model tiny --features 8 --k 2 --steps 2 --out reports
features detectors features DATA --layers 0 --out reports
circuit cells/val/rough/0.png --features features --nodes 2 --method activation-map --out reports
circuit-eval DATA --features features --sizes 2,4 --method nodes --limit 2 --out reports
shortcuts cells/val.csv --features features --top 1 --out reports
edit --features features --remove L1#2,L0#1 --scale L0#3=5 --data cells/val.csv --out edit
edit --features features --remove L1#2 --refit --data cells/train.csv --out refitted
audit cells/train.csv --model probe --cue-model self --out audit
repair audit --ignore C0,C1,C2 --out repaired
transcoder train DATA --model probe --activation jumprelu --features 16 --k 4 --steps 4 --out transcoder
transcoder replace transcoder --out replacement
transcoder evaluate transcoder DATA --out reports
transcoder inspect transcoder cells/val/rough/0.png --data DATA --top 2 --out reports
explain cells/val/rough/0.png --model probe --save-raw --out reports
evaluate DATA --model probe --method reslrp --limit 2 --out reports
diagnose DATA --model probe --limit 2 --out reports
compact train DATA --shots 1 --epochs 1 --out compact
compact study DATA --shots 1 --epochs 1 --seeds 1 --condition raso --maps 0 --out reports
"""


def pattern(*shape):
    """It repeats, so that it takes no room in the archive."""
    return (torch.arange(np.prod(shape)) * 7 % 11 / 10 - 0.5).view(shape)


def make():
    """In the current folder."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained("tiny")
    vitscope.sample_data("cells", count=12, progress=False)
    for line in COMMANDS.replace("DATA", "cells/train.csv").strip().splitlines():
        app(line.split(), standalone_mode=False)
    compact = Compact.read(Path("compact"))
    for weight in compact.network.requires_grad_(False).parameters():
        weight.copy_(pattern(*weight.shape) / 4)
    compact.save(Path("compact"))
    graph = vitscope.export_compact(compact, "compact")
    app(["compact", "verify", "compact", str(graph), "cells/val.csv", "--out=reports"], standalone_mode=False)


def behaviour():
    """What the stored things in the current folder compute."""
    pixels, image = pattern(1, 3, 8, 8), (255 * (pattern(1, 3, 224, 224) + 0.5)).byte().numpy()
    features, transcoder = vitscope.load_features("features"), vitscope.load_transcoder("transcoder")
    models = filter(lambda name: Path(name).exists(), ("probe", "edit", "replacement", "refitted", "repaired"))
    found = {name: vitscope.load(name, device="cpu").predict(pixels) for name in models}
    found |= {"features": features[1].reconstruct(pattern(2, 8)), "baseline": features[1].baseline.error}
    found |= {"transcoder": transcoder[1].encode(pattern(2, 8)), "usual": transcoder[1].usual_outputs}
    found |= {
        "compact": Compact.read(Path("compact"))(image)[0],
        "onnx": OnnxModel(Path("compact/model.onnx"))(image)[0],
    }
    texts = {"names": features.names.user_given, "examples": recall(features, 1).top}
    if Path("audit").exists():
        audit = StoredAudit.read(Path("audit"))
        found |= {"cues": torch.tensor([cue.flip_rate for cue in audit.cues]), "regions": audit.layout.maps.regions[0]}
    return {"numbers": {name: own.flatten().tolist() for name, own in found.items()}, "texts": texts}


if __name__ == "__main__":
    archive = Path(__file__).parent.resolve() / Path(sys.argv[1]).stem
    with TemporaryDirectory() as temporary, chdir(temporary):
        make()
        for folder in ("scratch", "cells", "reports/runs", "reports/progress"):
            shutil.rmtree(folder)
        for path in [path for path in Path().rglob("*") if path.suffix in (".png", ".svg", ".html", ".jsonl")]:
            path.unlink()
        for path in Path().rglob("*.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        index = Path("replacement/replacement.json")
        index.write_text(json.dumps(json.loads(index.read_text()) | {"transcoder": "../transcoder"}))
        Path("behaviour.json").write_text(json.dumps(behaviour()))
        shutil.make_archive(str(archive), "zip")
