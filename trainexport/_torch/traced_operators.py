"""The private ATen operators that a trace may hold and a stored graph may not, by what they mean."""

import torch

# Each name stands for all of an operator's overloads.
COPIES = ("_lazy_clone",)
RESHAPES = ("_unsafe_view", "_reshape_alias")
ZEROS = ("_efficientzerotensor",)
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
CONJUGATE = "aten._conj.default"

# Each takes the same arguments, and gives the same values, as an operator that can be stored.
STORED_AS = {
    CONJUGATE: "aten._conj_physical.default",
    "aten._neg_view.default": "aten.neg.default",
    "aten._unsafe_index.Tensor": "aten.index.Tensor",
    "aten._unsafe_index_put.default": "aten.index_put.default",
}

unsafe_view = torch.ops.aten._unsafe_view.default
check_linalg_errors = torch.ops.aten._linalg_check_errors.default
GROUPED_PRODUCT = "aten._grouped_mm.default"
PACKING = (torch._pack_padded_sequence, torch.ops.aten._pack_padded_sequence.default)
PADDING = (torch._pad_packed_sequence, torch.ops.aten._pad_packed_sequence.default)
older_unique = torch.ops.aten._unique.default
GAMMA_DRAW, DIRICHLET_DRAW = "_standard_gamma", "_sample_dirichlet"
