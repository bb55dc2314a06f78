"""Removing the background shortcut from a probe on Waterbirds, beside four other remedies.

The probe is fitted on train.csv, every remedy is chosen on val.csv, and test.csv is used only for the table.
"""

import random
from pathlib import Path

import torch
from suites import MODELS, arguments
from torch import Tensor

import vitscope
from vitscope.data.dataset import read_data
from vitscope.metrics.groups import group_accuracies
from vitscope.models.headless import without_head
from vitscope.probes.fitting import choose_penalty, fit_head, held_out_rows
from vitscope.sparse.ids import FeatureId
from vitscope.targets.labels import classes_of

START = 7  # no edit lies below this block, so its output is computed once


def spufix(head: torch.nn.Linear, pooled: Tensor, classes: Tensor, other: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """(class, mean, component) for the top components of each class's weighted features (Neuhaus et al., arXiv
    2212.04871), the likeliest to be spurious first. In place of a person's judgement, that is how much a component
    adds on the `other` images, which show the class's usual background behind the other bird."""
    scored = []
    for index, weight in enumerate(head.weight):
        weighted = pooled[classes == index] * weight
        for component in torch.linalg.svd(weighted - weighted.mean(0), full_matrices=False).Vh[:16]:
            added = component.sum() * ((pooled[other == index] * weight - weighted.mean(0)) @ component)
            scored.append((added.relu().mean().item(), (index, weighted.mean(0), component)))
    return [entry for _, entry in sorted(scored, key=lambda pair: -pair[0])]


def fixed(head: torch.nn.Linear, pooled: Tensor, flagged: list[tuple[int, Tensor, Tensor]]) -> Tensor:
    logits = head(pooled)
    for index, mean, component in flagged:
        logits[:, index] -= (component.sum() * ((pooled * head.weight[index] - mean) @ component)).relu()
    return logits


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("features", type=Path)
    args = parser.parse_args()
    folder, probe = args.data / "waterbirds", args.out / "waterbirds-probe"
    if not (probe / "probe.json").exists():
        vitscope.fit_probe(MODELS["dinov2"], folder / "train.csv", probe)
    model, features = vitscope.load(probe), vitscope.load_features(args.features)
    head, size = model.head, model.preprocess.size
    val, test = (read_data(folder / f"{split}.csv") for split in ("val", "test"))
    removed = vitscope.find_shortcuts(features, val, args.out / "waterbirds", model=model, layers="8-11").suggested

    def streams(examples: list) -> Tensor:
        return torch.cat([model.hidden_states(e.read(model.preprocess).pixels[None], [START])[START] for e in examples])

    def outputs(variant: vitscope.Model, x: Tensor) -> Tensor:
        return torch.cat([variant.read_out(part, size, after=START) for part in x.split(4)])

    def scores(logits: Tensor, examples: list) -> dict:
        correct = logits.argmax(1) == classes_of(model, examples)
        return group_accuracies(correct, [e.label for e in examples], [e.group for e in examples])

    def best(candidates: list, logits_of) -> object:
        return max(
            candidates, key=lambda c: [scores(logits_of(c), val)[k] for k in ("worst_group", "mean_over_groups")]
        )

    with torch.no_grad():
        x = streams(test)
        pooled_val, pooled = (outputs(without_head(model), states) for states in (streams(val), x))
        classes = classes_of(model, val)
        drawn = random.Random(0).sample(range(features[8].features), len(removed))
        at_random = [FeatureId(FeatureId.parse(feature).layer, n) for feature, n in zip(removed, drawn, strict=True)]
        shift = best([torch.tensor([0, s]) for s in torch.linspace(-6, 6, 121)], lambda s: head(pooled_val) + s)
        usual = torch.tensor([int(e.group == "water") for e in val])
        components = spufix(head, pooled_val, classes, torch.where(usual != classes, usual, -1))
        flagged = best([components[:count] for count in range(1, 13)], lambda some: fixed(head, pooled_val, some))
        penalty, _ = choose_penalty(pooled_val, classes, held_out_rows(classes, 0))
        rows = {
            "The probe": head(pooled),
            f"`edit`, {len(removed)} features": outputs(vitscope.edit(features, removed, model=model), x),
            "As many random features": outputs(vitscope.edit(features, at_random, model=model), x),
            "Moving the threshold": head(pooled) + shift,
            f"SpuFix, {len(flagged)} components": fixed(head, pooled, flagged),
            "Refitting the head": fit_head(pooled_val, classes, penalty)(pooled),
        }
    for name, logits in rows.items():
        result = scores(logits, test)
        groups = " | ".join(f"{row['accuracy']:.2f}" for row in result["groups"])
        print(f"| {name} | {groups} | {result['worst_group']:.2f} | {result['mean_over_groups']:.3f} |")
    print([(row["label"], row["group"], row["images"]) for row in result["groups"]])


if __name__ == "__main__":
    main()
