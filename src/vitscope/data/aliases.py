"""The types of what a user may pass as an image or as a data set."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from vitscope.data.source import Data

# A path, a PIL image, an array, or a preprocessed tensor.
ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor

# The path of a folder, a table, shards or an .npz; a hub name; a `Data`; or images in memory, as a list, as
# (image, label) pairs, or as a torch or Hugging Face data set.
DataLike = str | os.PathLike[str] | Data | Iterable[Any] | Dataset[Any]
