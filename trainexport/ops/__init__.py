"""What each operator of a graph is. ``table.txt`` has the facts, and reading them needs no torch."""

from trainexport.ops.row import Operator, Parameter
from trainexport.ops.table import declare_kernel, describe, find, is_storable, lowest_version, rows

__all__ = ["Operator", "Parameter", "declare_kernel", "describe", "find", "is_storable", "lowest_version", "rows"]

# Capture keeps this in a graph until the guards pass turns it into a fault. No stored graph has it.
ASSERT = "aten._assert_async.msg"
