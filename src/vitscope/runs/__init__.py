"""What every long job needs: an output folder, resuming, stored artefacts, progress and multiple processes."""
