"""A bad argument raises at once and shows the offending values, and the next call works."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import assert_equal

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64

# Each case: the arguments that replace good ones, and what the message must show. A tuple is the
# shape of a bfloat16 tensor, and a dtype recasts the good argument.
LINEAR = {"input": (5, 24), "weight": (13, 24), "bias": (13,), "residual": (5, 13)}
BAD_LINEAR = {
    "inner sizes": ({"weight": (13, 31)}, ["24", "31"]),
    "bias size": ({"bias": (17,)}, ["13", "17"]),
    "residual size": ({"residual": (5, 17)}, ["13", "17"]),
    "residual larger than the output": ({"residual": (19, 5, 13)}, ["19"]),
    "scalar input": ({"input": ()}, []),
    "weight with three dimensions": ({"weight": (19, 13, 24)}, ["3"]),
    "weight dtype": ({"weight": FP64}, ["bfloat16", "float64"]),
    "bias dtype": ({"bias": FP32}, ["bfloat16", "float32"]),
    "residual dtype": ({"residual": FP32}, ["bfloat16", "float32"]),
    "activation": ({"activation": "swish"}, ["swish", "gelu_tanh"]),
    "activation in capitals": ({"activation": "ReLU"}, ["ReLU"]),
}

MATMUL = {"a": (3, 5, 24), "b": (3, 24, 13)}
BAD_MATMUL = {
    "inner sizes": ({"b": (3, 31, 13)}, ["24", "31"]),
    "batch sizes": ({"a": (17, 5, 24), "b": (19, 24, 13)}, ["17", "19"]),
    "vector": ({"a": (24,)}, ["24"]),
    "dtypes": ({"b": FP32}, ["bfloat16", "float32"]),
    "epilogue": ({"epilogue": "silu_bias"}, ["silu_bias", "dgelu_bgrad"]),
    "missing bias": ({"epilogue": "relu_bias"}, ["relu_bias"]),
    "unused bias": ({"epilogue": "relu", "bias": (13,)}, ["relu", "bias"]),
    "bias size": ({"epilogue": "bias", "bias": (17,)}, ["13", "17"]),
    "bias batch": ({"epilogue": "bias", "bias": (19, 13)}, ["19"]),
    "missing aux": ({"epilogue": "dgelu"}, ["dgelu", "aux"]),
    "unused aux": ({"epilogue": "gelu_aux", "aux": (3, 5, 13)}, ["gelu_aux"]),
    "aux size": ({"epilogue": "dgelu", "aux": (3, 5, 17)}, ["13", "17"]),
    "mask dtype": ({"epilogue": "drelu", "aux": (3, 5, 16)}, ["bfloat16"]),
    "c size": ({"c": (3, 5, 17)}, ["13", "17"]),
    "out_dtype": ({"out_dtype": FP64}, ["float64"]),
}


def build(good, changes, device):
    def argument(name, value):
        if isinstance(value, torch.dtype) and name in good:
            return torch.ones(good[name], dtype=value, device=device)
        return torch.ones(value, dtype=BF16, device=device) if isinstance(value, tuple) else value

    return {name: argument(name, value) for name, value in {**good, **changes}.items()}


def assert_refused(fn, arguments, shown):
    with pytest.raises((RuntimeError, ValueError)) as error:
        fn(**arguments)
    message = str(error.value).split("Exception raised from")[0]
    assert all(value in message for value in shown), message
    assert "INTERNAL ASSERT" not in message


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param


@pytest.mark.parametrize("case", BAD_LINEAR)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_bad_arguments_of_linear(any_device, case, training):
    changes, shown = BAD_LINEAR[case]
    arguments = build(LINEAR, changes, any_device)
    arguments["weight"].requires_grad_(training)
    assert_refused(lt.linear, arguments, shown)
    out = lt.linear(**build(LINEAR, {}, any_device))
    assert_equal(out, torch.full((5, 13), 26, dtype=BF16, device=any_device))


@pytest.mark.parametrize("case", BAD_MATMUL)
def test_bad_arguments_of_matmul_epilogue(any_device, case):
    changes, shown = BAD_MATMUL[case]
    assert_refused(lt.matmul_epilogue, build(MATMUL, changes, any_device), shown)
    out = lt.matmul_epilogue(**build(MATMUL, {}, any_device)).out
    assert_equal(out, torch.full((3, 5, 13), 24, dtype=BF16, device=any_device))


def test_a_mask_that_is_too_short(any_device):
    mask = torch.zeros(3, 5, 2, dtype=torch.uint8, device=any_device)
    arguments = build(MATMUL, {"epilogue": "drelu", "aux": mask}, any_device)
    assert_refused(lt.matmul_epilogue, arguments, ["16", "2"])


def test_empty_operands_are_checked_too(any_device):
    changes = {"input": (0, 24), "weight": (13, 31), "residual": None}
    assert_refused(lt.linear, build(LINEAR, changes, any_device), ["24", "31"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", LINEAR)
def test_one_operand_of_linear_on_the_cpu(name):
    arguments = build(LINEAR, {}, "cuda")
    assert_refused(lt.linear, {**arguments, name: arguments[name].cpu()}, ["cpu", "cuda"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a", "b", "bias", "aux", "c"])
def test_one_operand_of_matmul_epilogue_on_the_cpu(name):
    extra = {"epilogue": "bias", "bias": (13,)}
    extra = {"epilogue": "dgelu", "aux": (3, 5, 13)} if name == "aux" else extra
    arguments = build(MATMUL, {**extra, "c": (3, 5, 13)}, "cuda")
    assert_refused(lt.matmul_epilogue, {**arguments, name: arguments[name].cpu()}, ["cpu", "cuda"])


@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_one_operand_left_on_the_meta_device(device, name):
    arguments = build(LINEAR, {}, device)
    assert_refused(lt.linear, {**arguments, name: arguments[name].to("meta")}, ["meta", device])


def test_an_unknown_activation_in_a_module():
    with pytest.raises(ValueError, match="swish"):
        lt.LinearActivation(4, 4, "swish")


def test_an_unknown_route():
    with pytest.raises(ValueError, match="fastest"), lt.force_route("fused", "fastest"):
        pass


def test_a_negative_capacity_changes_nothing():
    before = lt.cache_info().maxsize
    assert_refused(lt.set_cache_capacity, {"n": -3}, ["-3"])
    assert lt.cache_info().maxsize == before
