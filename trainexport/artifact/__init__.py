"""The format: manifest, graphs as data, reading and writing. Imports no torch."""
