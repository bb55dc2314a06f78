"""The default zero-shot prompt. This file imports no torch, so that `--help` can show it."""

TEMPLATE = "a photo of a {}."
