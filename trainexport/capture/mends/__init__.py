"""What a trace runs in the place of torch's own code, where that would be wrong or could not be stored."""
