"""Cross-layer transcoders: sparse features that predict the outputs of all of a model's MLPs.

The coder:    `layer` is one block's, and `transcoder` holds all of a model's.
Training:     `training_pipeline` runs it, and `transcoder_trainer` is the loss.
Replacement:  `cascade` runs a model with the transcoder in place of its MLPs, and `stored` saves such a model.
Analysis:     `evaluation` scores a transcoder on many images, `inspection` looks at one, and `contributions` has their
              sums.
"""
