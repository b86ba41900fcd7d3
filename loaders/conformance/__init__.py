"""The conformance files, which every loader replays. README.md in this folder describes them."""
