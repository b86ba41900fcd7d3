"""What the user's objects keep between calls beside the modules' tensors: numbers, other tensors, and their form."""
