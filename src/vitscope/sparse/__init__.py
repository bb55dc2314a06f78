"""What sparse autoencoders and transcoders share: TopK layers, activations, the training loop and feature names."""
