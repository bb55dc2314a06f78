"""Does `audit` find known shortcuts and clear honest models, and does `repair` help without doing harm?"""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from audit_sets import IGNORED, MARKED, probed, six_classes, truncated_dinov2
from cheats import squared
from suites import MODELS, arguments

import vitscope
from vitscope.audits.cue_maps import shown_in
from vitscope.cli.output import print_view
from vitscope.data.dataset import read_data
from vitscope.metrics.groups import separation
from vitscope.targets.resolving import class_index


def describe(audit: vitscope.Audit) -> None:
    print_view(audit.view())
    print(f"Outcome: {audit.outcome}", flush=True)


def rank_of_mark(audit: vitscope.Audit, marked: Path, clean: Path) -> int | None:
    """The rank, from 1, of the first cue that is a mark and covers most of the pasted one."""
    image, unmarked = (read_data(table)[0].source for table in (marked, clean))
    truth = (np.asarray(squared(image)) != np.asarray(squared(unmarked))).any(2)
    for rank, cue in enumerate(audit.cues, 1):
        if cue.kind == "mark" and audit.mask(image, cue.id).numpy()[truth].mean() > 0.8:
            return rank
    return None


def marks(data: Path, out: Path) -> None:
    """DINOv2-S truncated to six blocks, with a probe on marked photos."""
    backbone = truncated_dinov2(6)
    for number, (name, marked) in enumerate(MARKED.items()):
        train, clean, test = marked.tables(data, out / str(number))
        audit = vitscope.audit(probed(backbone, train), train, out / f"{number}/audit")
        describe(audit)
        rank = rank_of_mark(audit, train, clean)
        mark = audit.cues[(rank or 1) - 1]
        repair = vitscope.repair(audit, out / f"{number}/repaired", ignore=mark.id, test=test)
        never_marked = vitscope.compare_models(repair.model, probed(backbone, clean), test).after
        scores = repair.test.before, repair.test.after, never_marked
        cells = " | ".join(f"{score.worst_group:.2f} / {score.accuracy:.3f}" for score in scores)
        print(
            f"| {name} | {rank} | {mark.flip_rate:.2f} / {mark.control_rate:.2f} | {cells} | {repair.verdict}",
            flush=True,
        )


def honest(data: Path, out: Path) -> None:
    """The full DINOv2-S with a probe, on marked photos whose classes it knows anyway, and on clean ones."""
    backbone = vitscope.load(MODELS["dinov2"])
    train, _, _ = IGNORED.tables(data, out / "marked")
    describe(vitscope.audit(probed(backbone, train), train, out / "marked/audit"))
    model = vitscope.fit_probe(backbone, data / "imagenette/train", limit=200).model
    describe(vitscope.audit(model, data / "imagenette/train", out / "clean", limit=250, seed=1))


def skin(data: Path, out: Path) -> None:
    """Each artefact that Bissoto et al. annotated, and the cue whose area best identifies the images that have it."""
    table = data / "skin/labels.csv"
    audit = vitscope.audit(probed(vitscope.load(MODELS["dinov2"]), table), table, out)
    describe(audit)
    survey, rows = audit._findings.survey, list(csv.DictReader(table.read_text().splitlines()))
    areas = {name: survey.layout.areas([pattern]) for name, pattern in survey.patterns.items()}
    for artefact in list(rows[0])[2:]:
        has = np.array([row[artefact] == "1" for row in rows])
        auc = {name: roc_auc(area, has) for name, area in areas.items()}
        best = next(cue for cue in audit.cues if cue.id == max(auc, key=auc.get))
        shown = shown_in(areas[best.id])
        print(
            f"| {artefact} | {has.sum()} | {best.id} | {auc[best.id]:.2f} | {has[shown].mean():.2f} | "
            f"{shown[has].mean():.2f} | {best.flip_rate:.2f} / {best.control_rate:.2f} of {best.swaps} |"
        )


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    return separation(torch.tensor(scores[positive]), torch.tensor(scores[~positive]))["roc_auc"]


def scenes(data: Path, out: Path) -> None:
    """Six classes whose background is correlated with the class."""
    train, test = six_classes(data, out, seed=0)
    audit = vitscope.audit(probed(vitscope.load(MODELS["dinov2"]), train), train, out / "audit")
    describe(audit)
    print_view(vitscope.repair(audit, out / "repaired", test=test).view())


def thousand_classes(data: Path, out: Path) -> None:
    """ViT-B/16's own head, repaired for two classes, on the photos of the other 998."""
    model, wanted = vitscope.load(MODELS["vit"]), ["n02979186", "n03425413"]
    indices = [class_index(model, synset) for synset in wanted]
    # The model never learned a mark, so a repair needs a cue that it does use: the background.
    audit = vitscope.audit(model, data / "imagenette/train", out / "audit", classes=wanted, limit=80)
    describe(audit)
    scene = next(cue.id for cue in audit.cues if cue.kind == "scene")
    others = [photo for photo in read_data(data / "imagenet-1000/labels.csv") if int(photo.label) not in indices]
    repair = vitscope.repair(audit, out / "repaired", ignore=scene, test=others)
    print_view([repair.verdict, *repair.held_out.tables()])
    print(f"Changed: {len(repair.test.differences)} of {repair.test.images} predictions.")


PARTS: dict[str, Callable[[Path, Path], None]] = {
    part.__name__.replace("_", "-"): part for part in (marks, honest, skin, scenes, thousand_classes)
}


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default")
    args = parser.parse_args()
    for name in args.part or PARTS:
        print(f"## {name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name](args.data, args.out / f"audits/{name}")


if __name__ == "__main__":
    main()
