"""How a compact model is trained: the paper's protocol, and our defaults."""

from dataclasses import dataclass, replace

from vitscope.errors import check_choice, check_counts

CONDITIONS = {
    "baseline": "ZACH-ViT in FP32",
    "adam": "qZACH-ViT, on the classification loss alone",
    "sum": "qZACH-ViT, plus the attribution loss",
    "raso": "qZACH-ViT, with the attribution loss through RASO",
}
SEEDS = 3, 5, 7, 11, 13, 17, 19, 23, 29, 31


@dataclass(frozen=True)
class Recipe:
    epochs: int
    rate: float
    batch_size: int = 16
    dropout: float = 0.1
    cosine: bool = False  # warm up for a tenth of the steps, then fall to 0
    patches: int | None = None  # train on a random sample of this many; the network has no positions to miss
    shifts: bool = False  # by up to half a patch
    conditioning: tuple[float, float] | None = None  # the gains of `Conditioning`


PAPER = Recipe(epochs=23, rate=1e-4)
DEFAULT = Recipe(epochs=50, rate=1e-3, dropout=0.0, cosine=True, patches=32, shifts=True, conditioning=(60, 8))


def choose_recipe(paper: bool, epochs: int | None, batch_size: int | None) -> Recipe:
    check_counts(epochs=epochs, batch_size=batch_size)
    recipe = PAPER if paper else DEFAULT
    return replace(recipe, epochs=epochs or recipe.epochs, batch_size=batch_size or recipe.batch_size)


def check_condition(name: str) -> None:
    check_choice("condition", name, CONDITIONS)
