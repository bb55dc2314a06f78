"""The Features view: a patch's features and their examples, edits of those features, and circuits."""

import base64
from dataclasses import dataclass, field
from pathlib import PurePath

import vitscope
from vitscope.api.occlude import read_target
from vitscope.app.heatmaps import class_word
from vitscope.app.jobs import Reply
from vitscope.app.memory import Saved
from vitscope.app.predictions import step_size
from vitscope.app.workbench import MAIN, NoQuestion, Workbench
from vitscope.data.example import prepare
from vitscope.data.image_ids import contents_of
from vitscope.data.synsets import short
from vitscope.drawing.commands import model_flags
from vitscope.drawing.figures import data_uri
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError
from vitscope.explanations.occlusion import Frame, changes_table
from vitscope.models.requirements import check_finite
from vitscope.runs.run import Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples, recall, remember
from vitscope.sparse.ids import FeatureId, is_feature_id
from vitscope.sparse.passes import feature_stats, grid_of

LISTED = 5  # features shown for a patch
EXAMPLE_IMAGES = 500  # the most images to search for top examples
EXAMPLE_SIDE = 96  # pixels
CLASS_TOKEN = -1
NODE_METHOD = "activation-map"  # shows where a feature fires


@dataclass(frozen=True)
class PatchQuestion:
    """Patches are counted row by row from 0, and -1 is the class token. The default is the middle patch."""

    image: str
    layer: int
    patch: int | None = None


@dataclass(frozen=True)
class EditQuestion:
    """`scales` has a factor for each feature's id, as in `vitscope.edit`."""

    image: str
    scales: dict[str, float] = field(default_factory=dict)
    target: str | None = None
    save: bool = False


@dataclass(frozen=True)
class CircuitQuestion:
    """With `start`, the circuit is found unless that has been done."""

    image: str
    target: str | None = None
    nodes: int = 5
    start: bool = False


def patch(bench: Workbench, question: PatchQuestion) -> Reply:
    features, model, layer = _features(bench), bench.model(MAIN), question.layer
    coder = features[layer]
    image = prepare(bench.images.source(question.image), model.preprocess)
    states = features.inputs(model, image.pixels[None], [layer])
    check_finite(model, states, [bench.images.example(question.image).name])
    tokens, (_, height, width) = states[layer][0].float(), image.pixels.shape
    rows, columns = grid_of(model, tokens, (height, width))
    prefix = len(tokens) - rows * columns
    place = rows // 2 * columns + columns // 2 if question.patch is None else question.patch
    if not (CLASS_TOKEN if prefix else 0) <= place < rows * columns:
        raise InputError(f"Block {layer} has no patch {place}. Click one on the image.")

    activations = coder.encode(tokens)[0 if place == CLASS_TOKEN else prefix + place]
    by_strength = activations.abs().argsort(descending=True)
    strongest = [number for number in by_strength[:LISTED].tolist() if activations[number]]
    best = _top_examples(bench, layer)

    def card(number: int) -> Reply:
        feature, crops = FeatureId(layer, number), best.crops(number, model.preprocess) if best else []
        return {
            "id": str(feature),
            "name": features.names.get(feature),
            "activation": activations[number].item(),
            "examples": [data_uri(crop.resize((EXAMPLE_SIDE, EXAMPLE_SIDE))) for crop in crops],
        }

    heatmaps = [bench.images.word(question.image), *model_flags(model), *bench.features_flags()]
    heatmaps += [word for number in strongest for word in ("--target", str(FeatureId(layer, number)))]
    return {
        "picture": data_uri(model.preprocess.restore(image.pixels)),
        **Frame.of(model, image)._asdict(),
        "grid": [rows, columns],
        "layer": layer,
        "patch": place,
        "has_class_token": prefix > 0,
        "has_examples": best is not None,
        "features": [card(number) for number in strongest],
        "commands": [bench.command("explain", *heatmaps, "--method", NODE_METHOD)] if strongest else [],
    }


def examples(bench: Workbench, question: NoQuestion) -> Reply:
    """Start to find top examples for the layers that have none. They are stored as `vitscope circuit --data` does."""
    features, model = _features(bench), bench.model(MAIN)

    def find() -> None:
        if layers := _without_examples(bench):
            images = bench.images.sample(EXAMPLE_IMAGES, bench.seed)
            with Run(None, "examples", progress=False) as run:
                stats, _ = feature_stats(run, features, model, images, layers, step_size(model))
            found = {layer: TopExamples.of(images, stats[layer]) for layer in layers}
            remember(features, found)
            bench.examples |= found

    bench.work.start("examples", "Examples of the features", {"view": "features"}, find)
    return {}


def edit(bench: Workbench, question: EditQuestion) -> Reply:
    """Return the scores before and after an edit. A saved edit is added to the workbench's models."""
    features, model, source = _features(bench), bench.model(MAIN), bench.images.source(question.image)
    scales = {str(features.find(feature)): factor for feature, factor in question.scales.items()}
    if not scales:
        raise InputError("The edit is empty. Remove or steer a feature first.")
    described = [_in_words(feature, factor) for feature, factor in sorted(scales.items())]
    name = bench.memory.name_for("edit", described, bench.model_key, features.key, sorted(scales.items()))
    folder = bench.out / name
    edited = vitscope.edit(features, (), folder if question.save else None, scale=scales, model=model, progress=False)
    edited = edited.derive(provenance=edited.provenance.stored_in(folder), name=name)
    before, after = (read_target(each, source, question.target, features) for each in (model, edited))
    if not after.outputs.isfinite().all():
        raise InputError("With that edit the model gives NaN or infinity. Use a smaller factor.")
    if question.save and name not in bench.memory:
        named = [_in_words(_with_name(features, feature), factor) for feature, factor in sorted(scales.items())]
        link = {"view": "heatmap", "model": MAIN, "model2": name}
        bench.memory.keep(name, Saved(kind="edit", title=", ".join(named), model=bench.model_key, link=link))
        bench.add_model(name, edited)

    target, classes = before.change(after.outputs), before.class_changes(after.outputs)
    word = question.target or (class_word(model, target.index) if target.index is not None else None)
    steering = ",".join(f"{feature}={factor!r}" for feature, factor in scales.items())
    target_flags = ["--target", word] if word else []
    target_flags += bench.features_flags() if is_feature_id(word) else []
    return {
        "target": target,
        "table": changes_table(target, classes)._asdict(),
        "saved": {"model": name, "folder": short_path(folder)} if name in bench.models else None,
        "commands": [
            bench.command("edit", *bench.features_flags(), *model_flags(model), "--scale", steering, "--out", folder),
            bench.command("explain", bench.images.word(question.image), *model_flags(edited), *target_flags),
        ],
    }


def circuit(bench: Workbench, question: CircuitQuestion) -> Reply:
    """Return a circuit of the original model, without any edit, if it has been drawn."""
    features, model = _features(bench), bench.model(MAIN)
    source, image = bench.images.source(question.image), short_path(bench.images.example(question.image).name)
    asked = contents_of(question.image), question.target, question.nodes, bench.seed
    name = bench.memory.name_for("circuit", [PurePath(image).stem], bench.model_key, features.key, asked)
    folder = bench.out / name
    link = {"view": "features", "image": question.image, "target": question.target or "", "circuit": "1"}

    def draw() -> None:
        found = vitscope.circuit(features, source, question.target, model=model, nodes=question.nodes, seed=bench.seed)
        has_stored_examples = all(recall(features, layer) for layer in features)
        data = bench.images.sample(EXAMPLE_IMAGES, bench.seed) if bench.has_data and not has_stored_examples else None
        found.save(folder, data=data, progress=False)
        reply = {"label": found.target, "has_examples": has_stored_examples or data is not None}
        title = f"{short(found.target)} in {image}"
        bench.memory.keep(name, Saved(kind="circuit", title=title, model=bench.model_key, link=link, reply=reply))

    words = [bench.images.word(question.image), *bench.features_flags(), *model_flags(model)]
    words += [*(["--target", question.target] if question.target else []), "--nodes", str(question.nodes)]
    reply: Reply = {"name": name, "commands": [bench.command("circuit", *words, "--out", folder)]}
    if name in bench.memory:
        picture = base64.b64encode((folder / "circuit.png").read_bytes()).decode()
        return reply | bench.memory[name].reply | {"picture": f"data:image/png;base64,{picture}"}
    if question.start:
        bench.work.start(name, f"The circuit for {image}", link, draw)
    return reply


def _in_words(feature: str, factor: float) -> str:
    return f"{feature} removed" if factor == 0 else f"{feature} times {factor:g}"


def _with_name(features: Dictionary, feature: str) -> str:
    name = features.names.get(features.find(feature))
    return f"{feature} ({name})" if name else feature


def _without_examples(bench: Workbench) -> list[int]:
    return [layer for layer in _features(bench) if _top_examples(bench, layer) is None]


def _features(bench: Workbench) -> Dictionary:
    if bench.features is None:
        raise InputError("The server has no features. Start it with --features DIR.")
    return bench.features


def _top_examples(bench: Workbench, layer: int) -> TopExamples | None:
    return bench.examples.get(layer) or recall(_features(bench), layer)
