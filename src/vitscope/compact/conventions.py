"""The input and output conventions that the trained network and its ONNX graph share. It imports no torch."""

import numpy as np
from PIL import Image

SIDE, PATCH = 224, 16  # the sides of the input and of a patch, in pixels
GRID = SIDE // PATCH  # patches along each side
GRAPH_VERSION = 1  # the format_version in the ONNX metadata
PREPROCESSING = "RGB, resized to 224×224 (bilinear, as Pillow does it), divided by 255, as N×3×224×224 float32"


def resized(photo: Image.Image) -> np.ndarray:
    """Return the photo as (3, 224, 224) uint8."""
    return np.ascontiguousarray(np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).transpose(2, 0, 1))


def to_unit_range(images: np.ndarray) -> np.ndarray:
    return images.astype(np.float32) / np.float32(255)


def by_class(outputs: np.ndarray) -> np.ndarray:
    """Give logits or evidence one entry per class on axis 1. A binary model's single output z becomes (−z, z)."""
    return np.concatenate([-outputs, outputs], axis=1) if outputs.shape[1] == 1 else outputs
