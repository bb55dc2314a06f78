"""The pictures of `compact predict`. It imports no torch."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitscope.compact.contract import PATCH
from vitscope.compact.prediction import Prediction, predict
from vitscope.compact.runtime import OnnxModel
from vitscope.data.images import ImageSource, read_image
from vitscope.data.outputs import picture_key
from vitscope.drawing.heatmaps import Panel, heatmap_figure, save_picture
from vitscope.drawing.plate import Plate
from vitscope.runs.journal import Journal


def drawn_prediction(
    journal: Journal, deployed: OnnxModel, name: str, source: ImageSource, picture: Path
) -> Prediction:
    """Predict and draw, unless the journal has this image and its picture is still there."""
    if (key := picture_key(name, source, picture)) and key in journal:
        return Prediction(**{"image": name, **journal[key]})
    photo = read_image(source)
    prediction = predict(deployed, name, photo, picture)
    save_picture(evidence_figure(photo, prediction), picture, name, source)
    journal.put(picture_key(name, source, picture) or "", prediction)
    return prediction


def evidence_figure(photo: Image.Image, prediction: Prediction) -> Plate:
    shown = ImageOps.contain(photo, (448, 448), Image.Resampling.BILINEAR)
    by_pixel = np.kron(prediction.evidence, np.ones((PATCH, PATCH)))
    return heatmap_figure(shown, [[Panel(by_pixel, prediction.label, f"{prediction.probability:.1%}", "evidence")]])
