"""The part of an image that is shown as an example of a feature."""

from PIL import Image

from vitscope.data.preprocess import Size

CROPS = 4  # shown and remembered for each feature
CROP_SIDE = 0.3  # of the image's, at every depth, so that the crop's size cannot shape the plot of kinds by depth


def crop(image: Image.Image, patch: int, grid: Size) -> Image.Image:
    """The surroundings of a patch, or for a class token the whole image."""
    if patch < 0:
        return image
    row, column = divmod(patch, grid[1])
    left, top = (
        min(max((place + 0.5) / count - CROP_SIDE / 2, 0), 1 - CROP_SIDE)
        for place, count in ((column, grid[1]), (row, grid[0]))
    )
    box = left * image.width, top * image.height, (left + CROP_SIDE) * image.width, (top + CROP_SIDE) * image.height
    return image.crop(tuple(map(round, box)))  # type: ignore[arg-type]
