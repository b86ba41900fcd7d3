"""Rewrites that make a stored graph cheaper on every backend. The build's check runs after them."""

from trainexport.ir.graph import Graph
from trainexport.passes.gelu import recognise_gelu
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.pool_first import pool_before_relu

PASSES = (recognise_gelu, pool_before_relu, fuse_loss_gradient)


def optimise(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
