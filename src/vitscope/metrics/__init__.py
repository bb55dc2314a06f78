"""Judges of any heatmap, ours or not."""
