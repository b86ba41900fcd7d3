"""The passes that prepare a stored graph for ONNX Runtime."""

import functools

from trainexport.analysis.loss_head import MANY_CLASSES
from trainexport.backends.onnx.passes.narrow_weights import widen_where_used
from trainexport.backends.onnx.passes.packed_updates import pack_updates
from trainexport.backends.onnx.passes.statistics import widen_statistics
from trainexport.backends.onnx.passes.tiled_pooling import without_indices
from trainexport.backends.onnx.passes.weight_blocks import multiply_in_blocks
from trainexport.ir.pipeline import Pipeline
from trainexport.passes.chunked_loss import chunk_loss
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.ordering import recompute_late, unpack_late
from trainexport.passes.tied_embedding import add_rows_directly

ONNX = Pipeline(
    "onnx",
    [
        widen_statistics,
        functools.partial(fuse_loss_gradient, min_classes=1),
        widen_where_used,
        add_rows_directly,
        functools.partial(chunk_loss, min_classes=MANY_CLASSES),
        multiply_in_blocks,
        without_indices,
        pack_updates,
        recompute_late,
        unpack_late,
    ],
)
