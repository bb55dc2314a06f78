"""The model, images and options of unfinished-run.zip, which holds the output folder of a run stopped after 5 steps.

The archive was written by vitscope at commit a103bf5, whose work folders have other names than today's:

    PYTHONPATH=OLD_CHECKOUT/src python tests/features/unfinished_run.py tests/features/unfinished-run
"""

import shutil
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from unittest import mock

import timm
import torch

import vitscope

OPTIONS = {"layers": 1, "features": 16, "steps": 12}


def pattern(shape, seed):
    """Values that are the same on every machine, and with every version of torch."""
    places = torch.arange(torch.Size(shape).numel()) + 1000 * seed
    return ((places * places % 251 - 125) / 256).view(shape)


def model_and_images():
    module = timm.models.VisionTransformer(img_size=16, patch_size=8, num_classes=2, embed_dim=8, depth=2, num_heads=2)
    for seed, parameter in enumerate(module.parameters()):
        parameter.data.copy_(pattern(parameter.shape, seed))
    return vitscope.load(module, device="cpu", dtype="float32"), list(pattern((8, 3, 16, 16), 0))


if __name__ == "__main__":
    step, taken = torch.optim.Adam.step, []

    def stopping(optimiser):
        if len(taken) == 5:
            raise KeyboardInterrupt
        taken.append(step(optimiser))

    with TemporaryDirectory() as out, mock.patch("vitscope.data.checkpoints.SAVE_EVERY", -1):
        with mock.patch.object(torch.optim.Adam, "step", stopping), suppress(KeyboardInterrupt):
            vitscope.train_features(*model_and_images(), out, **OPTIONS)
        shutil.make_archive(sys.argv[1], "zip", out)
