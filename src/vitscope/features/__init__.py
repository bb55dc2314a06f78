"""Sparse autoencoders on a model's blocks: training them, and finding out what their features detect.

The coder:  `autoencoder` is one block's, and `collection` holds all of a model's.
Training:   `training_pipeline` runs it. `autoencoder_trainer` and `nested_trainer` are the two losses, `chain`
            trains the blocks together, and `autoencoder_scores` measures the result.
Sizes:      `sweep` trains a grid of them, and fits the `scaling_law`.
The atlas:  `atlas_pipeline` runs it. `atlas` gathers the statistics, `clip_naming` and `promoted_classes` add to them,
            and `atlas_files` writes the pages.
Detectors:  `detector_scores` defines them, and `detector_search` runs the model to find them.
Exchange:   `file_formats` reads and writes other libraries' files, and `importing` ties those to a model.
"""
