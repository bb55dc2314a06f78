"""The table that `transcoder train` prints."""

from vitscope.drawing.tables import number
from vitscope.runs.results import Table
from vitscope.transcoders.transcoder import Transcoder


def training_view(transcoder: Transcoder) -> list[Table | str]:
    rows = [
        [str(layer), f"{scores['active']:.0f}", *(number(scores[name]) for name in ("r2", "cosine", "dead"))]
        for layer, scores in transcoder.scores.items()
    ]
    return [
        Table(["block", "active features", "R²", "cosine", "dead"], rows),
        f"On held-out images: mean R² {transcoder.details['r2']:.3f}, cosine {transcoder.details['cosine']:.3f}.",
    ]
