"""What each operator of a stored graph is."""

# Capture keeps this in a graph until the guards pass turns it into a fault. No stored graph has it.
ASSERT = "aten._assert_async.msg"
