"""Backward rules, and the mode that applies them. Every rule leaves the forward value as it is."""
