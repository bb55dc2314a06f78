"""A DICOM file's first frame as a viewer shows it: through its window, and inverted where it says so."""

from typing import IO, Any

import numpy as np
from PIL import Image

from vitscope.extras import require


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def read_header(file: IO[bytes], name: str) -> Any:
    return require("pydicom", "formats", f"Reading the DICOM file {name}").dcmread(file, stop_before_pixels=True)


def first_frame(file: IO[bytes], header: Any) -> Image.Image:
    from pydicom import dcmread, pixels, uid

    file.seek(0)
    deflated = header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
    source: Any = dcmread(file) if deflated else file  # one frame cannot be read from a deflated file alone
    values, kind = pixels.pixel_array(source, index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        shown = values[..., :3] / (255 if values.max() < 256 else 65535)
    elif values.ndim == 3:
        shown = values / (2**header.BitsStored - 1)
    else:
        _lift_frame_settings(header)
        shown = _windowed(pixels.apply_modality_lut(values, header), header, _padding(values, header))
        shown = 1 - shown if kind == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE" else shown
    return Image.fromarray((255 * shown).round().astype(np.uint8))


def _lift_frame_settings(header: Any) -> None:
    """Copy the first frame's rescale and window to the top of the header. Multi-frame files keep them in groups."""
    shared = header.get("SharedFunctionalGroupsSequence", ())
    for group in (*shared, *header.get("PerFrameFunctionalGroupsSequence", ())[:1]):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for item in group.get(name, ()):
                header.update(item)


def _padding(stored: np.ndarray, header: Any) -> np.ndarray:
    """Return a mask of the padding pixels. Files give the value as signed or unsigned, whatever their pixel type."""
    ends = [header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(ends[0], int):
        return np.zeros(stored.shape, bool)
    values = np.array([end for end in ends if isinstance(end, int)]).astype(stored.dtype)
    return (values.min() <= stored) & (stored <= values.max())


def _windowed(values: np.ndarray, header: Any, padding: np.ndarray) -> np.ndarray:
    """Scale to [0, 1] by the first window (DICOM PS3.3, C.11.2), the first lookup table, or the unpadded range."""
    from pydicom import pixels

    if header.get("WindowCenter") is not None and header.get("WindowWidth"):
        centre, width = (float(np.ravel(header[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
        function, offsets = header.get("VOILUTFunction"), values.astype(np.float64) - centre
        if function == "SIGMOID":
            return 0.5 + np.tanh(2 * offsets / width) / 2
        ramp = offsets / width if function == "LINEAR_EXACT" else (offsets + 0.5) / max(width - 1, 1e-9)
        return (ramp + 0.5).clip(0, 1)
    if header.get("VOILUTSequence"):
        top = 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
        return (pixels.apply_voi(values.round().astype(np.int64), header) / top).clip(0, 1)
    values = np.nan_to_num(values.astype(np.float64))
    inside = values if padding.all() else values[~padding]
    return ((values - inside.min()) / (np.ptp(inside) or 1)).clip(0, 1)
