"""From the user's optimizer, schedule and options to a stored graph of the update."""
