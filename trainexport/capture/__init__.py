"""From the user's model to a stored graph of its forward and backward passes."""
