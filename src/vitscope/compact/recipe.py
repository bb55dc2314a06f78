"""How a compact model is trained: the paper's protocol, and our defaults. It imports no torch."""

from dataclasses import dataclass, field

CONDITIONS = {
    "baseline": "ZACH-ViT in FP32",
    "adam": "qZACH-ViT, on the classification loss alone",
    "sum": "qZACH-ViT, plus the attribution loss",
    "raso": "qZACH-ViT, with the attribution loss through RASO",
}
SEEDS = 3, 5, 7, 11, 13, 17, 19, 23, 29, 31  # the paper's


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training.

    Attributes:
        epochs: The number of passes over the training images.
        rate: Adam's learning rate.
        batch_size: The number of images in each step.
        dropout: The dropout rate.
        cosine: Warm up for a tenth of the steps, and decay the learning rate to 0 along a cosine.
        patches: Train on a random sample of this many patches per image. The network has no position embedding, so
            it takes any subset.
        shifts: Shift each batch by up to half a patch.
        conditioning: The two gains of `Conditioning`.
        narrow: Use 7-bit weights.
        sufficiency: Include `losses.sufficiency_loss` in the attribution loss.
    """

    epochs: int
    rate: float
    batch_size: int = 16
    dropout: float = 0.1
    cosine: bool = False
    patches: int | None = None
    shifts: bool = False
    conditioning: tuple[float, float] | None = None
    narrow: bool = field(default=False, repr=False)
    sufficiency: bool = field(default=False, repr=False)

    @property
    def key(self) -> str:
        """Checkpoints and a study's folders are named after this key, so it must never change for a released recipe."""
        return repr(self) + " narrow" * self.narrow + " sufficiency" * self.sufficiency


PAPER = Recipe(epochs=23, rate=1e-4)
DEFAULT = Recipe(
    epochs=50,
    rate=1e-3,
    dropout=0.0,
    cosine=True,
    patches=32,
    shifts=True,
    conditioning=(60, 8),
    narrow=True,
    sufficiency=True,
)
