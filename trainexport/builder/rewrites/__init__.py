"""Rewrites that make a stored graph cheaper on every backend. The build's check runs after them."""

from trainexport.artifact.graph import Graph
from trainexport.builder.rewrites.gelu import recognise_gelu
from trainexport.builder.rewrites.loss_gradient import fuse_loss_gradient
from trainexport.builder.rewrites.pool_first import pool_before_relu

PASSES = (recognise_gelu, pool_before_relu, fuse_loss_gradient)


def optimise(graph: Graph) -> Graph:
    for each in PASSES:
        graph = each(graph)
    return graph
