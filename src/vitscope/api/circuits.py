"""`circuit`, `evaluate_circuits`, `find_shortcuts` and `edit`: how features lead to a prediction, and changing them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vitscope.api.dictionaries import FeaturesLike, load_dictionary, load_namer, model_for, with_model
from vitscope.api.models import ModelLike
from vitscope.audits.comparison_result import REPORT
from vitscope.circuits.circuit_result import Circuit
from vitscope.circuits.circuit_search import find_circuit
from vitscope.circuits.config import CircuitConfig, CircuitEvalConfig, Discovery, ShortcutsConfig, Units
from vitscope.circuits.edits import EDIT, make_edits, refitted_head, save_edit, with_edits, with_head_weights
from vitscope.circuits.evaluation import score_circuits
from vitscope.circuits.evaluation_result import CircuitScores
from vitscope.circuits.shortcut_search import search_shortcuts
from vitscope.circuits.shortcuts_result import Shortcuts
from vitscope.data.aliases import DataLike, ImageLike
from vitscope.data.dataset import check_files, read_data
from vitscope.data.listing import check_no_doubts
from vitscope.data.tables import read_text
from vitscope.errors import InputError
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.layers import Layers
from vitscope.models.model import Model
from vitscope.models.recipes import images_key, model_key
from vitscope.runs.config import BatchConfig
from vitscope.runs.ownership import is_ours
from vitscope.runs.run import Out, Run
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_layers
from vitscope.targets.labels import classes_of
from vitscope.targets.resolving import TargetLike, class_index

MAX_IMAGES = 100  # for one shared circuit


def circuit(
    features: FeaturesLike,
    image: ImageLike | DataLike,
    target: TargetLike = None,
    *,
    model: ModelLike | None = None,
    nodes: int = CircuitConfig.nodes,
    layers: Layers = CircuitConfig.layers,
    discovery: Discovery = CircuitConfig.discovery,
    units: Units = CircuitConfig.units,
    plain_gradients: bool = CircuitConfig.plain_gradients,
    pass_through: bool = CircuitConfig.pass_through,
    flat_baseline: bool | None = CircuitConfig.flat_baseline,
    seed: int = CircuitConfig.seed,
    integrated: bool = CircuitConfig.integrated,
    explain: float | None = CircuitConfig.explain,
    name_with: ModelLike | None = None,
    progress: bool = True,
) -> Circuit:
    """Trace a prediction back to the features that led to it, block by block.

    Args:
        features: A folder from `train_features` or `train_transcoder`, or the result of either.
        image: One image. A list or a data set of up to 100 images gives the circuit that they share.
        target: What to explain: anything that `explain` takes, including a feature. By default, the top class.
        model: By default, the model that the features were trained on. Another head on the same backbone works too.
        nodes: The number of nodes to keep in each block.
        layers: The blocks to use, as in [3, 6] or "8-11". By default, all that have features.
        discovery: Which nodes to keep. "edges" keeps those that feed the next block's kept nodes most, "nodes" keeps
            the most important ones, and "random" keeps random ones.
        units: What the nodes are: "features", or "neurons" for the channels of the residual stream.
        plain_gradients: Use ordinary gradients in place of LibraGrad's.
        pass_through: Let gradients flow back through the error nodes too.
        flat_baseline: Use one baseline for all patches, so that features of position have an effect. By default this
            is done only if the target is a position detector.
        seed: The seed for random discovery.
        integrated: Rank each node both on the unchanged image and while a small first circuit runs alone. It does
            not apply to a transcoder.
        explain: In place of `nodes`, search for the smallest circuit with this faithfulness, such as 0.8.
        name_with: A CLIP or SigLIP model. When the circuit is saved, it names the concepts from their top examples.
        progress: Whether to show the progress of the search for `explain`.

    Returns:
        The circuit's nodes, edges and scores. Its `save` draws it as a page and as a figure.

    Example:
        ```python
        circuit = vitscope.circuit("features/", "photo.jpg", "teapot", nodes=3)
        circuit.measure()
        print(circuit.faithfulness, [(node.id, node.measured) for node in circuit.nodes])
        circuit.save("circuit/")
        ```
    """
    config = CircuitConfig(
        nodes=nodes,
        layers=layers,
        discovery=discovery,
        units=units,
        plain_gradients=plain_gradients,
        pass_through=pass_through,
        flat_baseline=flat_baseline,
        seed=seed,
        integrated=integrated,
        explain=explain,
    )
    examples = read_data(image)
    if len(examples) > MAX_IMAGES:
        raise InputError(
            f"{len(examples)} images are too many for one circuit. Give at most {MAX_IMAGES}, or sample with --limit."
        )
    features = load_dictionary(features)
    loaded = model_for(features, model)
    return find_circuit(features, loaded, examples, target, config, load_namer(name_with, loaded), progress)


def evaluate_circuits(
    features: FeaturesLike,
    data: DataLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    target: TargetLike = None,
    methods: Sequence[str] = CircuitEvalConfig.methods,
    sizes: Sequence[int] = CircuitEvalConfig.sizes,
    layers: Layers = CircuitEvalConfig.layers,
    limit: int | None = CircuitEvalConfig.limit,
    seed: int = CircuitEvalConfig.seed,
    progress: bool = True,
    published: bool = CircuitEvalConfig.published,
) -> CircuitScores:
    """Find a circuit for each image with several methods, and score their faithfulness, completeness and causality.

    Args:
        features: A folder from `train_features`, or its result.
        data: The images. If they have labels, the Dice score uses those as its classes.
        out: A folder for circuit-eval.json and circuit-eval.png. Another run in that folder reuses finished scores.
        model: By default, the model that the features were trained on.
        target: What to explain. By default, each image's top class.
        methods: Any of edges, nodes, edges-plain, nodes-plain, edges-pass-through, edges-unintegrated, neurons and
            random. Each is tested against the first.
        sizes: The circuit sizes, in nodes per block.
        layers: The blocks to use. By default, all that have features.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, and for random circuits.
        progress: Whether to show progress.
        published: Also score ten sizes from 0.1% to all of the features, following Kim et al. This doubles the time.

    Returns:
        Each method's mean scores at each size, and the overlap between the images' circuits.

    Example:
        ```python
        scores = vitscope.evaluate_circuits(
            "features/", "photos/", methods=["edges", "random"], sizes=[4, 16], limit=2, published=False
        )
        print(scores.methods["edges"]["faithfulness"].mean)
        ```
    """
    config = CircuitEvalConfig(
        methods=list(dict.fromkeys(methods)),
        sizes=sorted(set(sizes)),
        layers=layers,
        limit=limit,
        seed=seed,
        published=published,
    )
    with Run(out, "circuit-eval", progress) as run:
        examples = read_data(data, config.limit, config.seed, progress=progress)
        check_no_doubts(examples)
        features, loaded = with_model(features, model)
        check_files(examples, loaded.preprocess, masks=False, progress=progress)
        if progress:
            loaded.announce()
        result = score_circuits(run, features, loaded, examples, target, config)
        run.save(result)
    return result


def find_shortcuts(
    features: FeaturesLike,
    data: DataLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    classes: int | str | Sequence[int | str] | None = None,
    top: int = ShortcutsConfig.top,
    suggest: int = ShortcutsConfig.suggest,
    layers: Layers = ShortcutsConfig.layers,
    limit: int | None = ShortcutsConfig.limit,
    seed: int = ShortcutsConfig.seed,
    progress: bool = True,
) -> Shortcuts:
    """List the features that each class relies on and that may be spurious.

    To find and remove a shortcut, prefer `audit` and `repair`. On Waterbirds, removing the features that this function
    suggests did no better than moving the decision threshold.

    Args:
        features: A folder from `train_features`, or its result.
        data: The images. The ranking uses a `group` or a `mask` column if there is one. Unlabelled images are assigned
            to their predicted class.
        out: A folder for a page with pictures of the suspects, their ids (suspects.txt), and the ids suggested for
            `edit` (remove.txt). A run that is stopped resumes.
        model: By default, the model that the features were trained on.
        classes: List only these classes, given by index or by label.
        top: The number of features to list for each class.
        suggest: If the data have groups, suggest up to this many features whose removal helps the worst group.
        layers: The blocks to use. By default, all that have features.
        limit: Use a random sample of this many images.
        seed: The seed for that sample.
        progress: Whether to show progress.

    Returns:
        The suspects of each class, and the features suggested for removal.

    Example:
        ```python
        shortcuts = vitscope.find_shortcuts("features/", "photos.csv", top=3)
        print([suspect.id for suspect in shortcuts.classes[0].features])
        ```
    """
    config = ShortcutsConfig(top=top, suggest=suggest, layers=layers, limit=limit, seed=seed)
    with Run(out, "shortcuts", progress) as run:
        examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
        check_no_doubts(examples)
        features, loaded = with_model(features, model)
        feature_layers(features, loaded, config.layers)  # raises for a block without features
        classes_of(loaded, [])  # raises for a model without classes
        names = [classes] if isinstance(classes, int | str) else classes or ()
        indices = sorted({class_index(loaded, name, partial=True) for name in names})
        check_files(examples, loaded.preprocess, masks=True, progress=progress)
        if progress:
            loaded.announce()
        result = search_shortcuts(run, features, loaded, examples, indices, config)
        run.save(result)
    return result


def edit(
    features: FeaturesLike,
    remove: str | os.PathLike[str] | Iterable[str] = (),
    out: Out = None,
    *,
    scale: Mapping[str, float] | None = None,
    model: ModelLike | None = None,
    refit: DataLike | None = None,
    batch_size: int = BatchConfig.batch_size,
    progress: bool = True,
    overwrite: bool = False,
) -> Model:
    """Remove features from a model by holding them at their baseline, or steer them.

    Args:
        features: A folder from `train_features`, or its result.
        remove: The ids of the features to remove: a list, a text such as "L9#2371,L8#5", or a text file.
        out: A folder from which `load` then gives the edited model.
        scale: By id, a factor for the feature's distance from its baseline. 0 removes it, and 1 changes nothing.
        model: By default, the model that the features were trained on. It is not changed.
        refit: Labelled images on which to refit the head after the edit. Every class and group has the same weight.
        batch_size: The number of images in each pass through the model.
        progress: Whether to show progress.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The edited model. Every function that takes a model takes it, and `as_module()` gives a plain `nn.Module`.

    Example:
        ```python
        edited = vitscope.edit("features/", ["L1#3"], "edited/", scale={"L1#5": 2})
        print(vitscope.explain(edited, "photo.jpg").label)
        ```
    """
    config = BatchConfig(batch_size=batch_size)
    examples = [] if refit is None else read_data(refit, split="train", progress=progress)
    features, original = with_model(features, model)
    wanted = dict.fromkeys(feature_ids(remove), 0.0) | dict(scale or {})
    if not all(map(math.isfinite, wanted.values())):
        raise InputError("A scale is NaN or infinite. Give a number, such as 0 to remove or 2 to double.")
    scales = {features.find(feature): float(factor) for feature, factor in wanted.items()}
    edits = make_edits(features, original, scales)
    edited = with_edits(original, edits)
    with Run(out, "edit", progress, overwrite=overwrite) as run:
        if run.folder:
            check_model_folder(run.folder, EDIT, original)
            run.will_store(
                EDIT,
                base_model=model_key(original),
                features=features.key,
                scales=sorted((str(feature), factor) for feature, factor in scales.items()),
                refit=images_key(examples, original.preprocess),
            )
        head = refitted_head(run, edited, examples, config.batch_size) if examples else None
        edited = with_head_weights(edited, head)
        if not run.folder:
            return edited
        replaces_an_edit = EDIT.is_in(run.folder)
        with run.saving():
            save_edit(run.folder, original, edits, scales, head)
        if replaces_an_edit and is_ours(run.folder / REPORT):
            (run.folder / REPORT).unlink()  # its scores are those of the earlier edit
        return edited.derive(provenance=edited.provenance.stored_in(run.folder))


def feature_ids(given: str | os.PathLike[str] | Iterable[str]) -> list[str]:
    """Return the ids in the `remove` argument of `edit`."""
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)
        text = read_text(Path(path)) if os.path.isfile(path) else str(given)
        return text.replace(",", " ").split()
    return [str(given)] if isinstance(given, FeatureId) else [str(feature) for feature in given]
