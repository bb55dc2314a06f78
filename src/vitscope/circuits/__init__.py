"""Circuits of features behind a prediction (Kim et al., arXiv 2509.17401), shortcut features, and feature edits."""
