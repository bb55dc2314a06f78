"""Hides patches of one image, or takes them from a donor image, and measures how the scores change."""

from collections.abc import Callable

from vitscope.data.aliases import ImageLike
from vitscope.errors import InputError
from vitscope.explanations.config import OccludeConfig
from vitscope.explanations.explanation import Explanation
from vitscope.explanations.occlusion import Frame, Occlusion, OcclusionCurves
from vitscope.metrics.hiding import Reading, StepwiseOccluder, donor_pixels, read_patches, with_patches_filled


def occlude_patches(
    model_name: str,
    reading: Reading,
    make_heatmap: Callable[[], Explanation],
    donor: ImageLike | None,
    config: OccludeConfig,
    progress: bool,
) -> Occlusion:
    """`make_heatmap` is called only if `config.top` or `config.steps` needs a ranking of the patches."""
    view = reading.view
    model = view.model
    rows, columns = model.grid(view.pixels.shape)
    if config.top is not None and config.top > rows * columns:
        raise InputError(f"top is {config.top}, but the image has {rows * columns} patches. Give at most that many.")
    chosen = read_patches(() if config.patches is None else config.patches, rows * columns)
    batch_size = view.images_per_pass(config.batch_size)
    occluder = StepwiseOccluder(model, view.pixels, reading.outputs, reading.target, batch_size, config.seed)
    occluder.progress = progress
    fill = occluder.fill if donor is None else donor_pixels(view, donor)

    curves = None
    if config.top or config.steps:
        heatmap = make_heatmap()
        relevance = heatmap.relevance.flatten(0, -2)
        if relevance.shape != view.pixels.shape[1:]:
            raise InputError("The explanation is for an input of another size. Give one for this image and this model.")
        if config.top:
            chosen = (occluder.patch_ranks(relevance).flatten() < config.top).nonzero()[:, 0].tolist()
        if config.steps:
            traced = occluder.curves(relevance, config.steps)
            points = traced.fractions, traced.most_first, traced.least_first
            curves = OcclusionCurves(heatmap.method, *(values.tolist() for values in points))

    changed = with_patches_filled(view, chosen, fill)
    after = model.predict(changed[None])[0] if chosen else reading.outputs
    return Occlusion(
        model=model_name,
        grid=(rows, columns),
        patches=chosen,
        from_donor=donor is not None,
        target=reading.change(after),
        classes=reading.class_changes(after),
        curves=curves,
        _original=model.preprocess.restore(view.pixels),
        _changed=model.preprocess.restore(changed),
        _frame=Frame.of(model, view.image),
    )
