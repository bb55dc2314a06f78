"""The drawings that a user is working on for one data set: one of the subject, and one for each cue of their own.

Each is saved at every stroke. An audit gets a copy that never changes, so that its command always repeats it.
"""

import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vitscope.audits.config import DRAWING_SUFFIX
from vitscope.audits.drawings import Drawing, DrawnImage, Stroke
from vitscope.data.image_ids import contents_of
from vitscope.errors import InputError
from vitscope.runs.keys import digest

FOLDER = "drawings"
_CUE_NAME = re.compile(r"\w[\w -]{0,39}")


class DrawingFolder(NamedTuple):
    """It holds subject.json and cues/NAME.json. Everywhere here, a `cue` of None stands for the subject."""

    path: Path

    def file(self, cue: str | None) -> Path:
        if cue is not None and not _CUE_NAME.fullmatch(cue):
            raise InputError("Name the cue with up to 40 letters, digits, spaces and hyphens, such as ruler.")
        return self.path / (f"subject{DRAWING_SUFFIX}" if cue is None else f"cues/{cue}{DRAWING_SUFFIX}")

    @property
    def subject(self) -> Path | None:
        return self.file(None) if self.file(None).is_file() else None

    @property
    def cues(self) -> list[Path]:
        return sorted(self.path.glob(f"cues/[!.]*{DRAWING_SUFFIX}"))

    def read(self, cue: str | None) -> Drawing:
        return Drawing.read(self.file(cue)) if self.file(cue).is_file() else Drawing()


class Drawings:
    """`current` is the folder of those that are being drawn, for the data set with this key."""

    def __init__(self, out: Path, data_key: str) -> None:
        self._home, self._lock = out / FOLDER, threading.Lock()
        self.current = DrawingFolder(self._home / f"current-{data_key}")

    def change(self, cue: str | None, image: str, name: str, edit: Callable[[list[Stroke]], list[Stroke]]) -> None:
        """Edit the strokes on one image. An image with no strokes is dropped, and so is a drawing with no images."""
        with self._lock:
            images = {contents_of(each.image): each for each in self.current.read(cue).images}
            before = images[contents_of(image)].strokes if contents_of(image) in images else []
            images[contents_of(image)] = DrawnImage(image=image, name=name, strokes=edit(before))
            if drawn := [each for each in images.values() if each.strokes]:
                Drawing(images=drawn).save(self.current.file(cue))
            else:
                self.current.file(cue).unlink(missing_ok=True)

    def as_they_are(self) -> dict[str | None, Drawing]:
        """Return each drawing by the name of its cue."""
        with self._lock:
            cues = [None] * bool(self.current.subject) + [file.stem for file in self.current.cues]
            return {cue: self.current.read(cue) for cue in cues}

    def keep(self, drawings: dict[str | None, Drawing]) -> DrawingFolder:
        """Save these drawings in a folder that is named after their contents."""
        folder = DrawingFolder(self._home / digest(drawings)[:8])
        for cue, drawing in drawings.items():
            drawing.save(folder.file(cue))
        return folder
