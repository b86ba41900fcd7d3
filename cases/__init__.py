"""Models to test and benchmark on."""
