"""Running an artifact: the Trainer, its input checks, and one small backend for each way to run a graph."""
