"""Reading users' data files as batches."""
