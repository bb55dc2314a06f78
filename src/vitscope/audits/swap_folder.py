"""Where a repair's swapped images may be written."""

import os
from collections.abc import Sequence
from pathlib import Path

from vitscope.data.example import Example
from vitscope.data.folders import list_images
from vitscope.errors import InputError
from vitscope.runs.ownership import OUTPUTS, check_outputs, input_files

FLAG = "--swaps-to"


def check_swaps_folder(folder: Path, sources: Sequence[str | None], examples: Sequence[Example]) -> None:
    """Raise if the swaps would replace an input or a user's file, or would become part of a folder of images.

    Args:
        folder: The folder for swaps/ and swaps.csv.
        sources: The paths of the data that the repair reads, or None for data in memory.
        examples: The images in that data.
    """
    swaps = (folder / "swaps").resolve()
    check_outputs(folder, OUTPUTS["swaps"], sources, FLAG)
    if swaps.is_dir() and (inside := [file for file in input_files(list(examples)) if swaps in file.resolve().parents]):
        raise InputError(f"{inside[0]} is an input, and the new swaps would be written over it. Choose another {FLAG}.")
    for source in filter(None, sources):
        if os.path.isdir(source) and swaps.is_relative_to(Path(source).resolve()):
            raise InputError(f"The swaps would become part of the data in {source}. Give {FLAG} a folder outside it.")
    if not swaps.is_dir() and _holds_classes(folder):
        raise InputError(
            f"{folder} holds folders of images, and swaps/ would become a class. Give {FLAG} a new folder."
        )


def _holds_classes(folder: Path) -> bool:
    """Whether it has several subfolders, each of which has images at its own top level."""
    subfolders = [path for path in folder.glob("[!.]*") if path.is_dir()]
    return len(subfolders) > 1 and all(any(len(name.parts) == 1 for name in list_images(each)) for each in subfolders)
