"""One or more calls of each allowed operator. Backward operators are called by differentiating these."""

import math
from dataclasses import dataclass

import torch

from cases.operators.operands import changed, fixed, grid, indices, tame, tensor, typed

FLOAT = (torch.float32,)
EVERY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
COMMON = (torch.float32, torch.int64, torch.uint8, torch.bool)
COMPLEX = (torch.complex64,)


@dataclass(frozen=True)
class Call:
    """It is made in each of ``dtypes`` that ATen takes."""

    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    dtypes: tuple[torch.dtype, ...]


CALLS: list[Call] = []


def call(names: str, *args: object, over: tuple[torch.dtype, ...] = EVERY, **kwargs: object) -> None:
    CALLS.extend(Call(name, args, kwargs, over) for name in names.split())


def floats(names: str, *args: object, **kwargs: object) -> None:
    call(names, *args, over=FLOAT, **kwargs)


def common(names: str, *args: object, **kwargs: object) -> None:
    call(names, *args, over=COMMON, **kwargs)


A, B = grid(0), grid(1)
DIVISOR = changed(B, lambda x: x if x.is_floating_point() else x.masked_fill(x == 0, 3))
SHIFT = changed(tame(B), lambda x: x.abs() % 7)
SCALAR, VECTOR, MATRIX, CUBE, EMPTY = tensor(), tensor(9), tensor(6, 9), tensor(3, 4, 5), tensor(3, 0)
WIDE = tensor(5, 40)  # long enough for vector kernels
MASK = typed(MATRIX, torch.bool)


def _pointwise() -> None:
    call("abs neg sgn sign signbit ceil floor round trunc isnan isinf isneginf isposinf logical_not bitwise_not", A)
    common(
        """acos acosh angle asin asinh atan atanh cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 frac i0 lgamma
        log log10 log1p log2 logit nan_to_num rad2deg reciprocal rsqrt sin sinc sinh special_entr special_erfcx
        special_i0e special_i1 special_i1e special_log_ndtr special_ndtri sqrt tan frexp.Tensor""",
        A,
    )
    call("cos sin exp log sqrt tanh erf tan atan log1p expm1 sigmoid", A, over=(torch.float64,))
    call(
        """add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor maximum minimum fmax fmin eq.Tensor ne.Tensor
        lt.Tensor le.Tensor gt.Tensor ge.Tensor logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor
        bitwise_xor.Tensor clamp_min.Tensor clamp_max.Tensor""",
        A,
        B,
    )
    common(
        """atan2 copysign.Tensor heaviside hypot igamma igammac logaddexp logaddexp2 nextafter special_xlog1py
        special_zeta xlogy.Tensor complex polar""",
        A,
        B,
    )
    floats("ldexp.Tensor", A, typed(tame(B), torch.float32))
    floats("pow.Tensor_Tensor", A, B)
    call("pow.Tensor_Tensor", A, changed(tame(B), lambda x: x % 5), over=EVERY[2:])
    call("pow.Tensor_Tensor", A, tame(B), over=(torch.int64,))
    for exponent in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 1.5):
        common("pow.Tensor_Scalar", A, exponent)
    common("pow.Scalar", 2, tame(A))
    floats("pow.Scalar", 0.5, A)
    call("floor_divide remainder.Tensor fmod.Tensor", A, DIVISOR)
    for mode in ("floor", "trunc"):
        call("div.Tensor_mode", A, DIVISOR, rounding_mode=mode)
        common("div.Scalar_mode", A, -3, rounding_mode=mode)
    common("remainder.Scalar_Tensor", 7, DIVISOR)
    for number in (3, -0.7):
        common("add.Scalar sub.Scalar rsub.Scalar mul.Scalar div.Scalar remainder.Scalar fmod.Scalar", A, number)
    for number in (1, 0.5, 2**53 + 1, -1):
        common("eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar", A, number)
    common("add.Tensor sub.Tensor", A, B, alpha=2)
    common("add.Tensor lt.Tensor maximum", A, typed(SCALAR, torch.int32))
    common("bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar", A, 5)
    call("bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor __rshift__.Tensor", A, SHIFT)
    for bits in (0, 3, 70):
        call("bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar", A, bits, over=EVERY[2:4])
    call("__lshift__.Scalar __rshift__.Scalar", A, 2)
    common("addcdiv addcmul", A, B, tame(A), value=2)
    floats("lerp.Scalar", A, B, 0.25)
    floats("lerp.Scalar", A, B, 0.75)
    floats("lerp.Tensor", A, B, tame(A))
    call("clamp", A, -1, 2)
    common("clamp", A, 2, 1)
    common("clamp.Tensor", A, B, tame(A))
    call("clamp_min clamp_max", A, 1)
    call("where.self", MASK, MATRIX, MATRIX)
    call("masked_fill.Scalar", MATRIX, MASK, 1)
    floats("masked_fill.Scalar", MATRIX, MASK, -math.inf)
    common("masked_fill.Tensor", MATRIX, MASK, SCALAR)
    floats("round.decimals", A, decimals=1)
    floats("logit", A, 0.1)
    floats("nan_to_num", A, 1.0, 2.0, -2.0)
    floats("mvlgamma", changed(A, lambda x: x.abs() + 1), 2)
    floats("polygamma", 1, A)
    call("_conj_physical", A, over=COMPLEX)
    for dtype in (torch.float32, torch.bool):
        call("_to_copy", A, dtype=dtype)
    for dtype in (torch.int64, torch.int32, torch.uint8):
        call("_to_copy", A, dtype=dtype, over=EVERY[2:])
        floats("_to_copy", changed(tame(A), lambda x: x.abs() * 9), dtype=dtype)
    scale, zero, on = fixed([0.1]), typed(changed(tame(tensor(1)), torch.zeros_like), torch.int32), fixed([1])
    floats("fake_quantize_per_tensor_affine_cachemask", MATRIX, 0.1, 0, -8, 7)
    floats("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", MATRIX, scale, zero, on, -8, 7)
    floats("fake_quantize_per_channel_affine_cachemask", tensor(1, 9), scale, zero, 0, -8, 7)
    seen = fixed([-1.0]), fixed([1.0])
    floats("_fused_moving_avg_obs_fq_helper_functional", tame(MATRIX), on, on, *seen, scale, zero, 0.1, -8, 7, 0)


def _activations() -> None:
    floats("celu elu gelu hardshrink hardsigmoid hardswish leaky_relu mish silu softplus softshrink", A)
    floats("gelu", A, approximate="tanh")
    floats("elu", A, 0.5, 2.0, 1.5)
    floats("softplus", A, 2.0, 5.0)
    call("relu hardtanh", A)
    common("sigmoid tanh", A)
    common("threshold", A, 1, 5)
    floats("threshold_backward", A, B, 0)
    floats("glu", WIDE)
    floats("_prelu_kernel", A, B)
    floats("native_dropout_backward", MATRIX, MASK, 2.0)
    for x, axis in ((MATRIX, 0), (MATRIX, 1), (WIDE, -1), (SCALAR, 0)):
        floats("_softmax _log_softmax", x, axis, False)
        floats("_safe_softmax", x, axis)


def _reductions() -> None:
    call("all any max min sum prod argmax argmin count_nonzero", MATRIX)
    common("mean median nanmedian nansum aminmax", MATRIX)
    common("all any sum mean prod nansum", EMPTY)
    common("sum mean max any argmax", SCALAR)
    call("amax amin sum.dim_IntList", MATRIX, [1])
    call("all.dim any.dim argmax argmin max.dim min.dim cumsum", MATRIX, 1)
    for x, axis, keep in ((MATRIX, 0, True), (WIDE, -1, False), (CUBE, 1, False)):
        common("amax amin sum.dim_IntList mean.dim logsumexp all.dims any.dims", x, [axis], keep)
        common("argmax argmin max.dim min.dim prod.dim_int", x, axis, keep)
    common("amax sum.dim_IntList mean.dim", CUBE, [0, 2])
    common("sum.dim_IntList mean.dim all.dims any.dims", CUBE, [])
    common("sum.dim_IntList mean.dim logsumexp all.dims any.dims", EMPTY, [1])
    common("sum.dim_IntList amax", EMPTY, [0])
    common("sum.dim_IntList nansum mean.dim", MATRIX, [1], dtype=torch.float64)
    call("sum.dim_IntList", MATRIX, [1], dtype=torch.int32, over=EVERY[2:4])
    common("aminmax", MATRIX, dim=1)
    common("cummax cummin cumprod logcumsumexp median.dim nanmedian.dim mode", MATRIX, 1)
    common("cumsum", MATRIX, 0)
    common("count_nonzero.dim_IntList", MATRIX, [1])
    common("kthvalue", MATRIX, 3)
    call("sort", MATRIX)
    common("sort", MATRIX, 0, True)
    for descending in (False, True):
        common("sort.stable", WIDE, stable=True, descending=descending)
        call("topk", MATRIX, 3, -1, descending)
    common("topk", WIDE, 1)
    for order in (2, 1, 0, 3, math.inf, -math.inf):
        floats("linalg_vector_norm", MATRIX, order, [1])
    floats("linalg_vector_norm norm.Scalar", MATRIX, 2)
    floats("linalg_vector_norm", EMPTY, 2, [1])
    floats("norm.ScalarOpt_dim", MATRIX, 1, [0], True)
    floats("dist", MATRIX, MATRIX)
    floats("renorm", MATRIX, 2, 0, 1.5)
    for x, axes in ((MATRIX, [1]), (MATRIX, None), (CUBE, [0, 2])):
        floats("std.correction var.correction std_mean.correction var_mean.correction", x, axes, correction=1)
    common("trace", MATRIX)
    ordered = changed(VECTOR, lambda x: x.nan_to_num(0.0, math.inf, -math.inf).sort().values)
    for right in (False, True):
        common("bucketize.Tensor", MATRIX, ordered, right=right)
        common("searchsorted.Tensor", ordered, MATRIX, right=right)
    common("isin.Tensor_Tensor", MATRIX, VECTOR)
    floats("histc", MATRIX, 4, -1, 1)
    call("_local_scalar_dense", SCALAR, over=(torch.float32, torch.int64))


def _shapes() -> None:
    for dtype in COMMON:
        floats("full", [2, 3], 1, dtype=dtype)
        floats("eye", 3, dtype=dtype)
    floats("full", [2], 2**53 + 1, dtype=torch.int64)
    floats("full", [2], math.nan, dtype=torch.float32)
    floats("eye.m", 2, 3)
    floats("arange", 5, dtype=torch.int64)
    floats("arange.start", 2**53 + 1, 2**53 + 5, dtype=torch.int64)
    floats("arange.start_step", 1, -1, -0.3, dtype=torch.float32)
    floats("linspace logspace", -1, 2, 7)
    floats("linspace", 0, 10, 4, dtype=torch.int64)
    floats("tril_indices triu_indices", 4, 5, 1)
    call("cat stack", [MATRIX, MATRIX], 1)
    common("cat", [MATRIX, typed(MATRIX, torch.int32), tensor(0)])
    common("block_diag", [MATRIX, tensor(2, 2)])
    call("contiguous t tril triu", MATRIX)
    common("tril triu", CUBE, -1)
    common("diag_embed diagonal rot90 unbind.int", MATRIX)
    common("diagonal", CUBE, 1, 2, 0)
    common("diagonal_scatter", MATRIX, tensor(6), 1)
    call("constant_pad_nd", MATRIX, [1, -2, 0, 2], 1)
    floats("constant_pad_nd", MATRIX, [1, 1], -math.inf)
    call("expand", tensor(3, 1), [2, 3, 4])
    call("flip", CUBE, [0, -1])
    call("permute", CUBE, [2, 0, 1])
    call("repeat", MATRIX, [2, 1, 2])
    call("reshape", MATRIX, [9, 6])
    common("reshape", EMPTY, [0, 5])
    common("roll", MATRIX, [2, -1], [1, 0])
    common("roll", MATRIX, [4])
    call("select.int", CUBE, 1, -1)
    common("select_scatter", MATRIX, VECTOR, 0, -2)
    call("slice.Tensor", MATRIX, 1, -7, 100, 2)
    common("slice.Tensor", MATRIX, 1, 2, 5)
    common("slice.Tensor", MATRIX, 1, 5, 2)
    call("slice_scatter", MATRIX, tensor(6, 3), 1, 1, 7, 2)
    common("slice_scatter", MATRIX, tensor(6, 3), 1, -3)
    call("split.Tensor", MATRIX, 4, 1)
    common("split_with_sizes", MATRIX, [2, 0, 4])
    common("squeeze.dim unsqueeze", tensor(3, 1), -1)
    common("transpose.int", CUBE, 0, -1)
    common("unfold", MATRIX, 1, 3, 2)
    floats("view.dtype", MATRIX, torch.int32)
    floats("view_as_complex", tensor(3, 2))
    call("view_as_real", VECTOR, over=COMPLEX)
    common("channel_shuffle pixel_shuffle pixel_unshuffle", tensor(2, 4, 4, 6), 2)
    floats("im2col", tensor(2, 2, 5, 6), [2, 3], [1, 1], [1, 0], [2, 1])
    floats("col2im", tensor(2, 8, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1])
    for count in (1, 2, 3):
        common(f"reflection_pad{count}d replication_pad{count}d", tensor(2, 2, *[4] * count), [2, 1] * count)


def _indexing() -> None:
    rows, distinct, spots = indices(6, 8), fixed([4, 0, 2]), indices(9, 6, 7)
    apart = changed(typed(tame(MATRIX), torch.float32), lambda x: x.argsort(1)[:, :4])
    common("embedding", MATRIX, indices(6, 2, 5))
    floats("embedding", MATRIX, rows, 2, True)
    call("gather", MATRIX, 1, spots)
    common("gather", MATRIX, 1, indices(9, 3, 2))
    call("index_select", MATRIX, 0, rows)
    call("index.Tensor", MATRIX, [indices(6, 8, low=-6)])
    common("index.Tensor", CUBE, [indices(3, 2, 1), None, indices(5, 4, low=-5)])
    common("index.Tensor", CUBE, [None, fixed([True, False, True, True])])
    call("index_add", MATRIX, 0, rows, tensor(8, 9))
    common("index_add", MATRIX, 1, rows, tensor(6, 8), alpha=2)
    common("index_copy", MATRIX, 0, distinct, tensor(3, 9))
    common("index_fill.int_Scalar", MATRIX, 1, fixed([-1, 2]), 1)
    common("index_fill.int_Tensor", MATRIX, 0, distinct, SCALAR)
    call("index_put", MATRIX, [distinct], VECTOR)
    call("index_put", MATRIX, [rows], tensor(8, 9), True)
    common("index_put", MATRIX, [MASK], SCALAR)
    call("scatter.src", MATRIX, 1, apart, MATRIX)
    common("scatter.value", MATRIX, 1, spots, 1)
    call("scatter_add", MATRIX, 1, spots, MATRIX)
    common("scatter.reduce", MATRIX, 1, spots, MATRIX, reduce="add")
    common("scatter.value_reduce", MATRIX, 1, spots, 2, reduce="multiply")
    for reduction in ("sum", "prod", "mean", "amax", "amin"):
        for with_self in (True, False):
            common("scatter_reduce.two", MATRIX, 1, spots, MATRIX, reduction, include_self=with_self)
            common("index_reduce", MATRIX, 0, rows, tensor(8, 9), reduction, include_self=with_self)
    common("masked_scatter", MATRIX, MASK, WIDE)
    common("masked_select", MATRIX, MASK)
    call("nonzero", MATRIX)
    common("take", MATRIX, indices(54, 2, 3, low=-54))
    common("put", MATRIX, fixed([-1, 7, 20]), tensor(3))
    common("put", MATRIX, rows, tensor(8), True)
    floats("max_unpool2d", tensor(1, 2, 2), fixed([[[0, 3], [9, 14]]]), [4, 4])
    floats("max_unpool3d", tensor(1, 1, 2, 2), fixed([[[[0, 3], [9, 30]]]]), [2, 4, 4], [2, 2, 2], [0, 0, 0])
    floats("repeat_interleave.Tensor", indices(4, 6))
    floats("bincount", rows)
    floats("bincount", rows, tensor(8), 9)
    call("_unique2", changed(MATRIX, torch.nan_to_num), True, True, True, over=COMMON[:2])


def _linear_algebra() -> None:
    call("mm", MATRIX, tensor(9, 4))
    floats("mm", EMPTY, tensor(0, 2))
    call("bmm", CUBE, tensor(3, 5, 2))
    call("mv", MATRIX, VECTOR)
    call("dot vdot", VECTOR, VECTOR)
    for options in ({}, {"beta": 0, "alpha": 2}):
        common("addmm", tensor(4), MATRIX, tensor(9, 4), **options)
        common("addmv", tensor(6), MATRIX, VECTOR, **options)
        common("addr", MATRIX, tensor(6), VECTOR, **options)
        common("addbmm baddbmm", tensor(4, 2), CUBE, tensor(3, 5, 2), **options)
    common("linalg_cross", tensor(4, 3), tensor(4, 3))
    floats("_trilinear", tensor(4, 2), tensor(5, 2, 3), tensor(4, 3), [1, 3], [0], [1, 2], [2, 3])
    floats("_euclidean_dist", MATRIX, tensor(4, 9))
    for order in (1.0, 2.0):
        floats("_cdist_forward", MATRIX, tensor(4, 9), order, None)
        floats("_pdist_forward", MATRIX, order)
    floats("_fft_r2c", MATRIX, [1], 0, True)
    call("_fft_c2c", MATRIX, [1], 0, True, over=COMPLEX)
    call("_fft_c2r", MATRIX, [1], 0, 16, over=COMPLEX)
    # LAPACK promises nothing about values that are not finite.
    right = tame(tensor(3, 3))
    square = changed(right, lambda x: x @ x.T + torch.eye(3))
    lower, pivots = changed(square, torch.tril), changed(fixed([1, 2, 3]), torch.Tensor.int)
    floats(
        """_linalg_det _linalg_eigh _linalg_slogdet _linalg_svd linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex
        linalg_matrix_exp linalg_pinv.atol_rtol_tensor linalg_qr""",
        square,
    )
    floats("linalg_eig", square)
    shape = changed(right, lambda x: x.abs() + 0.5)
    floats("_standard_gamma_grad", shape, shape)
    floats("_dirichlet_grad", changed(right, torch.sigmoid), shape, changed(shape, lambda x: x + 9))
    floats("_linalg_solve_ex", square, right)
    floats("cholesky_inverse", lower)
    floats("cholesky_solve", right, lower)
    floats("linalg_householder_product", right, tame(tensor(3)))
    floats("linalg_lu_solve", square, pivots, right)
    floats("linalg_solve_triangular", lower, right, upper=False)
    floats("lu_unpack", square, pivots)


def _layers() -> None:
    image, volume, channels = tensor(2, 4, 6, 6), tensor(2, 2, 4, 4, 4), tame(tensor(4))
    for stride, groups in ((1, 1), (2, 2)):
        weight = tame(tensor(4, 4 // groups, 3, 3))
        for transposed in (False, True):
            floats("convolution", image, weight, channels, [stride] * 2, [1, 1], [1, 1], transposed, [0, 0], groups)
    floats("convolution", tensor(2, 1, 30), tame(tensor(4, 1, 3)), channels, [1], [0], [2], False, [0], 1)
    for count, x in ((2, image), (3, volume)):
        pools = f"avg_pool{count}d max_pool{count}d_with_indices"
        floats(pools, x, [2] * count)
        floats(pools, x, [3] * count, [2] * count, [1] * count)
        floats(pools, x, [3] * count, [2] * count, [0] * count, ceil_mode=True)
        for length in (2, 5):
            floats(f"_adaptive_avg_pool{count}d adaptive_max_pool{count}d", x, [length] * count)
        points = changed(tame(tensor(2, *[3] * count, count)), lambda x: x * 0.7)
        for mode, padding in ((0, 0), (1, 1), (0, 2)):
            floats(f"grid_sampler_{count}d", x, points, mode, padding, False)
    call("max_pool2d_with_indices", image, [2, 2], over=COMMON[1:3])
    floats("affine_grid_generator", tensor(2, 2, 3), [2, 1, 3, 4], False)
    variance = changed(channels, lambda x: x.abs() + 0.5)
    floats("_native_batch_norm_legit.no_stats", image, channels, channels, True, 0.1, 1e-5)
    floats("_native_batch_norm_legit_functional", image, channels, channels, channels, variance, True, 0.1, 1e-5)
    floats("_native_batch_norm_legit_no_training", image, channels, channels, channels, variance, 0.1, 1e-5)
    floats("native_group_norm", image, channels, channels, 2, 4, 36, 2, 1e-5)
    floats("native_layer_norm", MATRIX, [9], tame(VECTOR), tame(VECTOR), 1e-5)
    floats("native_layer_norm", CUBE, [4, 5], None, None, 1e-5)
    floats("_weight_norm_interface", MATRIX, tame(tensor(6, 1)), 0)
    for count, x, linear in ((1, CUBE, "linear"), (2, image, "bilinear"), (3, volume, "trilinear")):
        for lengths in ([7] * count, [3] * count):
            floats(f"upsample_nearest{count}d _upsample_nearest_exact{count}d", x, lengths)
        for corners in (False, True):
            floats(f"upsample_{linear}{count}d", x, [7] * count, corners)
    floats("upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa", image, [4, 9], False)


def _losses() -> None:
    chances, weights = changed(MATRIX, lambda x: x.nan_to_num().clamp(0, 1)), changed(tame(VECTOR), torch.abs)
    labels, signs = fixed([2, 0, 8, 2, 5, 1]), changed(tame(MATRIX), torch.sign)
    for reduction in (0, 1, 2):
        floats("binary_cross_entropy", chances, chances, None, reduction)
        floats("binary_cross_entropy_with_logits", MATRIX, chances, None, None, reduction)
        floats("huber_loss mse_loss smooth_l1_loss", MATRIX, MATRIX, reduction)
        floats("soft_margin_loss", MATRIX, signs, reduction)
        floats("soft_margin_loss_backward", tame(SCALAR if reduction else MATRIX), MATRIX, signs, reduction)
        floats("multi_margin_loss", MATRIX, labels, 1, 1, None, reduction)
        for weight in (None, weights):
            floats("nll_loss_forward", MATRIX, labels, weight, reduction, 2)
            floats("nll_loss2d_forward", tensor(2, 9, 2, 3), indices(9, 2, 2, 3), weight, reduction, 2)
    floats("nll_loss_forward", MATRIX, fixed([2] * 6), None, 1, 2)
    floats("binary_cross_entropy_with_logits", MATRIX, chances, weights, weights)


for _group in (_pointwise, _activations, _reductions, _shapes, _indexing, _linear_algebra, _layers, _losses):
    _group()
