"""Inspecting and running an `nn.Module`: its parts, its tokens, and what happens in one forward pass."""
