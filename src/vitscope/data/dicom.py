"""The frames of a DICOM file, with the rescale, the window and the inversion that its header states for each."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from PIL import Image

from vitscope.data.levels import MEASURED, Levels, Measured
from vitscope.extras import require

WINDOWLESS = "vitscope.windowless"  # a key in `Image.info`
_HOUNSFIELD = -1024, 3071


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def read_header(file: IO[bytes], name: str) -> Any:
    return require("pydicom", "formats", f"Reading the DICOM file {name}").dcmread(file, stop_before_pixels=True)


def frame_count(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1)


def frames(file: IO[bytes], header: Any, indices: Iterable[int]) -> Iterator[Image.Image]:
    """Yield these frames. One of more than 8 bits, or with a rescale, has its `Measured` in its `info`."""
    from pydicom import dcmread, pixels, uid

    file.seek(0)
    deflated = header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
    source: Any = dcmread(file) if deflated else file  # one frame cannot be read from a deflated file alone
    for index in indices:
        stored = pixels.pixel_array(source, index=index)
        is_grey = stored.ndim == 2 and header.PhotometricInterpretation != "PALETTE COLOR"
        yield _grey(stored, _frame_header(header, index)) if is_grey else _colour(stored, header)


def _colour(stored: np.ndarray, header: Any) -> Image.Image:
    from pydicom import pixels

    white = 2**header.BitsStored - 1
    if stored.ndim == 2:
        palette = pixels.apply_color_lut(np.arange(white + 1).astype(stored.dtype), header)
        white = 255 if palette.max() < 256 else 65535  # some files keep 8-bit colours in 16-bit entries
        stored = pixels.apply_color_lut(stored, header)[..., :3]
    return Image.fromarray((255 * (stored / white)).round().astype(np.uint8))


def _grey(stored: np.ndarray, header: Any) -> Image.Image:
    from pydicom import pixels

    values, padding = pixels.apply_modality_lut(stored, header).astype(np.float64), _padding(stored, header)
    levels = _levels(stored, header)
    is_eight_bit = levels == (0, 255)
    if header.get("Modality") == "CT" and levels[0] < 0:
        levels, padding = _HOUNSFIELD, padding | (values < _HOUNSFIELD[0])
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    windowed = _windowed(values, header)
    if is_eight_bit:
        image = Measured(values, levels, inverted, values / 255 if windowed is None else windowed).photo("")
    else:
        image = Image.fromarray(values.astype(np.float32))
        image.info[MEASURED] = Measured(values, levels, inverted, windowed, padding)
    image.info[WINDOWLESS] = windowed is None
    return image


def _levels(stored: np.ndarray, header: Any) -> Levels:
    """Return what 0 and the highest value that the stored bits can hold are in the modality's units."""
    from pydicom import pixels

    if stored.dtype.kind == "f":
        return 0, 1
    highest = 2 ** (header.BitsStored - (stored.dtype.kind == "i")) - 1
    low, high = sorted(pixels.apply_modality_lut(np.array([0, highest], stored.dtype), header).tolist())
    return low, high


def _frame_header(header: Any, index: int) -> Any:
    """Return the header with this frame's rescale and window at its top. Multi-frame files keep them in groups."""
    lifted = header[:]
    lifted.file_meta = header.file_meta
    shared = header.get("SharedFunctionalGroupsSequence", ())
    for group in (*shared, *header.get("PerFrameFunctionalGroupsSequence", ())[index : index + 1]):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in group.get(name, ()):
                lifted.update(item)
    return lifted


def _padding(stored: np.ndarray, header: Any) -> np.ndarray:
    """Return a mask of the padding pixels. Files give the value as signed or unsigned, whatever their pixel type."""
    ends = [header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(ends[0], int):
        return np.zeros(stored.shape, bool)
    values = np.array([end for end in ends if isinstance(end, int)]).astype(stored.dtype)
    return (values.min() <= stored) & (stored <= values.max())


def _windowed(values: np.ndarray, header: Any) -> np.ndarray | None:
    """Scale to [0, 1] by the first window (DICOM PS3.3, C.11.2) or the first lookup table, if there is one."""
    from pydicom import pixels

    if header.get("WindowCenter") is not None and header.get("WindowWidth"):
        centre, width = (float(np.ravel(header[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
        function, offsets = header.get("VOILUTFunction"), values - centre
        if function == "SIGMOID":
            return 0.5 + np.tanh(2 * offsets / width) / 2
        ramp = offsets / width if function == "LINEAR_EXACT" else (offsets + 0.5) / max(width - 1, 1e-9)
        return (ramp + 0.5).clip(0, 1)
    if header.get("VOILUTSequence"):
        top = 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
        return (pixels.apply_voi(values.round().astype(np.int64), header) / top).clip(0, 1)
    return None
