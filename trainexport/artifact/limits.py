"""Bounds on what an artifact may ask of a reader. Each is far above real use."""

MANIFEST_BYTES = 64 << 20
GRAPH_BYTES = 128 << 20
NODES = 500_000
NESTING = 32
FILES = 1_000
# State that starts as zeros takes no room in the file. Optimizers and accumulators need at most 4 times the weights.
ZEROS_PER_STORED_BYTE, ZEROS_ALLOWANCE = 16, 16 << 20
# Weights hardly compress, and graphs about thirtyfold.
ZIP_EXPANSION, ZIP_ALLOWANCE = 100, 64 << 20
