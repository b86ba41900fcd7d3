"""Answering, during a trace, the questions that Python asks about values which only a run will know."""
