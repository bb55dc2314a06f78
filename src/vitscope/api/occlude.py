"""`occlude`: what happens to the scores when a part of the image is hidden?"""

from collections.abc import Iterable
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.explain import explain
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import MethodLike
from vitscope.data.example import prepare
from vitscope.errors import InputError, check_counts
from vitscope.explanations.explanation import Explanation
from vitscope.explanations.occlusion import Frame, Occlusion, OcclusionCurves
from vitscope.metrics.hiding import Reading, StepwiseOccluder, donor_pixels, read_patches, with_patches_filled
from vitscope.models.model import Model
from vitscope.runs.run import Out, Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.targets import resolve_each
from vitscope.targets.viewers import viewer_of
from vitscope.vlm.question import MAX_TOKENS, NO_QUESTION, Question


def occlude(
    model: ModelLike,
    image: Any,
    target: Any = None,
    method: MethodLike | Explanation = None,
    out: Out = None,
    *,
    patches: str | Iterable[int] | None = None,
    top: int | None = None,
    donor: Any = None,
    steps: int | None = None,
    features: FeaturesLike | None = None,
    prompt: str | None = None,
    answer: str | None = None,
    tiles: bool = True,
    max_tokens: int = MAX_TOKENS,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
) -> Occlusion:
    """Hide patches of an image, or take them from another, and compare the model's scores before and after.

    model:       anything that `load` takes.
    image:       one image, as in `explain`.
    target:      by default the top class of the unchanged image. Anything that `explain` takes.
    method:      for `top` and `steps`: the method whose map ranks the patches, or its `Explanation` of this target.
    out:         a folder for occlusion.json and occlusion.png.
    patches:     the patches to change, counted row by row from 0, as numbers or as "3-7,12".
    top:         or change this many of the map's most relevant patches.
    donor:       an image from whose same places they are taken. Without one they get the ImageNet mean colour.
    steps:       also trace the score in this many steps, hiding the most and the least relevant patches first.
    features:    a folder of features, so that the target can be one.
    prompt, answer, tiles, max_tokens:  for a vision-language model. Its answer to the unchanged image is held fixed.
    batch_size:  images for each pass through the model.
    seed:        for methods that draw at random, and for ties between patches.
    progress:    whether to show progress.
    """
    _check_choices(patches, top, steps)
    check_counts(batch_size=batch_size)
    loaded, dictionary = load(model), None if features is None else load_dictionary(features)
    reading = read_target(loaded, image, target, dictionary, Question(prompt, answer, tiles, max_tokens))
    view, (rows, columns) = reading.view, reading.view.model.grid(reading.view.pixels.shape)
    if top is not None and top > rows * columns:
        raise InputError(f"top is {top}, and the image has {rows * columns} patches. Give at most that.")
    chosen, curves = read_patches(patches if patches is not None else (), rows * columns), None
    occluder = StepwiseOccluder(
        view.model, view.pixels, reading.outputs, reading.target, view.images_per_pass(batch_size), seed
    )
    occluder.progress = progress
    fill = occluder.fill if donor is None else donor_pixels(view, donor)

    if top or steps:
        asked: dict[str, Any] = {"prompt": prompt, "answer": answer, "tiles": tiles, "max_tokens": max_tokens}
        asked |= {"features": dictionary, "batch_size": batch_size, "seed": seed, "progress": progress, "check": False}
        heatmap = method if isinstance(method, Explanation) else explain(loaded, image, target, method, **asked)
        relevance = heatmap.relevance.flatten(0, -2)
        if relevance.shape != view.pixels.shape[1:]:
            raise InputError("That explanation is of an input of another size. Give one of this image and model.")
        if top:
            chosen = (occluder.patch_ranks(relevance).flatten() < top).nonzero()[:, 0].tolist()
        if steps:
            traced = occluder.curves(relevance, steps)
            points = traced.fractions, traced.most_first, traced.least_first
            curves = OcclusionCurves(heatmap.method, *(values.tolist() for values in points))

    pixels, preprocess = with_patches_filled(view, chosen, fill), view.model.preprocess
    after = view.model.predict(pixels[None])[0] if chosen else reading.outputs
    result = Occlusion(
        model=loaded.name,
        grid=(rows, columns),
        patches=chosen,
        from_donor=donor is not None,
        target=reading.change(after),
        classes=reading.class_changes(after),
        curves=curves,
        _original=preprocess.restore(view.pixels),
        _changed=preprocess.restore(pixels),
        _frame=Frame.of(view.model, view.image),
    )
    with Run(out, "occlude", progress) as run:
        run.save(result)
    return result


def read_target(
    model: Model, image: Any, target: Any, features: Dictionary | None, question: Question = NO_QUESTION
) -> Reading:
    """One pass over one image. The arguments are as in `explain`."""
    viewer_of(model).check_question(question)
    ((reader, resolved),) = resolve_each(model, [viewer_of(model).parse_target(target)], features)
    return Reading.of(viewer_of(reader).view(prepare(image, reader.preprocess), question), resolved)


def _check_choices(patches: object, top: int | None, steps: int | None) -> None:
    if patches is None and top is None and steps is None:
        raise InputError("Nothing is to be hidden. Give --patches 3-7,12 or --top 20, or trace the score with --steps.")
    if patches is not None and top is not None:
        raise InputError("--patches and --top each say what to hide. Give one of them.")
    if top is not None and top < 0:
        raise InputError(f"top is {top}. Give 0 or more.")
    if steps is not None and steps < 2:
        raise InputError(f"steps is {steps}. Give 2 or more.")
