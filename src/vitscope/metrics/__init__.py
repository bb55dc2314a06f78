"""Scores of one heatmap, whichever method made it, and the statistics that summarise them."""
