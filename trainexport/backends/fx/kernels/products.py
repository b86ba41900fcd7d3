"""Matrix products ``left @ right + bias``: on oneDNN where that is faster, or as a batch over blocks of rows."""

import functools
import logging
import math
from pathlib import Path

import torch
from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.passes import packed_products, products
from trainexport.execution.operators import implements
from trainexport.ops.definitions.packed import unpack

# oneDNN takes about a millisecond to prepare each new shape. A smaller product pays for that only if its shape comes
# again, as round ones do. Counting the shapes would make a resumed run round otherwise than one that never stopped.
MIN_WORK = 1 << 26  # multiplications
MIN_ROUND_WORK = 1 << 22  # if all three sizes are multiples of _ROUND
_ROUND = 16
_MAX_COPIED = 1 << 22  # elements: oneDNN needs a copy of a transposed left operand
_MIN_USES = 128  # of each copied element, for the copy to pay
_MAX_BATCH = 64  # for a product in blocks


@functools.cache
def onednn_is_faster() -> bool:
    try:
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        logging.getLogger(__name__).debug("The processor's maker is unknown.", exc_info=True)
        return False
    return amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits(left: Tensor, right: Tensor) -> bool:
    rows, terms, columns = map(running.likely_size, (*left.shape, right.shape[1]))
    is_round = math.gcd(rows, terms, columns) % _ROUND == 0
    return (
        rows * terms * columns >= (MIN_ROUND_WORK if is_round else MIN_WORK)
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and left.is_cpu
        and left.dtype is torch.float32
        and (left.is_contiguous() or (rows * terms <= _MAX_COPIED and columns >= _MIN_USES))
        and (right.is_contiguous() or right.t().is_contiguous())
    )


def _suits_transposed(left: Tensor, right: Tensor) -> bool:
    """For a weight's gradient, where either factor needs a copy: whether the result's transpose needs less copying."""
    rows, terms, columns = map(running.likely_size, (*left.shape, right.shape[1]))
    is_cheaper = (terms + rows) * columns < rows * terms and rows * columns <= _MAX_COPIED
    return is_cheaper and not left.is_contiguous() and _suits(right.t(), left.t())


@implements(products.LARGE_PRODUCT)
def large_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_transposed(left, right):
        product = running.onednn_product(right.t(), left.t()).t().contiguous()
    else:
        product = running.onednn_product(left, right) if _suits(left, right) else left @ right
    return _with_bias(product, bias)


def _stays_on_threads(batch: int, left: Tensor, right: Tensor) -> bool:
    """Whether a product goes in blocks. Where oneDNN suits it, that kernel gains more than the caches do."""
    return running.likely_size(batch) <= _MAX_BATCH and not _suits(left, right)


def _with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)


@implements(packed_products.PACKED_PRODUCT)
def packed_product(
    left: Tensor, codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, columns: int,
    is_transposed: bool, bias: Tensor | None,
) -> Tensor:  # fmt: skip
    """``right`` is the unpacked weight, or that transposed. It exists only a block of rows at a time."""
    blocks = math.ceil(len(codes) * columns / packed_products.BLOCK)
    step = math.ceil(len(codes) / blocks)
    result = left.new_empty(len(left), len(codes)) if is_transposed else left.new_zeros(len(left), columns)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        ranges = [None if each is None else each[rows] for each in (scales, minimums)]
        block = unpack(codes[rows], ranges[0], ranges[1], bits, columns, left.dtype)
        if is_transposed:
            result[:, rows] = large_product(left, block.t())
        else:
            result += large_product(left[:, rows], block)
    return _with_bias(result, bias)


@implements(products.BLOCKS_OF_OUTPUTS)
def blocks_of_outputs(left: Tensor, right: Tensor, bias: Tensor | None, blocks: int) -> Tensor:
    """``right`` is the weight, transposed."""
    if not _stays_on_threads(left.shape[0], left, right):
        return large_product(left, right, bias)
    parts = torch.bmm(left.expand(blocks, -1, -1), right.t().unflatten(0, (blocks, -1)).mT)
    return _with_bias(parts.transpose(0, 1).flatten(1), bias)


@implements(products.BLOCKS_OF_TERMS)
def blocks_of_terms(left: Tensor, right: Tensor, bias: Tensor | None, blocks: int) -> Tensor:
    """``right`` is the weight."""
    if not _stays_on_threads(left.shape[0], left, right):
        return large_product(left, right, bias)
    terms = right.shape[0] // blocks
    parts = torch.bmm(left.unflatten(1, (blocks, terms)).transpose(0, 1), right.unflatten(0, (blocks, terms)))
    return _with_bias(parts.sum(0), bias)


@implements(products.BLOCKS_OF_GRADIENT)
def blocks_of_gradient(left: Tensor, right: Tensor, bias: None, blocks: int) -> Tensor:
    """The result is the weight's gradient."""
    if not _stays_on_threads(left.shape[1], left, right):
        return large_product(left, right)
    return torch.bmm(left.unflatten(0, (blocks, left.shape[0] // blocks)), right.expand(blocks, -1, -1)).flatten(0, 1)
