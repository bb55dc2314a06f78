"""`Export`: the result of `export`."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.exporters.destination import REPORT
from vitscope.runs.files import write_json
from vitscope.runs.results import Result, Table


@dataclass(frozen=True, eq=False)
class Export(Result):
    """What was written, and how it compared with the model when read back. `save` writes this as export.json.

    out:           the folder, or the ONNX file.
    format:        "transformers", "timm" or "onnx".
    architecture:  the library's class or architecture, or the ONNX opset.
    files:         the SHA-256 of each, by name.
    labels:        None if the outputs are features.
    batch_sizes:   those at which the outputs were compared.
    output_error:  the largest difference in an output, as a share of the largest output.
    pixel_error:   the largest difference that the saved preprocessing made on a photo, in levels of 255.
    notes:         any way in which the export is known to differ.
    load_with:     the Python that opens it.
    """

    out: str
    format: str
    architecture: str
    files: dict[str, str]
    labels: list[str] | None
    batch_sizes: list[int]
    output_error: float
    pixel_error: float
    notes: list[str]
    load_with: str

    def view(self) -> list[Table | str]:
        outputs = f"{len(self.labels):,} labels" if self.labels else "no head"
        sizes = " and ".join(map(str, self.batch_sizes))
        return [
            f"Wrote {self.out} for {self.format}: {self.architecture}, {outputs}.",
            f"Read back, its outputs are within {self.output_error:.1e} of the model's at batch sizes {sizes}, "
            f"and its pixels within {self.pixel_error:.0f} of 255.",
            *self.notes,
            f"Open it with: {self.load_with}",
        ]

    def _write(self, folder: Path) -> None:
        portable = {key: value for key, value in self.items() if key not in ("out", "load_with")}  # no local path
        write_json(folder / REPORT, {"format_version": 1, **portable})
