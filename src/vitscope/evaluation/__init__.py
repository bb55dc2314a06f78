"""`evaluate` and `diagnose`: scoring heatmap methods on a set of images, with their results and pages."""
