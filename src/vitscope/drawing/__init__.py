"""Figures, tables and self-contained HTML pages that belong to no one subject."""
