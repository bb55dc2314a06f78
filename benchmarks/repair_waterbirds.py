"""Audit, repair and export on Waterbirds, with no group labels, beside three published remedies.

The probe is fitted on train.csv without its group column. The other remedies use val.csv, with its groups. Ours uses
neither. test.csv is used only for the final table, and our model is scored there in plain transformers.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from suites import MODELS, arguments
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForImageClassification

import vitscope
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.metrics.groups import ClassifierScores, group_accuracies
from vitscope.models.heads import linear_head
from vitscope.models.passes import collect
from vitscope.models.refit import RefitSettings, balanced, refit
from vitscope.probes.fitting import choose_penalty, fit_head, held_out_rows
from vitscope.runs.run import Run
from vitscope.targets.labels import classes_of

PENALTIES = 1e-3, 1e-2, 1e-1, 1.0


def penalty_for(features: Tensor, classes: Tensor, seed: int) -> float:
    return choose_penalty(features, classes, held_out_rows(classes, seed))[0]


def scores(predicted: Tensor, examples: Sequence[Example]) -> ClassifierScores:
    labels = [example.label for example in examples]
    correct = predicted == torch.tensor([label == "waterbird" for label in labels])
    return group_accuracies(correct, labels, [example.group for example in examples])


def in_transformers(folder: Path, examples: Sequence[Example]) -> Tensor:
    network, processor = (
        AutoModelForImageClassification.from_pretrained(folder),
        AutoImageProcessor.from_pretrained(folder),
    )
    inputs = (processor(Image.open(example.source).convert("RGB"), return_tensors="pt") for example in examples)
    with torch.no_grad():
        return torch.cat([network(**each).logits.argmax(1) for each in inputs])


def published(model: vitscope.Model, splits: Sequence[Sequence[Example]], seed: int) -> dict[str, Tensor]:
    """The test predictions of our reconstructions of each remedy."""
    head = linear_head(model)
    with Run(None, "features") as run:
        train, val, test = (collect(run, model, split, 8, "Reading features", head.features) for split in splits)
    classes, val_classes = (classes_of(model, split) for split in splits[:2])

    def best(heads: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        chosen = max(heads, key=lambda each: scores(F.linear(val, *each).argmax(1), splits[1]).worst_group)
        return F.linear(test, *chosen).argmax(1)

    weights = balanced(classes.tolist())
    by_class = [refit(head.weight, head.bias, train, classes, weights, None, RefitSettings(0, 0, p)) for p in PENALTIES]

    # AFR (Qiu et al.): a head from four fifths is refitted on the rest, with weight on the images that it gets wrong.
    first, rest = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed)).split(len(train) * 4 // 5)
    start, reweighted = (
        fit_head(train[first], classes[first], penalty_for(train, classes, seed)),
        [],
    )
    right = start(train[rest]).softmax(1).gather(1, classes[rest, None])[:, 0]
    for gamma, penalty in product((0, 2, 4, 8, 16), PENALTIES):
        weights = F.normalize(balanced(classes[rest].tolist()) * (-gamma * right).exp(), p=1, dim=0)
        settings = RefitSettings(1, 0, penalty)
        reweighted.append(refit(start.weight, start.bias, train[rest], classes[rest], weights, None, settings))

    return {
        "The probe": F.linear(test, head.weight, head.bias).argmax(1),
        "Class balancing": best(by_class),
        "AFR": best(reweighted),
        "DFR": fit_head(val, val_classes, penalty_for(val, val_classes, seed))(test).argmax(1),
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seed", type=int, action="append", help="0, 1 and 2 by default")
    parser.add_argument("--limit", type=int, help="training photos")
    args = parser.parse_args()
    folder = args.data / "waterbirds"
    train = [replace(example, group=None) for example in read_data(folder / "train.csv", args.limit)]
    val, test = (read_data(folder / f"{split}.csv") for split in ("val", "test"))
    for key, seed in product(args.model or ["dinov2", "vit"], args.seed or range(3)):
        out = args.out / f"waterbirds-{key}"
        if not (out / "probe/probe.json").exists():
            vitscope.fit_probe(MODELS[key], train, out / "probe")
        audit = vitscope.audit(out / "probe", train, out / f"audit-{seed}", subject="a bird", seed=seed)
        repair = vitscope.repair(audit, out / f"repaired-{seed}", seed=seed)
        print(audit.verdict, audit.cues[0], repair.verdict, repair.settings, sep="\n", flush=True)
        vitscope.export(repair.model, out / f"exported-{seed}")
        rows = published(vitscope.load(out / "probe"), (train, val, test), seed)
        for name, predicted in (rows | {"`repair`": in_transformers(out / f"exported-{seed}", test)}).items():
            result = scores(predicted, test)
            groups = " | ".join(f"{row.accuracy:.2f}" for row in result.groups)
            print(
                f"| {key} | {seed} | {name} | {groups} | {result.worst_group:.2f} | {result.mean_over_groups:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
