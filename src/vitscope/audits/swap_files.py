"""Writing a repair's swapped images as a data set, for the user's own training."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vitscope.audits.survey import Survey
from vitscope.audits.training_set import Row
from vitscope.data.dataset import readers
from vitscope.data.tables import table_text
from vitscope.runs.files import write_bytes, write_text
from vitscope.runs.run import Run
from vitscope.runs.workers import WORKERS

TABLE = "swaps.csv"


def write_swaps(run: Run, survey: Survey, rows: Sequence[Row]) -> Path:
    """Write the swaps among `rows` to the run's folder, and return the path of their table."""
    assert run.folder is not None
    preprocess, labels = survey.model.preprocess, survey.model.labels or []
    swaps = [(row, row.donor) for row in rows if row.is_changed and row.donor is not None]
    lines = []
    with run.bar("Writing the swaps", len(swaps)) as advance:
        reads = readers((row.example for row, _ in swaps), preprocess, WORKERS)
        for number, ((row, donor), read) in enumerate(zip(swaps, reads, strict=True)):
            pixels, content = read().pixels, io.BytesIO()
            name = f"swaps/{number:06}.{'png' if preprocess.is_of_photos else 'npy'}"
            if preprocess.is_of_photos:
                preprocess.restore(pixels).save(content, "png")
            else:
                np.save(content, preprocess.to_unit(pixels).numpy())
            write_bytes(run.folder / name, content.getvalue())
            label = row.example.label if survey.labelled else labels[survey.classes[row.image]]
            lines.append([name, label, survey.examples[row.image].name, survey.examples[donor].name])
            advance(1)
    write_text(run.folder / TABLE, table_text(["image", "label", "original", "donor"], lines))
    return run.folder / TABLE
