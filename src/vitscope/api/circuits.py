"""Circuits, shortcuts and edits: how features combine into an answer, and how to take one out of it."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary, model_for, with_model
from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike
from vitscope.audits.comparison_result import REPORT
from vitscope.circuits.circuit_result import Circuit
from vitscope.circuits.circuit_search import Search, find_circuit
from vitscope.circuits.discovery import Discovery, DiscoverySettings
from vitscope.circuits.edits import EDIT, make_edits, refitted_head, save_edit, with_edits, with_head_weights
from vitscope.circuits.graph import NodeInspector
from vitscope.circuits.nodes import KINDS, Units, follows_position, with_flat_baselines
from vitscope.circuits.objective import find_objective
from vitscope.circuits.scores_result import CircuitScores
from vitscope.circuits.scoring import DEFAULT_METHODS, DEFAULT_SIZES, ScoringSettings, score_circuits
from vitscope.circuits.shortcut_search import SearchSettings, search_shortcuts
from vitscope.circuits.shortcuts_result import Shortcuts, edit_command
from vitscope.data.dataset import check_files, read_data
from vitscope.data.tables import read_text
from vitscope.errors import InputError, check_choice, check_counts
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.runs.run import Out, Run
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_layers
from vitscope.targets.labels import classes_of
from vitscope.targets.resolving import class_index

MOST_IMAGES = 100


def circuit(
    features: FeaturesLike,
    image: Any,
    target: Any = None,
    *,
    model: ModelLike | None = None,
    nodes: int = 10,
    layers: Any = None,
    discovery: Discovery = "edges",
    units: Units = "features",
    plain_gradients: bool = False,
    pass_through: bool = False,
    flat_baseline: bool | None = None,
    seed: int = 0,
    integrated: bool = True,
    explain: float | None = None,
    progress: bool = True,
) -> Circuit:
    """The features, layer by layer, behind a prediction.

    features:         a folder from `train_features` or `train_transcoder`, or the result of either.
    image:            one image. A list of up to 100, or DATA, gives their shared circuit.
    target:           by default the top class. Anything that `explain` takes, and that includes a feature.
    model:            by default the features' own. Another head on the same backbone works too.
    nodes:            how many to keep in each layer.
    layers:           the blocks to use, as in [3, 6] or "8-11". By default, all that have features.
    discovery:        "edges" keeps the nodes that feed the kept ones, "nodes" the most important, and "random" any.
    units:            "neurons" makes the stream's own channels the nodes.
    plain_gradients:  ordinary gradients, in place of LibraGrad's.
    pass_through:     let gradients flow through the error nodes too.
    flat_baseline:    one baseline for all patches, so that position counts. By default, for a position detector.
    seed:             for random discovery.
    integrated:       rank autoencoders' nodes within a first circuit too, and not on the clean image alone.
    explain:          in place of `nodes`: find the smallest circuit with this faithfulness, such as 0.8.
    progress:         whether to show that search's progress.
    """
    check_counts(nodes=nodes)
    if explain is not None and not 0 < explain <= 1:
        raise InputError(f"explain is {explain}. Give a share above 0 and up to 1, such as 0.8.")
    check_choice("kind of units", units, KINDS)
    discovery_settings = DiscoverySettings(discovery, not plain_gradients, pass_through, seed, integrated)
    examples = read_data(image)
    if len(examples) > MOST_IMAGES:
        raise InputError(
            f"{len(examples)} images are too many for one circuit. Give at most {MOST_IMAGES}, as with --limit."
        )
    features = load_dictionary(features)
    loaded = model_for(features, model)
    inputs = [example.read(loaded.preprocess).pixels for example in examples]
    objective, chosen = find_objective(loaded, features, target, layers, inputs)
    if isinstance(features, Features):
        if flat_baseline is None and objective.model.outputs_are_activations:
            layer, number = features.find(target)
            flat_baseline = follows_position(features[layer], number, loaded.num_prefix_tokens)
        if flat_baseline:
            features = with_flat_baselines(features, loaded.num_prefix_tokens)

    search = Search(objective, chosen, inputs, units, discovery_settings, nodes, explain)
    graph, scores, images = find_circuit(features, search, progress)
    settings = {
        "model": loaded.name,
        "features": features.key,
        "images": [example.name for example in examples],
        "units": units,
        "discovery": discovery,
        "plain_gradients": plain_gradients,
        "flat_baseline": bool(flat_baseline),
        "pass_through": pass_through,
        "integrated": integrated,
        "explain": explain,
    }
    value, inspector = fmean(each.value for each in images), NodeInspector(loaded, features, units, images, inputs[0])
    return Circuit(objective.label, value, *graph, settings, inspector, **scores)


def evaluate_circuits(
    features: FeaturesLike,
    data: Any,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    target: Any = None,
    methods: Sequence[str] = DEFAULT_METHODS,
    sizes: Sequence[int] = DEFAULT_SIZES,
    layers: Any = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    published: bool = True,
) -> CircuitScores:
    """Score each image's own circuit by faithfulness, completeness and causality.

    features:  a folder from `train_features`, or its result.
    data:      the images. Labels, if they have them, are the classes of the Dice score.
    out:       a folder for circuit-eval.json and circuit-eval.png. A second run with it skips what is done.
    model:     by default the features' own.
    target:    by default each image's top class.
    methods:   of edges, nodes, edges-plain, nodes-plain, edges-pass-through, edges-unintegrated, neurons and random.
               The others are tested against the first.
    sizes:     the circuits' sizes, in nodes a layer.
    layers:    the blocks to use. By default, all that have features.
    limit:     use a random sample of this many images.
    seed:      for that sample, and for random circuits.
    progress:  whether to show progress.
    published: also score sizes from 0.1% to all of the features, as Kim et al. do. It doubles the time.
    """
    settings = ScoringSettings(list(dict.fromkeys(methods)), sorted(set(sizes)), target, layers, seed, published)
    with Run(out, "circuit-eval", progress) as run:
        examples = read_data(data, limit, seed, progress=progress)
        features, loaded = with_model(features, model)
        check_files(examples, loaded.preprocess, masks=False, progress=progress)
        if progress:
            loaded.announce()
        curves, dice, by_share = score_circuits(run, features, loaded, examples, settings)
        result = CircuitScores(loaded.name, len(examples), settings.sizes, curves, dice, by_share)
        run.save(result)
    return result


def find_shortcuts(
    features: FeaturesLike,
    data: Any,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    classes: int | str | Sequence[int | str] | None = None,
    top: int = 10,
    suggest: int = 200,
    layers: Any = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Shortcuts:
    """For each class, the features that it relies on and that look spurious.

    features:  a folder from `train_features`, or its result.
    data:      the images. The ranking uses a `group` or `mask` column, if there is one. Images with no label count
               for their predicted class.
    out:       a folder for a page with the suspects' pictures, their ids as suspects.txt, and the suggested ones as
               remove.txt, for `edit`. A run that is stopped resumes.
    model:     by default the features' own.
    classes:   only these, by index or label.
    top:       how many features to list for each class.
    suggest:   with groups, suggest up to this many features whose removal helps the worst group of these images.
    layers:    the blocks to use. By default, all that have features.
    limit:     use a random sample of this many images.
    seed:      for that sample.
    progress:  whether to show progress.
    """
    check_counts(top=top, suggest=suggest)
    with Run(out, "shortcuts", progress) as run:
        examples = read_data(data, limit, seed, split="train", progress=progress)
        features, loaded = with_model(features, model)
        chosen = feature_layers(features, loaded, layers)
        classes_of(loaded, [])  # it raises for a model with no classes
        names = [classes] if isinstance(classes, int | str) else classes or ()
        indices = sorted({class_index(loaded, name, partial=True) for name in names})
        check_files(examples, loaded.preprocess, masks=True, progress=progress)
        if progress:
            loaded.announce()
        settings = SearchSettings(chosen, indices, top, suggest)
        listings, places, suggested = search_shortcuts(run, features, loaded, examples, settings)
        result = Shortcuts(loaded.name, listings, suggested, places, loaded.preprocess, edit_command(features, loaded))
        run.save(result)
    return result


def edit(
    features: FeaturesLike,
    remove: str | os.PathLike[str] | Iterable[str] = (),
    out: Out = None,
    *,
    scale: Mapping[str, float] | None = None,
    model: ModelLike | None = None,
    refit: Any = None,
    batch_size: int = 8,
    progress: bool = True,
) -> Model:
    """The model with features held at their baseline. Its `as_module()` is a plain module.

    features:    a folder from `train_features`, or its result.
    remove:      ids, as a list, as "L9#2371,L8#5" or in a text file.
    out:         a folder, from which `load` gives the edited model.
    scale:       steer instead: a factor for each feature's distance from its baseline. 0 removes, 1 changes nothing.
    model:       by default the features' own. It stays as it is.
    refit:       labelled images on which to refit the head after the edit. Each class and group counts the same.
    batch_size:  images for each pass through the model.
    progress:    whether to show progress.
    """
    check_counts(batch_size=batch_size)
    examples = [] if refit is None else read_data(refit, split="train", progress=progress)
    features, original = with_model(features, model)
    wanted = dict.fromkeys(feature_ids(remove), 0.0) | dict(scale or {})
    if not all(map(math.isfinite, wanted.values())):
        raise InputError("A scale is NaN or infinite. Give a number, such as 0 to remove or 2 to double.")
    scales = {features.find(feature): float(factor) for feature, factor in wanted.items()}
    edits = make_edits(features, original, scales)
    edited = with_edits(original, edits)
    with Run(out, "edit", progress) as run:
        if run.folder:
            check_model_folder(run.folder, EDIT, original)
        head = refitted_head(run, edited, examples, batch_size) if examples else None
        edited = with_head_weights(edited, head)
        if not run.folder:
            return edited
        replaces_one = EDIT.is_in(run.folder)
        save_edit(run.folder, original, edits, scales, head)
        if replaces_one:
            (run.folder / REPORT).unlink(missing_ok=True)  # it is of the earlier edit
        return edited.derive(provenance=edited.provenance.stored_in(run.folder))


def feature_ids(given: str | os.PathLike[str] | Iterable[str]) -> list[str]:
    """The ids in the `remove` argument of `edit`."""
    if isinstance(given, str | os.PathLike):
        path = os.path.expanduser(given)
        text = read_text(Path(path)) if os.path.isfile(path) else str(given)
        return text.replace(",", " ").split()
    return [str(given)] if isinstance(given, FeatureId) else [str(feature) for feature in given]
