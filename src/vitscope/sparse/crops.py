"""The part of an image that is shown as an example of a feature."""

from PIL import Image

from vitscope.data.preprocess import Size

CROPS = 4  # the number of examples that are shown and stored for each feature
# As a fraction of the image's side. It is the same in every block, so that blocks can be compared by their crops.
CROP_SIDE = 0.3


def crop(image: Image.Image, patch: int, grid: Size) -> Image.Image:
    """Return the surroundings of a patch, or the whole image for the class token, which is patch -1."""
    if patch < 0:
        return image
    row, column = divmod(patch, grid[1])
    left, top = (
        min(max((place + 0.5) / count - CROP_SIDE / 2, 0), 1 - CROP_SIDE)
        for place, count in ((column, grid[1]), (row, grid[0]))
    )
    box = left * image.width, top * image.height, (left + CROP_SIDE) * image.width, (top + CROP_SIDE) * image.height
    return image.crop(tuple(map(round, box)))  # type: ignore[arg-type]
