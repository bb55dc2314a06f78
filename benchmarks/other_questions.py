"""Similarity, segmentation, detection and one channel, on real weights. Pictures go to --out."""

import copy
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from scipy.stats import sem
from suites import MODELS, arguments, split_pets, split_varied
from torch import Tensor, nn
from transformers import AutoModel

import vitscope
from vitscope.data.dataset import read_data, read_pixels, sample
from vitscope.data.example import INSIDE, Example
from vitscope.data.images import read_image
from vitscope.metrics.localisation import area, mass_inside
from vitscope.metrics.robustness import cosine
from vitscope.probes.fitting import fit_head

METHODS = ["contrastive-reslrp", "reslrp", "input-x-grad"]


def report(rows: dict[str, list[float]]) -> None:
    for name, values in rows.items():
        print(f"| {name} | {len(values)} | {fmean(values):.2f} ± {sem(values):.2f} |", flush=True)


def mask_of(pet: Example, model: vitscope.Model) -> Tensor:
    return pet.regions[0].mask(pet.read(model.preprocess), model.preprocess)


def similarity(data: Path, out: Path, tuning: bool) -> None:
    """DINOv2-S, between two pets of one breed: the share of the positive relevance that lies on the pet, and SRG."""
    model, rows = vitscope.load(MODELS["dinov2"]), {}
    pets = sorted(sample(split_pets(data)[not tuning], 24, seed=0), key=lambda pet: pet.name)
    for number, (pet, other) in enumerate(zip(pets[::2], pets[1::2], strict=True)):
        target = vitscope.Similar(other.source)
        result = vitscope.evaluate(
            model, [pet], METHODS, ["srg", "localisation"], target=target, steps=4, progress=False
        )
        rows.setdefault("chance", []).append(area(mask_of(pet, model)))
        for method in METHODS:
            for column in ("localisation-positive", "srg"):
                rows.setdefault(f"`{method}`, {column}", []).extend(result.scores(column, method).values())
        if number < 2:
            vitscope.explain(model, pet.source, target).save(out / f"similar-{number}.png")
    report(rows)


class Segmenter(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels).last_hidden_state[:, 1:]).mT.unflatten(2, (16, 16))


def segmentation(data: Path, out: Path, tuning: bool) -> None:
    """A linear head on DINOv2-S, for "pet" in the left or the right half of the pet: the positive relevance there."""
    fitting, reporting = split_pets(data)
    plain, network = (
        vitscope.load(MODELS["dinov2"]),
        Segmenter(AutoModel.from_pretrained(MODELS["dinov2"]), nn.Identity()),
    )
    with torch.no_grad():
        features = network(read_pixels(fitting[::2], plain.preprocess)).flatten(2).mT.flatten(0, 1)
    masks = torch.stack([mask_of(pet, plain) == INSIDE for pet in fitting[::2]]).float()
    network.head = fit_head(features, (F.avg_pool2d(masks, 14) > 0.5).long().flatten(), 1e-2)
    model, rows = vitscope.load(network, labels="background,pet"), {}
    for number, pet in enumerate(sample(fitting[1::2] if tuning else reporting, 20, seed=0)):
        pixels, on_pet = pet.read(model.preprocess).pixels, mask_of(pet, model) == INSIDE
        predicted = F.interpolate(model.predict(pixels[None]), on_pet.shape, mode="bilinear")[0].argmax(0).bool()
        rows.setdefault("The head's IoU", []).append(((predicted & on_pet).sum() / (predicted | on_pet).sum()).item())
        half = on_pet & ((torch.arange(on_pet.shape[1]) < on_pet.nonzero()[:, 1].median()) == number % 2)
        rows.setdefault("chance", []).append(area(half))
        for method in METHODS:
            e = vitscope.explain(model, pixels, vitscope.InRegion(half, "pet"), method, check=False)
            rows.setdefault(f"`{method}`", []).append(mass_inside(e.relevance.relu(), half))
            if number < 2:
                e.save(out / f"segment-{number}-{method}.png")
    report(rows)


def detection(data: Path, out: Path, tuning: bool) -> None:
    """DETR's two most confident objects in a photo, if over 0.9: the positive relevance in each one's own box."""
    model, rows = vitscope.load("facebook/detr-resnet-50", image_size=384), {}
    scenes = read_data(data / "two-objects/masks.csv")
    for number, scene in enumerate(scenes[:5] if tuning else scenes[5:17]):
        for method in METHODS:
            targets = [vitscope.Detection(rank) for rank in range(2)]
            found = vitscope.explain(model, scene.source, targets, method, check=False, batch_size=1, progress=False)
            for rank, e in enumerate(each for each in found if each.probability > 0.9):
                rows.setdefault(f"`{method}`", []).append(mass_inside(e.relevance.relu(), e.outline))
                if method == METHODS[0]:
                    rows.setdefault("chance", []).append(area(e.outline))
                if number < 2:
                    e.save(out / f"detect-{number}-{rank}-{method}.png")
    report(rows)


def one_channel(data: Path, out: Path, tuning: bool) -> None:
    """ViT-B/16 with its first layer summed over the colours, against the original on the same photo in grey."""
    colour = vitscope.load(MODELS["vit"])
    network = copy.deepcopy(colour.module)
    patches = network.vit.embeddings.patch_embeddings
    patches.projection.weight = nn.Parameter(patches.projection.weight.sum(1, keepdim=True))
    patches.num_channels = patches.projection.in_channels = 1
    grey, cosines = vitscope.load(network), []
    for photo in split_varied(data)[1][:5]:
        image = read_image(photo.source).convert("L")
        folded, original = (vitscope.explain(model, image, check=False) for model in (grey, colour))
        assert folded.label == original.label
        cosines.append(cosine(folded.relevance, original.relevance))
    folded.save(out / "grey.png")
    print(f"The least cosine of the two maps, over {len(cosines)} photos: {min(cosines):.5f}")


PARTS: dict[str, Callable[[Path, Path, bool], None]] = {
    part.__name__.replace("_", "-"): part for part in (similarity, segmentation, detection, one_channel)
}


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default")
    parser.add_argument("--tuning", action="store_true", help="use other images than those that are reported")
    args = parser.parse_args()
    for name in args.part or PARTS:
        print(f"## {name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name](args.data, args.out / "questions", args.tuning)


if __name__ == "__main__":
    main()
