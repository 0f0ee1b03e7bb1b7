"""A call that changes a model changes all of it or none, whatever cuts it short."""

import copy
import itertools
import sys
from linecache import getline

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import contents, two_layers, unchanged

pytest.importorskip("safetensors")


def state(model):
    return [(type(m), set(vars(m)), set(m._buffers)) for m in model.modules()], contents(model)


def interrupt(call, model, line):
    """Whether Ctrl-C could be pressed at that line, counted from where changes begin."""
    lines, started = itertools.count(), [False]

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("torch_ltmatmul"):
            return None
        started.append(frame.f_code.co_name == "all_or_nothing" or started[-1])
        # A tracer can raise just before a builtin's __exit__, where Python takes no signal.
        is_gap = "with without_subclasses" in getline(frame.f_code.co_filename, frame.f_lineno)
        if started[-1] and event == "line" and not is_gap and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call(model)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("name", ["quantize", "dequantize", "load"])
def test_an_interrupt_at_any_line(name, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.get_objects", list)  # its scan would be most of this test's time
    make = lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))  # noqa: E731
    lt.save_fp8_checkpoint(lt.quantize_weights(make()), tmp_path)
    first, call = {
        "quantize": (make(), lt.quantize_weights),
        "dequantize": (lt.quantize_weights(make()), lt.dequantize_weights),
        "load": (make(), lambda model: lt.load_fp8_checkpoint(model, tmp_path)),
    }[name]
    ends, seen = [state(first), state(call(copy.deepcopy(first)))], []
    for line in itertools.count():
        model = copy.deepcopy(first)
        if not interrupt(call, model, line):
            break
        assert state(model) in ends, line
        seen.append(ends.index(state(model)))
    assert seen.count(0) > 50
    assert torch._C._is_torch_function_enabled()  # or no guard would work from here on


@pytest.mark.parametrize("name", ["input_scale", "weight_scale", "scaling"])
@pytest.mark.parametrize("add", [setattr, nn.Module.register_buffer, nn.Module.register_parameter])
def test_a_layers_own_attribute_is_never_overwritten(name, add):
    model = two_layers()
    add(
        model[2],
        name,
        nn.Parameter(torch.ones(1)) if "parameter" in add.__name__ else torch.ones(1),
    )
    with unchanged(model), pytest.raises(ValueError, match=f"2 has its own {name}"):
        lt.quantize_weights(model)


def test_nor_is_it_by_a_load(tmp_path):
    lt.save_fp8_checkpoint(lt.quantize_weights(two_layers()), tmp_path)
    model = two_layers()
    model[2].input_scale = 2.0
    with unchanged(model), pytest.raises(ValueError, match="2 has its own input_scale"):
        lt.load_fp8_checkpoint(model, tmp_path)
