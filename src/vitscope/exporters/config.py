"""The options of `export`."""

from dataclasses import dataclass

from vitscope.errors import check_choice
from vitscope.runs.config import Config, option

FORMATS = "transformers", "timm", "onnx"


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Config):
    format: str = option("transformers", "The format to write: transformers, timm or onnx.")

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)

    @property
    def is_file(self) -> bool:
        """An ONNX export is a file, and the others are folders."""
        return self.format == "onnx"
