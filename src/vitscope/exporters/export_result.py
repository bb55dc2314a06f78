"""`Export`: the result of `export`."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.exporters.destination import REPORT
from vitscope.runs.files import write_json
from vitscope.runs.results import REPORT_VERSION, Result, Table


@dataclass(frozen=True, eq=False)
class Export(Result):
    """What was exported, and how it compared with the model when it was read back. `save` writes export.json.

    Attributes:
        out: The folder, or the ONNX file.
        format: "transformers", "timm" or "onnx".
        architecture: The library's class or architecture, or the ONNX opset.
        files: The SHA-256 of each file, by name.
        labels: The class names, or None if the outputs are features.
        batch_sizes: The batch sizes at which the outputs were compared.
        output_error: The largest difference in an output, as a share of the largest output.
        pixel_error: The largest difference that the saved preprocessing made on a photo, on a scale of 0 to 255.
            None if the model takes no photos, but bands or values in their own units.
        photos: What you must do to any photo before the export's own preprocessing. None if it takes no photos.
        scale: What you must do to files of more than 8 bits before the export's own preprocessing.
        notes: Any ways in which the export is known to differ from the model.
        load_with: The Python code that opens the export.
    """

    out: str
    format: str
    architecture: str
    files: dict[str, str]
    labels: list[str] | None
    batch_sizes: list[int]
    output_error: float
    pixel_error: float | None
    photos: str | None
    scale: str
    notes: list[str]
    load_with: str

    def view(self) -> list[Table | str]:
        outputs = f"{len(self.labels):,} labels" if self.labels else "no head"
        sizes = " and ".join(map(str, self.batch_sizes))
        return [
            f"Wrote {self.out} for {self.format}: {self.architecture}, {outputs}.",
            f"At batch sizes {sizes}, its outputs differ from the model's by at most {self.output_error:.1e} of the "
            "largest output.",
            "Its preprocessing was not checked, because the model does not take photos."
            if self.pixel_error is None
            else f"On a photo, its preprocessing differs by at most {self.pixel_error:.0f} of 255 intensity levels.",
            *filter(None, [self.photos]),
            self.scale,
            *self.notes,
            f"Open it with: {self.load_with}",
        ]

    def _write(self, folder: Path) -> None:
        portable = {key: value for key, value in self.items() if key not in ("out", "load_with")}  # no local path
        write_json(folder / REPORT, {"format_version": REPORT_VERSION, **portable})
