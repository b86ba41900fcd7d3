"""Guards, which make a bad value harmless and report it."""
