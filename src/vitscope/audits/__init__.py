"""Audits, repairs and comparisons: find cues in the images, test them by swaps, and refit the head to ignore them."""
