"""`Verification`: the result of `verify_compact`."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.compact.verification import ExportComparison, Speed
from vitscope.runs.files import write_json
from vitscope.runs.results import Result, Table

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Verification(Result, Speed, ExportComparison):
    """An exported graph against its network: the fields of `ExportComparison` and of `Speed`, and the verdict.

    limits:          the least that each checked field may be.
    failed:          the checks that are under their limits.
    format_version:  of verify.json.
    """

    limits: dict[str, float]
    failed: list[str]
    format_version: int = FORMAT_VERSION

    def view(self) -> list[Table | str]:
        rows = [
            [name, f"{self[name]:.6g}", f"{least:g}", "FAILED" if name in self.failed else "ok"]
            for name, least in self.limits.items()
            if name in self
        ]
        times = ", ".join(f"{name.replace('_', ' ')} {value:.2f} ms" for name, value in self.milliseconds.items())
        return [
            Table(["check", "measured", "at least", ""], rows),
            f"{self.images} images; {self.bytes / 1000:.0f} kB. One image takes: {times}.",
        ]

    def _write(self, folder: Path) -> None:
        write_json(folder / "verify.json", self)
