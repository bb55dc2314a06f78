"""What sparse autoencoders and transcoders share. "Coder" is the word for either, and a "layer" is one block's coder.

Training:  `training_data` splits the images, and `activations` collects their tokens. `buffer` shuffles the tokens
           into batches, `training_loop` feeds those to the trainers, and `base_trainer` takes one optimiser step.
Storage:   `dictionary` holds a model's coders, with their `names` and their top `examples`.
Use:       `passes` runs them over images, `statistics` records where they fire, and `targets` lets one be explained.
"""
