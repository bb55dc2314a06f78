"""`Verification`: the result of `verify_compact`."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.compact.scores import Scores
from vitscope.runs.files import write_json
from vitscope.runs.records import Record, optional
from vitscope.runs.results import Report, Table


@dataclass(frozen=True, eq=False, kw_only=True)
class ExportComparison(Record):
    """An exported file compared with its trained network.

    The evidence maps are those of the class that the network predicts. The last four fields need labelled images.

    Attributes:
        images: The number of images that were compared.
        integer_products: The number of integer matrix products that onnxruntime ran.
        changed: The number of predictions that differ.
        agreement: The share of predictions that are the same.
        largest_logit_change: The largest difference in a logit, over all images and classes.
        map_cosine: The mean cosine similarity of the two evidence maps of an image.
        rank_correlation: Their mean rank correlation.
        top_overlap: The mean overlap of their top 10% of patches.
        bytes: The size of the file.
        fp32_bytes: The size of the weights in FP32.
        size_reduction: The share of `fp32_bytes` that the file saves.
        metric: The name of the main score for these classes.
        trained: The scores of the network.
        deployed: The scores of the file.
        metric_change: The file's main score minus the network's.
    """

    images: int
    integer_products: int
    changed: int
    agreement: float
    largest_logit_change: float
    map_cosine: float
    rank_correlation: float
    top_overlap: float
    bytes: int
    fp32_bytes: int
    size_reduction: float
    metric: str | None = optional()
    trained: Scores | None = optional()
    deployed: Scores | None = optional()
    metric_change: float | None = optional()


@dataclass(frozen=True, eq=False, kw_only=True)
class Verification(Report, ExportComparison):
    """Whether an exported file matches its trained network. It also has every field of `ExportComparison`.

    Attributes:
        milliseconds: The time for one image on the CPU. "onnx_int8" is the file. "onnx_fp32", "onnx_fp32_tuned" and
            "eager_fp32" are the unquantised network in onnxruntime and in PyTorch. "eager_trained" is the quantised
            network in PyTorch.
        speed_over_eager: How many times as fast the file is as the unquantised network in PyTorch.
        speed_over_onnx_fp32: How many times as fast the file is as the unquantised network in onnxruntime.
        limits: The lowest value that each check accepts.
        failed: The names of the checks that are below their limits. It is empty if the file passes.
    """

    milliseconds: dict[str, float]
    speed_over_eager: float
    speed_over_onnx_fp32: float
    limits: dict[str, float]
    failed: list[str]

    def view(self) -> list[Table | str]:
        rows = [
            [name, f"{self[name]:.6g}", f"{limit:g}", "FAILED" if name in self.failed else "ok"]
            for name, limit in self.limits.items()
            if name in self
        ]
        times = ", ".join(f"{name.replace('_', ' ')} {value:.2f} ms" for name, value in self.milliseconds.items())
        return [
            Table(["check", "measured", "at least", ""], rows),
            f"Compared on {self.images} images. The file has {self.bytes / 1000:.0f} kB. Time per image: {times}.",
        ]

    def _write(self, folder: Path) -> None:
        write_json(folder / "verify.json", self)
