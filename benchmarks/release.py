"""This checkout against another version: the largest difference in each result, and the ratio of processor times.

Both make the same public calls on pretrained models, on the CPU, one after the other and each in its own process. The
training runs are tiny, because they only have to show a change. To get a checkout of a release, use `git worktree add`.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import vitscope

ROOT = Path(__file__).resolve().parents[1]
CONTRASTIVE = "contrastive-reslrp"
METHODS = CONTRASTIVE, "reslrp", "gated-reslrp", "attnlrp", "rollout", "legrad"
SECONDS = "seconds"  # stored beside each job's results
Results = dict[str, Tensor]


class Inputs(NamedTuple):
    """What the jobs share. Loading it is not timed."""

    vit: vitscope.Model
    swin: vitscope.Model
    dinov2: vitscope.Model
    small_dinov2: vitscope.Model
    photo: Path
    other_photo: Path
    train: str
    test: str

    @classmethod
    def load(cls, data: Path) -> "Inputs":
        cells = vitscope.sample_data("cells", count=40)
        return cls(
            vit=vitscope.load("google/vit-base-patch16-224"),
            swin=vitscope.load("microsoft/swin-tiny-patch4-window7-224"),
            dinov2=vitscope.load("facebook/dinov2-small"),
            small_dinov2=vitscope.load("facebook/dinov2-small", image_size=112),
            photo=data / "samples" / "chelsea.png",
            other_photo=data / "samples" / "coffee.png",
            train=cells.train,
            test=cells.test,
        )


def head_weight(model: vitscope.Model) -> Tensor:
    assert model.head is not None
    return model.head.state_dict()["weight"]


def heatmaps(inputs: Inputs) -> Results:
    explanations = {
        **{method: vitscope.explain(inputs.vit, inputs.photo, method=method) for method in METHODS},
        "swin": vitscope.explain(inputs.swin, inputs.photo, method=CONTRASTIVE),
        "similar": vitscope.explain(inputs.dinov2, inputs.photo, vitscope.Similar(inputs.other_photo), CONTRASTIVE),
    }
    return {name: explanation.relevance for name, explanation in explanations.items()}


def probe(inputs: Inputs) -> Results:
    fitted = vitscope.fit_probe(inputs.small_dinov2, inputs.train, "probe", progress=False)
    return {"head": head_weight(fitted.model)}


def features(inputs: Inputs) -> Results:
    plain = vitscope.train_features("probe", inputs.train, "features", layers="10-11", k=16, steps=20, progress=False)
    return {"plain": plain[11].decoder}


def circuits(inputs: Inputs) -> Results:
    circuit = vitscope.circuit("features", inputs.photo, nodes=4)
    circuit.measure(progress=False)
    return {
        "nodes": torch.tensor([[node.importance, node.measured] for node in circuit.nodes]),
        "scores": torch.tensor([circuit.faithfulness, circuit.completeness]),
    }


def transcoders(inputs: Inputs) -> Results:
    transcoder = vitscope.train_transcoder("probe", inputs.train, "transcoder", steps=4, limit=20, progress=False)
    return {"decoder": transcoder[6].decoder}


def evaluation(inputs: Inputs) -> Results:
    evaluated = vitscope.evaluate("probe", inputs.test, ["reslrp"], ["srg"], limit=3, progress=False)
    return {"srg": torch.tensor(list(evaluated.scores("srg", "reslrp").values()))}


def compact(inputs: Inputs) -> Results:
    trained = vitscope.train_compact(inputs.train, "compact", shots=4, epochs=2, limit=4, progress=False)
    return {"weights": torch.nn.utils.parameters_to_vector(trained.network.parameters())}


def audit(inputs: Inputs) -> Results:
    cues = vitscope.audit("probe", inputs.train, "audit", progress=False).cues
    rows = [[cue.flip_rate, cue.control_rate, cue.p_value, cue.area, cue.images, cue.ticked] for cue in cues]
    return {"cues": torch.tensor(rows)}


def repair(inputs: Inputs) -> Results:
    repaired = vitscope.repair("audit", "repaired", ignore=["C0", "C1"], test=inputs.test, progress=False)
    return {"head": head_weight(repaired.model), "helped": torch.tensor(repaired.helped)}


# A job may open the folders that earlier ones wrote.
JOBS: list[Callable[[Inputs], Results]] = [
    heatmaps,
    probe,
    features,
    circuits,
    transcoders,
    evaluation,
    compact,
    audit,
    repair,
]


def record(checkout: Path, data: Path, folder: Path) -> None:
    """Run every job, and write its results and its time to a file in `folder`."""
    if not Path(vitscope.__file__).is_relative_to(checkout / "src"):
        sys.exit(f"{checkout} holds no src/vitscope. Give the root of a checkout.")
    os.chdir(folder)
    inputs = Inputs.load(data)
    for job in JOBS:
        started = time.process_time()
        results = job(inputs) | {SECONDS: torch.tensor(time.process_time() - started)}
        tensors = {name: tensor.detach().double().contiguous() for name, tensor in results.items()}
        save_file(tensors, f"{job.__name__}.safetensors")


def in_own_process(checkout: Path, data: Path, folder: Path) -> list[Results]:
    """Return each job's results with the version in `checkout`."""
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, checkout, data, "--record", folder], env=environment, check=True)
    return [load_file(folder / f"{job.__name__}.safetensors") for job in JOBS]


def difference(ours: Tensor, theirs: Tensor) -> float:
    """The largest absolute difference. It is infinite if the shapes differ, or if only one side has a NaN."""
    if ours.shape != theirs.shape or not torch.equal(ours.isnan(), theirs.isnan()):
        return math.inf
    return (ours - theirs).abs().nan_to_num(0, math.inf).max().item() if ours.numel() else 0.0


def print_comparison(ours: list[Results], theirs: list[Results]) -> None:
    print("| Job | Results | Largest difference | This checkout | The other | Ratio |\n|---|---|---|---|---|---|")
    for job, our_results, their_results in zip(JOBS, ours, theirs, strict=True):
        now, before = our_results[SECONDS].item(), their_results[SECONDS].item()
        differences = [difference(our_results[name], their_results[name]) for name in our_results.keys() - {SECONDS}]
        times = f"{now:.1f} s | {before:.1f} s | {now / before:.2f}"
        print(f"| {job.__name__} | {len(differences)} | {max(differences):.3g} | {times} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the root of a checkout of the other version")
    parser.add_argument("data", type=Path, help="the folder with samples/")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    checkout, data = args.checkout.resolve(), args.data.resolve()
    if args.record:
        record(checkout, data, args.record)
        return
    with TemporaryDirectory() as scratch:
        theirs = in_own_process(checkout, data, Path(scratch, "theirs"))
        ours = in_own_process(ROOT, data, Path(scratch, "ours"))
    print_comparison(ours, theirs)


if __name__ == "__main__":
    main()
