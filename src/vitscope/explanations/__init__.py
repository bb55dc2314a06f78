"""`explain` and `occlude`: heatmaps of single images and of folders, with their results, pictures and pages."""
