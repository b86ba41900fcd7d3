"""Speed, memory and start-up, measured beside the alternatives. docs/performance.md has the results."""
