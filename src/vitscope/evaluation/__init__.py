"""Scoring heatmap methods on a set of images: `evaluate` and `diagnose`, with their results and pages."""
