"""The names of features: those that the user gave, and model-labelled ones."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from vitscope.runs.files import write_json
from vitscope.runs.stored_json import FIRST_FORMAT, Json, Stored, read_stored
from vitscope.sparse.ids import FeatureId


def marked_as_guess(name: str) -> str:
    return f"{name} (model-labelled)"


class StoredNames(Stored):
    names: dict[str, str] = Field(default_factory=dict)
    model_labelled: dict[str, Json] = Field(default_factory=dict)


class Names:
    """The file's name holds the features' key, so that new features in the same folder do not inherit the names."""

    def __init__(self, key: str, folder: Path | None) -> None:
        self.path = folder / f"names-{key}.json" if folder else None
        self.user_given: dict[str, str] = {}
        self.model_labelled: dict[str, dict[str, Any]] = {}  # name, kind, coherence, and the naming model
        self._read()

    def get(self, feature: FeatureId) -> str | None:
        """Return the user's name for a feature, or else the model-labelled name, marked as such, or else None."""
        guess = self.model_labelled.get(str(feature))
        return self.user_given.get(str(feature)) or (marked_as_guess(guess["name"]) if guess else None)

    def label(self, feature: FeatureId) -> str:
        """Return the feature's id, followed by its name if it has one."""
        return " ".join(filter(None, (str(feature), self.get(feature))))

    def update(
        self,
        user_given: Mapping[str, str] | None = None,
        model_labelled: Mapping[str, Any] | None = None,
        replaces: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Add these names and save all. An empty name removes the one that the user gave.

        `replaces` has the names that a page showed when the new ones were typed. A name that changed since is kept.
        """
        self._read()  # another command may have added some
        merged = {**self.user_given, **(user_given or {})}
        for feature, shown in (replaces or {}).items():
            if (stored_name := self.user_given.get(feature)) and stored_name not in (*shown, merged[feature]):
                warnings.warn(
                    f"{feature} keeps the name {stored_name!r}, which the page did not know of. To call it "
                    f"{merged[feature]!r}, give its id and that name to 'vitscope features rename'.",
                    stacklevel=3,
                )
                merged[feature] = stored_name
        self.user_given = {key: name.strip() for key, name in merged.items() if name.strip()}
        self.model_labelled.update(model_labelled or {})
        if self.path:
            stored = {"format_version": FIRST_FORMAT, "names": self.user_given, "model_labelled": self.model_labelled}
            write_json(self.path, stored)

    def _read(self) -> None:
        if self.path and self.path.exists():
            stored = read_stored(self.path, StoredNames, "Restore it, or delete it to go on without the names.")
            self.user_given, self.model_labelled = stored.names, stored.model_labelled
