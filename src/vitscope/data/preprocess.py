"""Resize, crop and normalise, kept as data so that masks and heatmaps can follow the same geometry."""

import math
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import TypeAdapter, model_validator
from torch import Tensor

from vitscope.data.images import check_pixels
from vitscope.data.levels import Levels
from vitscope.errors import InputError, check_choice

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIDE = 8192  # of a model's input
RESAMPLINGS = ("bilinear", "bicubic", "lanczos", "nearest", "torch-nearest")

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class Preprocess:
    """How a photo becomes a model's input.

    `fit` says how the photo is resized. These modes are followed by a centre crop to `size`:

    | `fit` | Resize |
    |---|---|
    | "squash" | To exactly `resize` |
    | "cover" | Keeping the aspect ratio, until the photo covers `resize` |
    | "pad" | Keeping the aspect ratio, until the photo fits inside `resize` |
    | "crop" | None |

    These modes keep the aspect ratio and have no crop, so `size` is only a typical size. Except under "patches", each
    side is rounded to a multiple of `multiple`:

    | `fit` | Resize |
    |---|---|
    | "patches" | To as many whole patches as `size` holds |
    | "shortest" | Until the photo covers `resize`, or its longer side reaches `longest` |
    | "within" | Until the photo fits inside `resize` |
    | "closest" | Until one side matches `resize`, whichever changes the photo less |
    | "native" | None |

    `mean` and `std` have a value for each channel. A volume or a video has `frames`, each of size `size`. They are
    stacked from top to bottom, so that other code can treat them as one tall image.

    `levels` are the values of black and white in files of more than 8 bits, if the model was fitted on such files.
    """

    size: Size
    resize: Size
    fit: Literal["squash", "cover", "pad", "patches", "crop", "shortest", "within", "closest", "native"] = "squash"
    resample: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    patch: int = 16
    round_crop: bool = False  # torchvision and timm round the crop's offset; transformers rounds it down
    origin: str = "assumed"
    longest: int | None = None
    multiple: int = 1
    round_up: bool = False  # to that multiple
    fill: tuple[int, ...] | None = None  # the colour of padding, if not black
    bgr: bool = False  # the model takes its channels in reverse; `mean` and `std` are in the photo's order
    frames: int = 0
    levels: Levels | None = field(default=None, repr=False)
    # What the user must state before an image can be read: the "size", or all the "steps".
    unknown: Literal["size", "steps"] | None = field(default=None, repr=False, compare=False)
    # Stored by a release that stretched each windowless DICOM image, and read no picture in its own units.
    stretched: bool = field(default=False, repr=False, compare=False)

    def __repr__(self) -> str:
        """Keys of resumable work are digests of this text, so it names `levels` only if they are set."""
        names = [entry.name for entry in fields(self) if entry.repr] + ["levels"] * (self.levels is not None)
        return f"Preprocess({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @model_validator(mode="before")
    @classmethod
    def _mark_earlier_release(cls, stored: Any) -> Any:
        return {"stretched": "levels" not in stored, **stored} if isinstance(stored, dict) else stored

    @property
    def follows_photo(self) -> bool:
        """Whether the input's size differs from photo to photo."""
        return self.fit in ("patches", "shortest", "within", "closest", "native")

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (channels, height, width) of one input."""
        return self.channels, max(self.frames, 1) * self.size[0], self.size[1]

    def with_channels(self, count: int) -> "Preprocess":
        """Adapt the normalisation to `count` channels.

        Grey gets the mean of the three values. A single value from the user applies to any number of bands. Otherwise
        the bands are not normalised.
        """
        if count == self.channels:
            return self
        is_uniform = len({*self.mean}) == len({*self.std}) == 1
        keeps_scale = count == 1 or (is_uniform and self.has_user_normalisation)
        mean, std = (fmean(self.mean), fmean(self.std)) if keeps_scale else (0.0, 1.0)
        origin = self.origin if keeps_scale and is_uniform else f"assumed for {count} channel{'s' * (count > 1)}"
        return replace(self, mean=(mean,) * count, std=(std,) * count, origin=origin)

    @property
    def is_of_photos(self) -> bool:
        """Whether the inputs are grey or colour values from 0 to 1, and not other bands or raw measurements."""
        return self.channels in (1, 3) and max(self.std) <= 1

    @property
    def has_user_normalisation(self) -> bool:
        """Whether the user gave the mean or the std."""
        return any(name in self.origin.partition("with your")[2] for name in ("mean", "std"))

    @property
    def in_file_units(self) -> bool:
        """Whether the user's mean and std are for values as a file stores them, and not for shares of white."""
        return self.has_user_normalisation and max(*map(abs, self.mean), *self.std) > 1

    def check_known(self) -> None:
        """Raise if the checkpoint leaves open how an image is prepared, and the user has not said."""
        if self.unknown == "size":
            raise InputError(
                f"This model has no image processor, and the {self.size[0]} pixels in its config need not be the size "
                "that it was trained at. Give --image-size; DINOv2's own processor uses 224."
            )
        if self.unknown == "steps":
            raise InputError(
                "This model's processor prepares a photo in a way that vitscope cannot follow. In Python, give the "
                "processor's tensor as the image. Or choose the steps yourself, with --resize, --mean and --std."
            )

    def normalisation_flags(self, black: float, white: float) -> str:
        """Return the --mean and --std that do to values between these levels what this does to those from 0 to 1."""
        mean = ",".join(f"{black + value * (white - black):.6g}" for value in self.mean)
        std = ",".join(f"{value * (white - black):.6g}" for value in self.std)
        return f"--mean={mean} --std={std}"

    def __call__(self, photo: Image.Image) -> Tensor:
        return self.normalise(self.view(photo))

    def view(self, photo: Image.Image) -> Image.Image:
        """The photo as the model sees it."""
        (height, width), box = self._geometry(photo.size)
        check_pixels(f"A {photo.width}×{photo.height} image, once resized for the model,", height * width)
        if self.resample == "torch-nearest":  # F.interpolate's default, half a pixel off Pillow's nearest
            rows, columns = np.arange(height) * photo.height // height, np.arange(width) * photo.width // width
            return Image.fromarray(np.asarray(photo)[rows][:, columns]).crop(box)
        resized = photo.resize((width, height), Image.Resampling[self.resample.upper()])
        if self.fill is None or photo.mode != "RGB":
            return resized.crop(box)
        padded = Image.new("RGB", self.size[::-1], self.fill)
        padded.paste(resized, (-box[0], -box[1]))
        return padded

    def view_mask(self, mask: Image.Image) -> Image.Image:
        """A mask with the photo's resize and crop."""
        return (self if "nearest" in self.resample else replace(self, resample="nearest")).view(mask)

    def box(self, photo: Image.Image) -> tuple[float, float, float, float]:
        """The part that the model sees, as (left, top, right, bottom) in the photo's pixels."""
        (height, width), (left, top, right, bottom) = self._geometry(photo.size)
        x, y = photo.width / width, photo.height / height
        return left * x, top * y, right * x, bottom * y

    def box_in_shares(self, photo: Image.Image | None) -> tuple[float, float, float, float]:
        """The same box in shares of the photo. An input that arrived preprocessed has no photo, and is seen whole."""
        if photo is None:
            return 0, 0, 1, 1
        left, top, right, bottom = self.box(photo)
        return left / photo.width, top / photo.height, right / photo.width, bottom / photo.height

    def normalise(self, view: Image.Image) -> Tensor:
        colours = np.atleast_3d(np.array(view.convert("L") if self.channels == 1 else view))
        return self.from_unit(torch.from_numpy(colours).permute(2, 0, 1).contiguous() / 255)

    def from_unit(self, colours: Tensor) -> Tensor:
        """Normalise (..., 3, H, W) colours in [0, 1]."""
        pixels = (colours - _channels(self.mean, colours)) / _channels(self.std, colours)
        return pixels.flip(-3) if self.bgr else pixels

    def to_unit(self, pixels: Tensor) -> Tensor:
        """The colours in [0, 1] of normalised (..., 3, H, W) pixels."""
        pixels = pixels.flip(-3) if self.bgr else pixels
        return pixels * _channels(self.std, pixels) + _channels(self.mean, pixels)

    def to_rgb(self, pixels: Tensor) -> Tensor:
        """Return displayable colours, as (..., 3, H, W) in [0, 1]."""
        values = self.to_unit(pixels)
        return values if self.channels == 3 and self.is_of_photos else as_colours(values)

    def restore(self, pixels: Tensor) -> Image.Image:
        """Undo the normalisation."""
        colours = self.to_rgb(pixels.detach().float().cpu())
        return Image.fromarray((colours * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())

    def overridden(
        self,
        size: Size | None = None,
        mean: Any = None,
        std: Any = None,
        resize: str | None = None,
        resample: str | None = None,
    ) -> "Preprocess":
        """Return a copy with the user's own values. With a new size, the crop covers the same share of the photo."""
        changes: dict[str, Any] = {}
        if size:
            scaled = tuple(
                round(new * before / old) for new, before, old in zip(size, self.resize, self.size, strict=True)
            )
            changes |= {"size": size, "resize": scaled}
            if self.follows_photo and self.fit != "patches":
                changes |= {"fit": "squash", "resize": size}
        if resize is not None:
            check_choice("resize", resize, ("squash", "crop"))
            changes |= {"fit": "squash" if resize == "squash" else "cover", "resize": size or self.size}
        if resample is not None:
            check_choice("resampling", resample, RESAMPLINGS)
            changes["resample"] = resample
        given = {name: _numbers(name, value) for name, value in (("mean", mean), ("std", std)) if value is not None}
        count = max(map(len, given.values()), default=1)
        base = self.with_channels(count) if count > 1 else self
        for name, numbers in given.items():
            if len(numbers) not in (1, base.channels):
                raise InputError(f"The {name} has {len(numbers)} values instead of {count}. Give one for each channel.")
            changes[name] = numbers * (base.channels // len(numbers))
        if std is not None and min(changes["std"]) <= 0:
            raise InputError(f"The std is {std}. Give values above 0.")
        yours = ", ".join(name.replace("fit", "resize") for name in changes if name != "resize")
        if not changes:
            return self
        if {"size": size, "steps": resize and len(given) == 2, None: False}[self.unknown]:
            changes["unknown"] = None
        if given:
            changes["stretched"] = False
        return replace(base, **changes, origin=f"{self.origin}, with your {yours}")

    def __str__(self) -> str:
        height, width = self.size
        target = f"{self.resize[0]}×{self.resize[1]}"
        steps = {
            "squash": f"resize to {target}",
            "cover": f"resize to cover {target}",
            "pad": f"resize and pad to {target}",
            "patches": f"resize to at most {height * width // self.patch**2} patches",
            "crop": "no resize",
            "shortest": f"resize the shorter side to {self.resize[0]}",
            "within": f"resize to fit inside {target}",
            "closest": f"resize one side to that of {target}",
            "native": "the photo's own size",
        }[self.fit]
        if self.follows_photo:
            steps += f", the longer to at most {self.longest}" if self.longest else ""
            steps += f", in multiples of {self.multiple}" if self.multiple > 1 else ""
        steps += f" ({self.resample})" + (", BGR" if self.bgr else "")
        if self.fit in ("cover", "crop") or (self.resize != self.size and not self.follows_photo):
            steps += f", centre crop {height}×{width}"
        if self.frames:
            steps = f"{self.frames} evenly spaced frames, {steps}"
        if self.levels:
            steps = f"values from {self.levels[0]:g} to {self.levels[1]:g}, {steps}"
        mean, std = (" ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        return f"{steps}, mean {mean}, std {std} ({self.origin})"

    @classmethod
    def from_json(cls, stored: str) -> "Preprocess":
        return TypeAdapter(cls).validate_json(stored)

    def _geometry(self, photo_size: tuple[int, int]) -> tuple[Size, tuple[int, int, int, int]]:
        width, height = photo_size
        if self.follows_photo:
            height, width = self._uncropped(height, width)
            return (height, width), (0, 0, width, height)
        want_height, want_width = self.resize
        if self.fit == "squash":
            height, width = self.resize
        elif self.fit == "crop":
            pass
        elif self.fit == "pad" and self.round_crop:  # as timm and open_clip do
            ratio = max(height / want_height, width / want_width)
            height, width = max(round(height / ratio), 1), max(round(width / ratio), 1)
        elif (want_height * width >= want_width * height) == (self.fit == "cover"):
            height, width = want_height, want_height * width // height
        else:
            height, width = want_width * height // width, want_width
        top, left = self._offset(height - self.size[0]), self._offset(width - self.size[1])
        return (height, width), (left, top, left + self.size[1], top + self.size[0])

    def _offset(self, margin: int) -> int:
        """Where the centre crop starts. It is negative where the photo is padded."""
        if not self.round_crop:
            return margin // 2
        return round(margin / 2) if margin >= 0 else math.ceil(margin / 2)

    def _uncropped(self, height: int, width: int) -> Size:
        """The size for a photo, rounded as transformers' processors round it."""
        if self.fit == "patches":
            return self._most_patches(height, width)
        scales, step = (self.resize[0] / height, self.resize[1] / width), self.multiple
        if self.fit == "closest":
            scale = min(scales, key=lambda scale: abs(1 - scale))
            height, width = (round(scale * side / step) * step for side in (height, width))
        elif self.fit == "within":
            height, width = int(height * min(scales)), int(width * min(scales))
        elif self.fit == "shortest":
            short, long = sorted((height, width))
            exact = min(self.resize[0], (self.longest or math.inf) * short / long)
            if round(exact) != short:
                short, long = round(exact), int(exact * long / short)
            height, width = (short, long) if height <= width else (long, short)
        to_integer = math.ceil if self.round_up else math.floor
        return max(to_integer(height / step), 1) * step, max(to_integer(width / step), 1) * step

    def _most_patches(self, height: int, width: int) -> Size:
        budget = self.size[0] * self.size[1] // self.patch**2
        # At the largest scale that fits, one side is a whole number of patches.
        grids = [(n, -(-n * width // height)) for n in range(1, budget + 1)]
        grids += [(-(-n * height // width), n) for n in range(1, budget + 1)]
        rows, columns = max((grid for grid in grids if math.prod(grid) <= budget), key=math.prod)
        return rows * self.patch, columns * self.patch


def as_size(value: Any) -> Size:
    """Read 224, (224, 320), "224" or "224x320" as (height, width)."""
    parts = value.lower().replace("×", "x").split("x") if isinstance(value, str) else np.ravel(value).tolist()
    if len(parts) not in (1, 2) or not all(str(part).strip().isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{value!r} is not an image size. Give one number, or height and width as in 224x320.")
    if max(map(int, parts)) > MAX_SIDE:
        raise InputError(f"The image size {value} is over the limit of {MAX_SIDE} pixels a side. Give a smaller one.")
    return int(parts[0]), int(parts[-1])


def as_colours(values: Tensor) -> Tensor:
    """Convert (..., channels, H, W) to three channels in [0, 1]. Many bands are averaged, and raw values stretched."""
    channels = values.shape[-3]
    if channels > 3:
        values = torch.stack([third.mean(-3) for third in values.tensor_split(3, dim=-3)[::-1]], dim=-3)
    elif channels < 3:
        values = values.mean(-3, keepdim=True).expand(*values.shape[:-3], 3, -1, -1)
    flat = values.flatten(-3)
    ranks = (max(round(share * flat.shape[-1]), 1) for share in (0.005, 0.995))
    low, high = (flat.kthvalue(rank).values[..., None, None, None] for rank in ranks)
    is_unit = (low > -0.01) & (high < 1.01) & (channels <= 3)
    return torch.where(is_unit, values, (values - low) / (high - low).clamp_min(1e-12)).clamp(0, 1)


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, value.replace(",", " ").split() if isinstance(value, str) else np.ravel(value)))
    except ValueError:
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{value!r} is not a {name}. Give one number, or one for each channel, as in 0.5,0.5,0.5.")
    return numbers


def _channels(values: tuple[float, ...], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(-1, 1, 1)
