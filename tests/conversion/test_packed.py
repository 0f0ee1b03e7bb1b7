"""Blocks whose gate and up are the halves of one layer, in `convert` and in `compile_options`."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import relative_error
from tests.support.graphs import STOCK_GEMMS, Recorder
from tests.support.stock_models import (
    HIDDEN,
    NO_SPECIAL_TOKENS,
    SIZES,
    WIDTH,
    assert_as_accurate,
    assert_same_function,
    assert_treated_alike,
    block_of,
    blocks_run,
    converted_copy,
    everything,
    input_for,
    llama,
    module_of,
    ops_in,
    ops_run,
    records,
    results,
    traced,
    vit,
    with_biases,
)
from torch_ltmatmul.tuning import _warmup

H = HIDDEN
PACKED, PLAIN = "packed_gated_mlp", "linear none"


def modernbert():
    transformers = pytest.importorskip("transformers")
    tokens = dict.fromkeys(("pad_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.ModernBertConfig(**SIZES | NO_SPECIAL_TOKENS | tokens, mlp_bias=True)
    return with_biases(transformers.ModernBertModel(config))


def dinov2():
    """Later versions of transformers keep gate and up apart."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(**SIZES, use_swiglu_ffn=True, image_size=8, patch_size=4)
    return with_biases(transformers.Dinov2Model(config)).encoder.layer[0]


def timm_vit(name, **options):
    layer = getattr(pytest.importorskip("timm").layers, name)
    return vit(mlp_layer=layer, **options)


MODELS = {
    "phi3": (partial(llama, "phi3", pad_token_id=0, use_cache=False), "silu"),
    "glm4": (partial(llama, "glm4", pad_token_id=0, use_cache=False), "silu"),
    "modernbert": (modernbert, "gelu"),
    "dinov2": (dinov2, "silu"),
    "SwiGLUPacked": (partial(timm_vit, "SwiGLUPacked", act_layer=nn.SiLU), "silu"),
    "GluMlp": (partial(timm_vit, "GluMlp"), "gelu"),
}
each_model = pytest.mark.parametrize(("make", "activation"), MODELS.values(), ids=MODELS)


def op_of(model):
    is_apart = any(name.endswith("gate_proj") for name, _ in model.named_modules())
    return "gated_mlp" if is_apart else PACKED


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_real_models_are_fused(device, make, activation, dtype):
    stock = make().to(device, dtype)
    model = converted_copy(stock)
    (reason,) = (record.reason for record in lt.report(model) if record.status == "fused")
    assert reason.startswith(f"{op_of(stock)}(") and reason.endswith(f"with {activation}")
    assert ops_run(model)[f"lt_{op_of(stock)}"] == 1
    assert_as_accurate(model, stock)


@each_model
@pytest.mark.parametrize("fp8", ["tensor", "row", "block"])
def test_real_models_are_fused_in_fp8(device, make, activation, fp8):
    stock = make().to(device, torch.bfloat16)
    model, input = converted_copy(stock, fp8=fp8, filter=everything), input_for(stock)
    assert [record.fp8 for record in lt.report(model) if record.status == "fused"] == [fp8]
    assert (blocks_run(model), ops_run(model)["lt_linear"]) == (1, 0)
    for actual, expected in zip(results(model, input), results(stock, input), strict=True):
        assert 0.005 < relative_error(actual, expected) < 0.35  # FP8 has three bits


@each_model
def test_real_models_are_rewritten(make, activation):
    stock = make()
    compiled, graphs = traced(stock, rewrite=True, dynamic=True)
    assert_same_function(compiled, stock)
    assert ops_in(graphs[0]).count(f"{op_of(stock)} {activation}") == 1


def gating(gate, up):
    return F.silu(gate) * up


def packed_block(hidden, **attributes):
    layers = {"a": nn.Linear(WIDTH, 2 * H), "hidden": hidden}
    return block_of(lambda s, x: s.c(s.hidden(s.a(x))), **layers | attributes)


def own_width(h):
    middle = h.shape[-1] // 2
    return gating(h[..., :middle], h[..., middle:])


def in_place(h):
    gate, up = h[..., :H], h[..., H:]
    hidden = F.silu(gate)
    hidden *= up
    return hidden


SPLITS = {
    "chunk": lambda h: gating(*h.chunk(2, -1)),
    "chunk_by_keywords": lambda h: gating(*torch.chunk(h, dim=-1, chunks=2)),
    "items": lambda h: gating((parts := h.chunk(2, dim=-1))[-1], parts[0]),
    "split": lambda h: gating(*h.split(H, dim=-1)),
    "split_by_sizes": lambda h: gating(*torch.split(h, [H, H], dim=-1)),
    "split_by_width": lambda h: gating(*h.split(h.size(-1) // 2, -1)),
    "tensor_split": lambda h: gating(*h.tensor_split(2, -1)),
    "slices": lambda h: gating(h[..., :H], h[..., H:]),
    "slices_with_bounds": lambda h: gating(h[..., H : 2 * H], h[..., 0:H]),
    "slices_from_the_end": lambda h: gating(h[..., -H:], h[..., :-H]),
    "slices_by_width": own_width,
    "spelled_out": lambda h: (gate := h[..., H:]) * torch.sigmoid(gate) * h[..., :H],
    "in_place": in_place,
}


@pytest.mark.parametrize("name", SPLITS)
def test_halves_are_known_however_they_are_taken(name):
    assert_treated_alike(packed_block(SPLITS[name]), [f"{PACKED} silu"])


OTHERS = {
    "interleaved": lambda h: gating(h[..., ::2], h[..., 1::2]),
    "same_half": lambda h: gating(h[..., :H], h[..., :H]),
    "shifted": lambda h: gating(h[..., 1 : H + 1], h[..., H:]),
    "short_up": lambda h: gating(h[..., :H], h[..., H : H + 1]),
    "short_gate": lambda h: gating(h[..., :1], h[..., H:]),
    "one_row": lambda h: gating(h[..., :1, :H], h[..., H:]),
    "both_activated": lambda h: gating(h[..., :H], h[..., H:].relu()),
    "up_plus_one": lambda h: gating(h[..., :H], h[..., H:] + 1),
    "up_twice": lambda h: gating(h[..., :H], (up := h[..., H:])) * up,
    "whole_again": lambda h: gating(*h.chunk(2, -1)) * h.mean(),
    "width_again": lambda h: gating(*h.chunk(2, -1)) / h.size(-1),
    "summed": lambda h: F.silu(h[..., :H]) + h[..., H:],
    "glu": lambda h: h[..., :H] * h[..., H:].sigmoid(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_uses_of_the_output_are_not_fused(name):
    assert_treated_alike(packed_block(OTHERS[name]), [PLAIN] * 2)


def test_unequal_halves_that_broadcast_are_not_fused():
    stock = packed_block(SPLITS["chunk"], a=nn.Linear(WIDTH, 3), c=nn.Linear(2, WIDTH))
    assert_treated_alike(stock, [PLAIN] * 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_halves_of_the_tokens_are_not_fused(dim):
    stock = packed_block(lambda h: gating(*h.chunk(2, dim)), a=nn.Linear(WIDTH, H))
    assert_treated_alike(stock, [PLAIN] * 2, torch.randn(4, 6, WIDTH))


@pytest.mark.parametrize(
    "hidden", [lambda h: gating(*h.chunk(2, 2)), lambda h: gating(h[:, :, :H], h[:, :, H:])]
)
def test_only_the_rewrite_knows_which_dimension_is_the_last(hidden):
    stock = packed_block(hidden)
    compiled, graphs = traced(stock, rewrite=True)
    assert_same_function(compiled, stock)
    assert (ops_in(graphs[0]), blocks_run(converted_copy(stock))) == ([f"{PACKED} silu"], 0)


def test_a_module_may_take_the_halves_in_a_longer_stack():
    swiglu = module_of(lambda s, h: gating(*h.chunk(2, -1)))
    layers = nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2 * H), swiglu
    stock = nn.Sequential(*layers, nn.Dropout(0.5), nn.Linear(H, WIDTH)).eval()
    assert_treated_alike(stock, ["linear relu", f"{PACKED} silu"])


def test_a_residual_is_added_in_the_op():
    stock = block_of(lambda s, x: x + s.c(own_width(s.a(x))), a=nn.Linear(WIDTH, 2 * H))
    model = converted_copy(stock)
    assert (blocks_run(model), ops_run(model)["add"]) == (1, 0)
    assert_same_function(model, stock)


def glu_mlp():
    return pytest.importorskip("timm").layers.GluMlp(WIDTH, 2 * H, act_layer=nn.SiLU)


def test_a_rewritten_block_trains_in_one_compilation():
    torch.compiler.reset()
    stock, recorder = glu_mlp(), Recorder(lt.compile_options())
    compiled = torch.compile(stock, backend=recorder, fullgraph=True, dynamic=True)
    for length in (12, 21):
        assert_same_function(compiled, stock, input_for(stock, length))
    (forward,), (backward,) = recorder.forward, recorder.backward
    assert not (forward + backward).keys() & {*STOCK_GEMMS, "silu", "split", "cat"}


def test_a_changed_flag_takes_effect():
    stock = glu_mlp()
    model = pickle.loads(pickle.dumps(converted_copy(stock)))
    assert blocks_run(model) == 1
    assert_same_function(model, stock)
    model.gate_last = stock.gate_last = False
    assert records(model)[""].status == "unfused"
    assert_same_function(model, stock)
    assert blocks_run(lt.convert(model)) == 1
    assert_same_function(model, stock)


FLAG = True
BRANCHES = {
    "global": lambda s, x: s.c(own_width(s.a(x))) if FLAG else x,
    "training": lambda s, x: s.c(own_width(s.a(x))) if s.training else x,
    "comparison": lambda s, x: s.c(own_width(s.a(x))) if s.drop is not None else x,
    "absent_module": lambda s, x: s.c(own_width(s.a(s.absent(x) if s.absent else x))),
    "size": lambda s, x: s.c(own_width(s.a(x))) if x.shape else x,
}


@pytest.mark.parametrize("forward", BRANCHES.values(), ids=BRANCHES)
def test_no_other_branch_is_followed(forward):
    model = lt.convert(block_of(forward, a=nn.Linear(WIDTH, 2 * H), absent=None))
    assert records(model)[""].status == "skipped"


def test_an_adapter_on_the_packed_layer_is_added_before_the_gate():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["fc1"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, glu_mlp())
    model = converted_copy(stock)
    assert records(model)[""].reason.startswith("packed_gated_mlp(fc1 + LoRA, fc2)")
    assert_same_function(model, stock)


def test_warmup_rehearses_the_call_that_the_block_makes():
    model = lt.convert(glu_mlp())
    (call,) = _warmup._calls(model)
    assert call.options["gate_first"] is False
    assert call.tensors["gate_up_weight"] is model.fc1.weight
    assert lt.warmup(copy.deepcopy(model), 4)
