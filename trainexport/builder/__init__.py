"""From a model and its recipe to a checked artifact."""
