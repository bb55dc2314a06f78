"""Images, labels, masks and batches."""
