"""Heatmaps for a user: `explain` and `occlude`, with their results, pictures and pages."""
