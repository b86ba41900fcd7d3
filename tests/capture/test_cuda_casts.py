"""Our casts in a CUDA autocast region, beside torch's header and beside torch's own kernels on fake CUDA tensors."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from trainexport._torch.cuda_casts import OPERATORS
from trainexport.capture.cuda.uses import CudaUses, recorded_in

HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
POLICIES = {
    "LOWER_PRECISION_FP": "lower",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32 by default",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32 by default",
    "PROMOTE": "widest",
}


def test_every_operator_of_the_header_is_listed_under_its_policy():
    lists = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)(.*)", HEADER.read_text().replace("\\\n", " ")))
    lists.pop("DEPRECATED_AUTOCAST_BACKENDS", None)
    assert lists.keys() == POLICIES.keys()
    for title, text in lists.items():
        names = re.findall(r'"([\w.]+)"', text) or [n.replace(", ", ".") for n in re.findall(r"_\(([\w, ]+)\)", text)]
        assert names
        assert set(names) <= set(OPERATORS[POLICIES[title]].split())


CALLS = {
    "exp": lambda low, full: low.exp(),
    "pow": lambda low, full: 2**low,
    "softmax": lambda low, full: low.softmax(-1),
    "softmax with a dtype": lambda low, full: low.softmax(-1, dtype=low.dtype),
    "sum": lambda low, full: low.sum(),
    "sum of integers": lambda low, full: low.long().sum(0),
    "float64": lambda low, full: low.double().log(),
    "mean": lambda low, full: low.mean(),
    "norm": lambda low, full: low.norm(dim=1),
    "layer_norm": lambda low, full: F.layer_norm(low, (4,)),
    "group_norm": lambda low, full: F.group_norm(low, 2),
    "mv": lambda low, full: full.mv(full.sum(0)),
    "einsum": lambda low, full: torch.einsum("ij,ij->ij", full, full),
    "narrow addcmul": lambda low, full: low.addcmul(low, low),
    "mixed dot": lambda low, full: low.flatten().dot(full.flatten()),
    "upsampling": lambda low, full: F.interpolate(low.view(1, 1, 4, 4), scale_factor=2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_a_result_has_the_dtype_that_it_has_on_cuda(name, dtype):
    def result(device):
        low, full = torch.ones(4, 4, dtype=dtype, device=device), torch.ones(4, 4, device=device)
        region = torch.autocast("cuda", dtype=dtype) if device == "cpu" else forced
        with region:
            return CALLS[name](low, full).dtype

    forced = torch.autocast("cuda", dtype=dtype, enabled=False)
    forced._enabled = True
    with FakeTensorMode():
        expected = result("cuda")
    with recorded_in(CudaUses()):
        assert result("cpu") is expected
