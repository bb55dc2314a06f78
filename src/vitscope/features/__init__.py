"""Sparse autoencoders on a model's blocks: the coder, its trainer, the activations, and what the features detect."""
