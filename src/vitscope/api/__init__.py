"""The public functions. Each checks its arguments, loads what it needs, and calls a subject."""
