"""Sparse autoencoders on a model's blocks: training them, and the atlas of what their features detect."""
