"""What the trained network and its exported graph agree on. It imports no torch."""

import numpy as np
from PIL import Image

SIDE, PATCH = 224, 16
GRID = SIDE // PATCH
PROJECTIONS = 16
GRAPH_VERSION = 1  # the format_version in its metadata
PREPROCESSING = "RGB, resized to 224×224 (bilinear, as Pillow does it), divided by 255, as N×3×224×224 float32"


def resized(photo: Image.Image) -> np.ndarray:
    """(3, 224, 224) uint8."""
    return np.ascontiguousarray(np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).transpose(2, 0, 1))


def unit(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32) / np.float32(255)


def by_class(outputs: np.ndarray) -> np.ndarray:
    """Logits or evidence with a row for each class on axis 1. A single logit speaks for the second of two."""
    return np.concatenate([-outputs, outputs], axis=1) if outputs.shape[1] == 1 else outputs
