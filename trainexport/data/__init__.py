"""Users' data files as batches for an artifact. Large files are mapped, never loaded whole. Imports no torch."""
