"""The ways to run an artifact. Each is one folder behind one protocol."""
