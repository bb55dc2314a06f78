"""The ranked table of an evaluation. Each record is also the JSON of itself."""

from dataclasses import dataclass

from vitscope.metrics.statistics import Summary
from vitscope.runs.records import Record


@dataclass(frozen=True, eq=False)
class ColumnSummary(Record):
    """One column of the table.

    meaning:           what it measures, in a line.
    higher_is_better:  which way it points.
    chance:            what a map of noise would score, if that is known.
    """

    meaning: str
    higher_is_better: bool
    chance: float | None


@dataclass(frozen=True, eq=False)
class MethodSummary(Record):
    """One row of the table.

    seconds:  the median time for one heatmap.
    scores:   by column, but for those that are undefined on every image.
    """

    seconds: float
    scores: dict[str, Summary]


@dataclass(frozen=True, eq=False)
class EvaluationSummary(Record):
    """What summary.json holds.

    format_version:     of that file.
    model, preprocess:  the model's name, and how it saw the images.
    images:             how many were scored.
    steps:              the number of occlusion steps.
    columns:            by name.
    methods:            by name, in the order of their mean rank over the metrics.
    """

    format_version: int
    model: str
    preprocess: str
    images: int
    steps: int
    columns: dict[str, ColumnSummary]
    methods: dict[str, MethodSummary]
