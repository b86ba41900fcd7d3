"""What each operator of a graph is. ``table.txt`` has the facts, and reading them needs no torch."""

from trainexport.ops.row import Operator, Parameter
from trainexport.ops.table import declare_kernel, describe, is_storable, lowest_version, rows, traits

__all__ = [
    "Operator",
    "Parameter",
    "declare_kernel",
    "describe",
    "is_storable",
    "lowest_version",
    "rows",
    "traits",
]

# Capture keeps this in a graph until the guards pass turns it into a fault. No stored graph has it.
ASSERT = "aten._assert_async.msg"

# It gives the values of a frozen weight that is stored small.
UNPACK = "trainexport.unpack"

# A contiguous copy of its argument ``tensor``, which a backend makes where sharing memory would be unsafe.
OWN_COPY = declare_kernel("own_copy")
