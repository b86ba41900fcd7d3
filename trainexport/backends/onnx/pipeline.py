"""The passes that prepare a stored graph for ONNX Runtime."""

import functools

from trainexport.backends.onnx.passes.packed_updates import pack_updates
from trainexport.backends.onnx.passes.statistics import widen_statistics
from trainexport.backends.onnx.passes.tiled_pooling import without_indices
from trainexport.ir.pipeline import Pipeline
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.tied_embedding import add_rows_directly

ONNX = Pipeline(
    "onnx",
    [
        widen_statistics,
        functools.partial(fuse_loss_gradient, min_classes=1),
        add_rows_directly,
        without_indices,
        pack_updates,
    ],
)
