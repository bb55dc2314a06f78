"""Backbones, family records, heads and targets, token geometry and hooks."""
