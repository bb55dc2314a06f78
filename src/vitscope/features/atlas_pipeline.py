"""From features and images to an `Atlas`: read the images once, name some units, and write the pages."""

from collections.abc import Sequence

from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.features.atlas import AtlasContents
from vitscope.features.atlas_files import atlas_files, write_atlas
from vitscope.features.atlas_result import Atlas
from vitscope.features.clip_naming import Namer
from vitscope.features.config import AtlasConfig
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.passes import feature_layers


def make_atlas(
    run: Run, features: Dictionary, model: Model, examples: Sequence[Example], namer: Namer | None, config: AtlasConfig
) -> Atlas:
    assert run.folder is not None
    contents = AtlasContents(features, model, list(examples), feature_layers(features, model, config.layers))
    check_files(contents.examples, model.preprocess, masks=False, progress=run.progress)
    if run.progress:
        model.announce()

    checkpoint, unfinished = contents.resume(run)
    with atlas_files(run.folder, unfinished) as files:
        if files.name != unfinished:  # the stopped run's thumbnails are gone, so start again
            contents.stats.clear()
        contents.read_images(run, files, checkpoint, config.batch_size)
        if namer:
            contents.keep(checkpoint, files, now=True)
            contents.name_units(run, namer, files, config.name_limit, config.seed)
        atlas = write_atlas(run, contents, files)
    contents.remember_examples()
    return atlas
