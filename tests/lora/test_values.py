"""Adapted layers and blocks give PEFT's values, on every base, at any rank and size."""

import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.lora import (
    BF16,
    BLOCKS,
    FP16,
    FP32,
    KINDS,
    Case,
    check_case,
    make_case,
    results,
)
from tests.support.oracle import DTYPES, SMOOTH, assert_equal, name_of, offset_copy

each_kind = pytest.mark.parametrize("kind", KINDS)
each_block = pytest.mark.parametrize("kind", BLOCKS)
# Up to rank 32, a 16-bit block's adapters go into the activation's pass.
each_route = pytest.mark.parametrize("rank", [8, 72])


@each_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_each_dtype(device, kind, dtype, dropout):
    check_case(make_case(kind, device, dtype, residual=True, dropout=dropout))


@each_kind
@pytest.mark.parametrize("rank", [1, 3, 4, 16, 17, 32, 33, 64, 128])
def test_any_rank(device, kind, rank):
    check_case(make_case(kind, device, ranks=rank, factors=FP32, tokens=(70,)), autocast=BF16)


@each_kind
@each_route
@pytest.mark.parametrize(
    ("dtype", "factors", "autocast"),
    [(FP32, FP32, BF16), (BF16, FP32, FP16), (BF16, BF16, BF16), (BF16, FP16, BF16)],
    ids=name_of,
)
def test_autocast_gives_stock_dtypes(device, kind, rank, dtype, factors, autocast):
    case = make_case(kind, device, dtype, factors=factors, ranks=rank, residual=True, dropout=0.1)
    check_case(case, autocast=autocast)


@each_kind
@pytest.mark.parametrize(("dtype", "factors"), [(BF16, FP32), (FP16, FP32), (FP32, BF16)])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_without_autocast_an_adapter_runs_in_its_own_dtype(device, kind, dtype, factors, dropout):
    case = make_case(kind, device, dtype, factors=factors, residual=True, dropout=dropout)
    # In a block, the factors' gradients also pass through the 16-bit hidden layer.
    is_coarse = factors == BF16 or kind != "linear"
    check_case(
        case, eps=torch.finfo(dtype if factors == FP32 else factors).eps if is_coarse else None
    )


@each_block
@pytest.mark.parametrize("activation", SMOOTH)
@each_route
def test_each_activation(device, kind, activation, rank):
    check_case(make_case(kind, device, ranks=rank, activation=activation, gate_first=False))


@each_block
def test_relu(device, kind):
    """Whole numbers, so that no rounding moves a value across the kink."""
    case = make_case(kind, device, FP16, tokens=(9,), k=8, hidden=8, ranks=2, alpha=1.0)
    whole = {name: torch.randint_like(t, -1, 2) for name, t in case.tensors().items()}
    check_case(case.with_tensors(whole)._replace(activation="relu"))


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        *(("gated_mlp", r) for r in [(4, None, None), (None, 4, None), (None, None, 4)]),
        *(("gated_mlp", r) for r in [(None, 5, 9), (3, 20, None), (None,) * 3, (72, None, 4)]),
        *((kind, r) for kind in ("mlp", "packed_gated_mlp") for r in [(6, None), (None, 6)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_adapters_on_some_layers(device, kind, ranks, dropout):
    check_case(make_case(kind, device, ranks=ranks, dropout=dropout, bias=False))


@each_route
def test_each_layer_has_its_own_alpha_and_dropout(device, rank):
    options = {"ranks": (rank, 4, 12), "alpha": (2.0, -0.3, 0.5)}
    check_case(make_case("gated_mlp", device, **options))
    check_case(make_case("gated_mlp", device, dropout=(0.5, 0.0, 1.0), **options))


@each_route
@pytest.mark.parametrize(
    "trained",
    [
        ["input"],
        ["residual"],
        ["lora_a2"],
        ["lora_b2"],
        ["lora_a1"],
        ["lora_b0", "lora_a2"],
        ["bias1", "lora_a0", "input"],
        ["weight0", "weight2", "lora_b1"],
    ],
    ids="+".join,
)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_any_subset_trains(device, rank, trained, dropout):
    case = make_case("gated_mlp", device, ranks=rank, residual=True, dropout=dropout)
    check_case(case, trained=trained)


@each_kind
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "weight_only"])
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "cast"])
def test_fp8_bases(device, kind, scaling, frozen):
    case = make_case(kind, device, k=136, hidden=152, tokens=(70,), factors=FP32, residual=True)
    check_case(case.frozen(scaling) if frozen else case.with_layers(scaling=scaling), autocast=BF16)


@pytest.mark.parametrize("scaling", ["row", "block"])
@each_route
def test_a_frozen_base_with_ragged_sizes_and_dropout(device, scaling, rank):
    case = make_case("gated_mlp", device, FP32, k=21, hidden=56, ranks=rank, dropout=0.2)
    check_case(case.frozen(scaling), autocast=FP16)


def test_a_float32_base_trains_under_autocast(device):
    case = make_case("gated_mlp", device, FP32, dropout=0.2)
    check_case(case, trained=case.names(("weight", "bias", "lora")), autocast=BF16)


def test_a_static_input_scale_is_used(device):
    case = make_case("linear", device, k=32, hidden=48).frozen("tensor")
    case = case.with_layers(input_scale=torch.full((1,), 1e-3, device=device))  # it saturates
    torch.testing.assert_close(case.ours(), case.stock(), rtol=0.02, atol=0.02)
    assert (case.ours() - case.with_layers(input_scale=None).ours()).abs().max() > 0.5


def test_a_scale_alone_means_rows(device):
    case = make_case("linear", device).frozen("row")
    assert_equal(case.with_layers(scaling=None).ours(), case.ours())


@each_kind
@pytest.mark.parametrize(
    ("tokens", "k", "hidden"), [((), 8, 16), ((1,), 1, 1), ((3, 5, 7), 13, 27)]
)
def test_odd_sizes(device, kind, tokens, k, hidden):
    case = make_case(kind, device, torch.float64, tokens=tokens, k=k, hidden=hidden, dropout=0.2)
    check_case(case, eps=1e-14)


@each_kind
@pytest.mark.parametrize(
    "sizes", [{"tokens": (0,)}, {"k": 0}, {"hidden": 0}, {"ranks": 0}], ids=str
)
def test_empty_sizes(device, kind, sizes):
    check_case(make_case(kind, device, factors=FP32, dropout=0.1, **sizes), autocast=BF16)


@each_kind
@pytest.mark.parametrize("factors", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda t: offset_copy(t, 1),
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
    ],
    ids=["offset", "transposed", "strided"],
)
def test_any_layout(device, kind, factors, lay_out):
    case = make_case(kind, device, factors=factors, residual=True)
    case = case.with_tensors({name: lay_out(tensor) for name, tensor in case.tensors().items()})
    assert check_case(case, autocast=BF16)["out"].is_contiguous()


def test_a_residual_broadcasts(device):
    case = make_case("mlp", device)
    check_case(case._replace(residual=case.input[0, :1]))


@each_kind
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_stays_visible_and_in_its_row(device, kind, value):
    case = make_case(kind, device, tokens=(20,), dropout=0.5)
    case.input[3, 5] = value
    actual = results(Case.ours, case)
    assert actual["out"].isfinite().all(-1).tolist() == [row != 3 for row in range(20)]
    assert not actual["lora_a0"].isfinite().all()


@each_kind
def test_without_gradients_the_values_are_the_same(device, kind):
    case = make_case(kind, device, residual=True, dropout=0.3)
    trained = results(Case.ours, case)["out"]
    for context in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(1)
        with context():
            assert_equal(case.ours(), trained)


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize(
    ("tokens", "hidden", "rank"),
    [
        (1, 256, 16),
        (1031, 776, 16),
        (4100, 8192, 16),
        (515, 2056, 31),
        (2050, 1288, 32),
        (300, 4104, 64),
        (40, 70000, 7),
    ],
)
@pytest.mark.parametrize("dropout", [0.0, 0.05])
def test_many_tiles_and_slabs(kind, dtype, tokens, hidden, rank, dropout):
    sizes = {"tokens": (tokens,), "k": 128, "hidden": hidden, "ranks": rank}
    case = make_case(kind, "cuda", dtype, factors=FP32, dropout=dropout, **sizes)
    check_case(case, autocast=dtype)
    assert_equal(*(results(Case.ours, case, autocast=dtype) for _ in range(2)))


@pytest.mark.gpu
@each_block
def test_the_hidden_layer_runs_on_our_kernel_unless_forced_off_it(kind):
    case = make_case(kind, "cuda", dropout=0.1)

    def ours():
        return [gemm.op for gemm in lt.explain(check_case, case) if gemm.algorithm == "ours"]

    assert ours() == ["forward", "grad_input"]
    with lt.force_route("unfused"):
        assert ours() == []


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("rank", [5, 16, 72])
def test_batch_invariance(kind, rank):
    case = make_case(kind, "cuda", tokens=(700,), k=1024, hidden=2048, ranks=rank)
    with lt.batch_invariant():
        whole = results(Case.ours, case)
        for rows in (slice(0, 1), slice(5, 38), slice(300, 700)):
            part = results(Case.ours, case._replace(input=case.input[rows]))
            assert_equal([part["out"], part["input"]], [whole["out"][rows], whole["input"][rows]])
