"""Python numbers whose values only a run will know: counters, rates, and what ``.item()`` gives."""
