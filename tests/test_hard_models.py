import pytest
from fake_cuda import run_on_fake_cuda

from cases.hard_models import CASES
from cases.survey import ROUTES, documented, outcome

DOCUMENTED = documented()
REFUSED = {
    "python_random": "hard_models.py",
    "embedding_sparse": "sparse=False",
    "input_int_varies": "as a tensor",
}
# Their own forward passes need a value on the host.
SYNCHRONISING = {"mask_rows", "item_scale", "ctc"}
# torch.export erases these and leaves no sign in the program or in the `forward` methods that it names.
TRACELESS = {"hook_parameter", "hook_post_accumulate", "hook_module_backward", "python_random"}
TRACELESS |= {"hook_tensor", "inference_mode_region", "buffer_data_assign", "python_counter", "dyn_branch"}


@pytest.mark.parametrize("name", CASES)
def test_module_matches_eager_or_is_refused(name, out):
    found = outcome(name, "module", out)
    if name in REFUSED:
        assert found.verdict.startswith("refused") and REFUSED[name] in found.detail, found
        return
    assert found.verdict == "matches", found
    assert run_on_fake_cuda(out).synchronisations <= 1 or name in SYNCHRONISING


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_program_is_never_silently_wrong_where_there_is_a_sign(name, out):
    found = outcome(name, "program", out)
    assert found.verdict != "WRONG" or name in TRACELESS, found
    assert found.verdict == "matches" or DOCUMENTED[name]["program"] != "matches", found


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_program_with_a_reference_is_never_wrong(name, out):
    found = outcome(name, "reference", out)
    assert found.verdict in ("matches", "refused", "refused a batch", "not exported"), found
    assert found.verdict == "matches" or DOCUMENTED[name]["reference"] != "matches", found


def test_how_many_match_by_each_route():
    """The tests of each route hold every model that the manual lists as matching to that."""
    assert DOCUMENTED.keys() == CASES.keys()
    counts = {route: sum(row[route] == "matches" for row in DOCUMENTED.values()) for route in ROUTES}
    assert counts == {"module": 73, "program": 53, "reference": 53, "onnx": 73}
    assert {name for name, row in DOCUMENTED.items() if row["module"] != "matches"} == REFUSED.keys()


@pytest.mark.parametrize("name", ["fn_straight_through", "fn_reversal"])
def test_what_export_erased_draws_a_warning_and_with_a_reference_a_refusal(name, out):
    assert outcome(name, "program", out).verdict == "warned"
    found = outcome(name, "reference", out)
    assert found.verdict == "refused" and "the gradient of 'first." in found.detail
