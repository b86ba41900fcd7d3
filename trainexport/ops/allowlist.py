"""The ATen operators that a stored graph may call.

Each is functional, deterministic in its arguments, and has kernels for the CPU and for CUDA. Left out on
purpose: whatever reads memory by strides, returns uninitialised memory, draws from a generator, touches
files, skips bounds checks, or exists for one device only.
"""

_POINTWISE = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor __lshift__ __rshift__ ceil clamp clamp_max clamp_min complex
    _conj_physical copysign cos cosh deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin
    fmod frac frexp ge gt heaviside hypot i0 igamma igammac isinf isnan isneginf isposinf ldexp le lerp lgamma log log10
    log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit logit_backward lt masked_fill
    maximum minimum mul mvlgamma nan_to_num ne neg nextafter polar polygamma pow rad2deg reciprocal remainder round
    rsqrt rsub sgn sign signbit sin sinc sinh special_entr special_erfcx special_i0e special_i1 special_i1e
    special_log_ndtr special_ndtri special_xlog1py special_zeta sqrt sub tan trunc where xlogy _to_copy
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper_functional
"""
_ACTIVATIONS = """
    celu elu elu_backward gelu gelu_backward glu glu_backward hardshrink hardshrink_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish
    mish_backward _prelu_kernel _prelu_kernel_backward relu sigmoid sigmoid_backward silu silu_backward softplus
    softplus_backward softshrink softshrink_backward tanh tanh_backward threshold threshold_backward _softmax
    _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data native_dropout_backward
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin bucketize count_nonzero cummax cummin cumprod cumsum dist histc isin
    kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum norm prod renorm
    searchsorted sort std std_mean sum topk trace var var_mean _local_scalar_dense
"""
_SHAPES = """
    arange eye full linspace logspace tril_indices triu_indices block_diag cat channel_shuffle col2im constant_pad_nd
    contiguous diag_embed diagonal diagonal_backward diagonal_scatter expand flip im2col permute pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward
    reflection_pad3d reflection_pad3d_backward repeat replication_pad1d replication_pad1d_backward replication_pad2d
    replication_pad2d_backward replication_pad3d replication_pad3d_backward reshape roll rot90 select select_backward
    select_scatter slice slice_backward slice_scatter split split_with_sizes squeeze stack t transpose tril triu unbind
    unfold unfold_backward unsqueeze view.dtype view_as_complex view_as_real
"""
_INDEXING = """
    embedding embedding_dense_backward gather index index_add index_copy index_fill index_put index_reduce index_select
    masked_scatter masked_scatter_backward masked_select max_unpool2d max_unpool3d nonzero put repeat_interleave.Tensor
    scatter scatter_add scatter_reduce take _unique2 bincount
"""
_LINEAR_ALGEBRA = """
    addbmm addmm addmv addr baddbmm bmm dot mm mv vdot _trilinear _cdist_backward _cdist_forward _euclidean_dist
    _pdist_backward _pdist_forward _fft_c2c _fft_c2r _fft_r2c _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
    _linalg_svd cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_cross linalg_householder_product
    linalg_inv_ex linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular
    lu_unpack
"""
_LAYERS = """
    convolution convolution_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
    _adaptive_avg_pool3d_backward adaptive_max_pool2d adaptive_max_pool2d_backward adaptive_max_pool3d
    adaptive_max_pool3d_backward avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward max_pool2d_with_indices
    max_pool2d_with_indices_backward max_pool3d_with_indices max_pool3d_with_indices_backward affine_grid_generator
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward _weight_norm_interface
    _weight_norm_interface_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward _upsample_nearest_exact1d _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d _upsample_nearest_exact2d_backward _upsample_nearest_exact3d
    _upsample_nearest_exact3d_backward upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d
    upsample_bilinear2d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest1d
    upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d
    upsample_nearest3d_backward upsample_trilinear3d upsample_trilinear3d_backward
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss huber_loss_backward
    mse_loss mse_loss_backward multi_margin_loss multi_margin_loss_backward nll_loss2d_backward nll_loss2d_forward
    nll_loss_backward nll_loss_forward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
"""

# A name stands for all of an operator's functional overloads; NAME.OVERLOAD for one.
ALLOWED = frozenset(
    " ".join((_POINTWISE, _ACTIVATIONS, _REDUCTIONS, _SHAPES, _INDEXING, _LINEAR_ALGEBRA, _LAYERS, _LOSSES)).split()
)


def is_listed(op: str) -> bool:
    """Whether ``aten.NAME.OVERLOAD`` is on the list."""
    namespace, _, rest = op.partition(".")
    return namespace == "aten" and rest.count(".") == 1 and (rest in ALLOWED or rest.partition(".")[0] in ALLOWED)
