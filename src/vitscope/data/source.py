"""`Data`: where the images are, and how to read them. It imports no torch."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from vitscope.runs.config import option

NO_COLUMN = "none"


@dataclass(frozen=True)
class Data:
    """A data set, with the details that vitscope cannot work out by itself.

    Every function that takes data accepts one.

    Attributes:
        source: A folder, a table, shards, a hub name, a torch or Hugging Face data set, or a list.
        image_column: The column that holds or names the images.
        label_column: The column of labels, several columns of 0 and 1 as in "cat,dog", or "none" for no labels.
        group_column: The column of groups, or "none".
        root: The folder that holds a table's images. The default is the table's own folder.
        split: The split to read, such as "train", or "all". By default, each function chooses one.

    Example:
        ```python
        data = vitscope.Data("photos.csv", image_column="image", label_column="label")
        explanations = vitscope.explain("my-vit/", data)
        ```
    """

    source: Any
    _: KW_ONLY
    image_column: str | None = option(
        None, "The column that holds or names the images. Default: the column whose cells point to images."
    )
    label_column: str | None = option(
        None, "The column of labels, several columns of 0 and 1, or none. Default: found by its name and contents."
    )
    group_column: str | None = option(None, "The column of groups, or none. Default: the column called group.")
    root: str | os.PathLike[str] | None = option(
        None, "The folder that holds a table's images. Default: the table's own folder, or one below it."
    )
    split: str | None = option(
        None, "The split to read, such as train, or all. Default: train for training, and otherwise val or test."
    )

    @classmethod
    def of(cls, data: Any) -> "Data":
        """Return `data` as a `Data`, wrapping it if it is a plain source."""
        return data if isinstance(data, cls) else cls(data)

    def with_defaults(self, options: Mapping[str, Any]) -> "Data":
        """Return a copy in which these options fill in the ones that are not set."""
        return replace(self, **{name: value for name, value in options.items() if getattr(self, name) is None})

    def options(self) -> dict[str, str]:
        """Return the options that are set, as text that can be stored. `root` is made absolute."""
        given = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        if self.root is not None:
            given["root"] = os.path.abspath(os.path.expanduser(self.root))
        return {name: str(value) for name, value in given.items() if value is not None}


def flag(name: str) -> str:
    """Return the command-line flag for an option's name."""
    return f"--{name.replace('_', '-')}"
