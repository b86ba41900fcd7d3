"""From a stored graph to code for one backend and device. Each pass is a function from graph to graph."""
