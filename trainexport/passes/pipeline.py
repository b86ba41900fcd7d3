"""Rewrites that make a stored graph cheaper on every backend. The build's check runs after them."""

from trainexport.ir.pipeline import Pipeline
from trainexport.passes.gelu import recognise_gelu
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.naming import name_values
from trainexport.passes.pool_first import pool_before_relu

STORED = Pipeline(
    "stored",
    [
        recognise_gelu,
        pool_before_relu,
        fuse_loss_gradient,
        name_values,
    ],
)
