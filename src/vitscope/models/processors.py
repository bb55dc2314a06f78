"""Converting a transformers image processor to a `Preprocess`, and checking the result against it on one image."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vitscope.data.preprocess import Preprocess, Size, as_size
from vitscope.models.hub import quiet_transformers

OWN = "the checkpoint's own"
_TOLERANCE = 1.5 / 255  # on average; Pillow's and torchvision's filters round differently


def checked(preprocess: Preprocess, processor: Any) -> Preprocess:
    """Return `preprocess`.

    It keeps "the checkpoint's own" as its origin only if it reproduces the processor's tensor. If it gives another
    tensor, it reads no image until the user has chosen the steps.
    """
    if preprocess.fit == "patches" or len(preprocess.mean) != 3:  # the tensor is not an RGB image
        return preprocess
    height, width = (max(size, resize) for size, resize in zip(preprocess.size, preprocess.resize, strict=True))
    colours = np.random.default_rng(0).integers(0, 256, (height // 8 + 2, width // 8 + 2, 3), dtype=np.uint8)
    photo = Image.fromarray(colours).resize((width * 3 // 2 + 7, height + 6), Image.Resampling.BILINEAR)
    try:
        with quiet_transformers():
            theirs = next(value for key, value in processor([photo], return_tensors="pt").items() if "pixel_v" in key)
    except Exception:  # some processors need more than a photo, and each fails differently
        return replace(preprocess, origin="read from the checkpoint's processor, and not checked against it")
    ours, theirs = preprocess(photo), theirs.reshape(-1, *theirs.shape[-3:])[0].float()
    if ours.shape == theirs.shape and (preprocess.to_unit(ours) - preprocess.to_unit(theirs)).abs().mean() < _TOLERANCE:
        return preprocess
    return replace(preprocess, origin="close to the checkpoint's processor, whose tensor differs", unknown="steps")


def colours_of(processor: Any, assumed: Preprocess) -> Preprocess:
    """Return `assumed` with the processor's normalisation and filter. A single mean or std applies to every channel."""
    normalises = getattr(processor, "do_normalize", False) and getattr(processor, "image_mean", None) is not None
    mean, std = (np.ravel(processor.image_mean), np.ravel(processor.image_std)) if normalises else (0.0, 1.0)
    channels = np.ones(len(assumed.mean) if np.size(mean) == np.size(std) == 1 else 1)
    # Fold any scaling other than 1/255 into the mean and std, and likewise ViViT's shift to [−1, 1].
    rescales = getattr(processor, "do_rescale", False)
    unit = 255 * (getattr(processor, "rescale_factor", 1 / 255) if rescales else 1)
    offset = 1 if rescales and getattr(processor, "offset", False) else 0
    mean, std = np.broadcast_arrays(channels * (mean + offset) / unit, channels * std / unit)
    return replace(
        assumed,
        mean=tuple(mean.tolist()),
        std=tuple(std.tolist()),
        resample=_filter_name(getattr(processor, "resample", None)),
        bgr=bool(getattr(processor, "do_flip_channel_order", False)),
        origin=OWN,
    )


def from_processor(processor: Any, assumed: Preprocess) -> Preprocess:
    """Return the processor's preprocessing. `assumed` supplies what it does not state, such as a default size."""
    preprocess = colours_of(processor, assumed)
    if preprocess.fit == "patches":
        size = _squarest(processor.max_num_patches, preprocess.patch)
        return replace(preprocess, size=size, resize=size)
    return replace(preprocess, **_geometry(processor))


def _filter_name(resample: Any) -> str:
    if isinstance(resample, int):
        return Image.Resampling(resample).name.lower()
    return str(getattr(resample, "value", "bilinear")).removesuffix("-exact")  # torchvision's


def _geometry(processor: Any) -> dict[str, Any]:
    """Return the fields of a `Preprocess` that describe the processor's resize and crop."""
    kind, edges = type(processor).__name__, getattr(processor, "size", None) or {}
    crop = _height_width(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    shortest, exact = edges.get("shortest_edge"), _height_width(edges)
    if not getattr(processor, "do_resize", True):
        return {"fit": "crop", "size": crop, "resize": crop} if crop else {"fit": "native"}
    if not (shortest or exact):
        if most := _height_width(edges, "max_height", "max_width"):
            return {"fit": "within", "size": most, "resize": most}
        if longest := edges.get("longest_edge"):
            return {"fit": "within", "size": as_size(longest), "resize": as_size(longest)}
        return {"fit": "native", "multiple": getattr(processor, "size_divisor", None) or 1}
    size = exact or as_size(shortest)
    if share := getattr(processor, "crop_pct", None) or (224 / 256 if kind.startswith("Levit") and shortest else None):
        if kind.startswith("ConvNext") and size[0] >= 384:
            return {"fit": "squash", "size": size, "resize": size}
        return {"fit": "cover", "size": crop or size, "resize": (int(size[0] / share), int(size[1] / share))}
    if crop and kind.startswith("Perceiver"):  # it crops first, to the share that `size` is of `crop`
        return {"fit": "cover", "size": size, "resize": crop}
    if crop:
        return {"fit": "squash" if exact else "cover", "size": crop, "resize": size}
    if shortest:
        divisor = getattr(processor, "size_divisor", None)  # as MaskFormer's has
        multiple = divisor or (16 if kind.startswith("Yolos") else 1)
        limits = {"longest": edges.get("longest_edge"), "multiple": multiple, "round_up": bool(divisor)}
        side = shortest // multiple * multiple
        return {"fit": "shortest", "size": (side, side), "resize": size, **limits}
    multiple = int(getattr(processor, "ensure_multiple_of", None) or 0) or 1
    rounded = round(size[0] / multiple) * multiple, round(size[1] / multiple) * multiple
    if getattr(processor, "keep_aspect_ratio", False):
        return {"fit": "closest", "size": rounded, "resize": size, "multiple": multiple}
    return {"fit": "squash", "size": rounded, "resize": rounded}


def _height_width(edges: Any, height: str = "height", width: str = "width") -> Size | None:
    return (edges[height], edges[width]) if edges and edges.get(height) else None


def _squarest(patches: int, patch: int) -> Size:
    rows = max(n for n in range(1, int(patches**0.5) + 1) if patches % n == 0)
    return rows * patch, patches // rows * patch
