"""From a name, a checkpoint or a live module to a `Model`."""
