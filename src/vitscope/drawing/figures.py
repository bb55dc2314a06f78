"""The colours, styles and saving that all figures share. None uses pyplot, which keeps process-wide state."""

import base64
import io
import threading
import warnings
import zlib
from pathlib import Path
from typing import IO, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from vitscope.data.outputs import FORMATS
from vitscope.drawing.plate import DPI, Plate
from vitscope.errors import InputError
from vitscope.runs.files import replacing
from vitscope.runs.ownership import SIGNATURE
from vitscope.runs.progress import printable
from vitscope.runs.saving import saving

INK, MUTED, WARNING = "#1c2330", "#667085", "#b42318"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DRAWING = threading.Lock()  # matplotlib and the warning filters are not safe in two threads at once


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": ("-", "--", ":")[index // len(COLOURS) % 3]}


def tidy(axes: Axes, title: str, x: str, y: str = "") -> None:
    """Give a plot its title, its axis labels and the shared style."""
    axes.set_title(title, loc="left", color=INK, fontsize=11, parse_math=False)
    axes.set_xlabel(x, color=MUTED)
    axes.set_ylabel(y, color=MUTED)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def plain(text: str) -> str:
    """Escape a user's text for a legend, which reads $...$ as mathematics and hides names that start with _."""
    return text.replace("$", r"\$").lstrip("_")


def save_figure(figure: Figure | Plate, path: Path) -> Path:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot save a picture as {path.name}. End the name with one of {', '.join(FORMATS)}.")
    with saving(), replacing(path) as temporary:
        _draw(figure, temporary, path.suffix[1:].lower())
    return path


def png_bytes(figure: Figure | Plate) -> bytes:
    buffer = io.BytesIO()
    _draw(figure, buffer, "png")
    return buffer.getvalue()


def data_uri(picture: Figure | Image.Image) -> str:
    """Encode a picture for the `src` of an <img>, so that a page needs no other files."""
    if isinstance(picture, Figure):
        return f"data:image/png;base64,{base64.b64encode(png_bytes(picture)).decode()}"
    buffer = io.BytesIO()
    picture.save(buffer, "jpeg", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw(figure: Figure | Plate, file: Path | IO[bytes], kind: str) -> None:
    if isinstance(figure, Figure):
        _draw_figure(figure, file, kind)
    elif kind in ("svg", "pdf"):
        _draw_figure(figure.figure(), file, kind)
    elif kind == "png":
        signed = PngInfo()
        signed.add_text("Software", SIGNATURE)
        # Run-length encoding is faster than the default compression, and the file is as small.
        figure.image().save(file, "png", pnginfo=signed, dpi=(DPI, DPI), compress_type=zlib.Z_RLE)
    else:
        figure.image().save(
            file, Image.registered_extensions()[f".{kind}"], dpi=(DPI, DPI), quality=90, exif=_signed_exif()
        )


def _signed_exif() -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    return exif.tobytes()


def _draw_figure(figure: Figure, file: Path | IO[bytes], kind: str) -> None:
    key = {"png": "Software", "svg": "Creator", "pdf": "Creator"}.get(kind)
    signed: dict[str, Any] = {"metadata": {key: SIGNATURE}} if key else {"pil_kwargs": {"exif": _signed_exif()}}
    with _DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a label in a script that the font lacks
        for text in figure.findobj(Text):  # a control character would make an SVG invalid
            if not text.get_text().isprintable():
                text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
        figure.savefig(file, format=kind, facecolor="white", **signed)
