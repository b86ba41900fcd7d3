"""Small calls of every allowed ATen operator, with ordinary and edge values, for holding a backend against ATen.

chosen = [sample for sample in samples() if sample.operator == "amax"]
graph = graph_of(chosen)
for kind in KINDS:
    found = run_somehow(graph, inputs_of(chosen, kind))     # compare with expected_of(chosen, kind)
"""

from cases.operators.graphs import NO_SIGNATURE, expected_of, graph_of, inputs_of
from cases.operators.operands import KINDS
from cases.operators.sampling import Sample, samples

__all__ = ["KINDS", "NO_SIGNATURE", "Sample", "expected_of", "graph_of", "inputs_of", "samples"]
