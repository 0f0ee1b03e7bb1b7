"""Private PyTorch names stay in one module, and the loss of one costs only its feature."""

import ast
import multiprocessing
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import without_name

PACKAGE = Path(__file__).parents[2] / "torch_ltmatmul"
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.name != "_torch_private.py"
}
PRIVATE = re.compile(r"(?<![\w/])_[A-Za-z]\w*")
EXEMPT = {
    *("_parameters", "_buffers", "_modules", "_apply", "_load_from_state_dict"),  # nn.Module's
    "_save_to_state_dict",
    *("_keys_to_ignore_on_load_unexpected", "_get_dtype_plan", "_weight_conversions"),
    "_hf_peft_config_loaded",  # with the three above, transformers'
    *("_apply_gate", "_experts_implementation"),  # of transformers' experts interface
    "_move_adapter_to_device_of_base_layer",  # of PEFT's adapters on parameters
    *("_bias", "_proj", "_proj_scale", "_scale_inv", "_activation_scale"),  # ends of tensors' names
    *("_replace", "_asdict", "_fields", "_make"),  # NamedTuple's
    *("_init_weights", "_hf_hook", "_old_forward"),  # transformers' and accelerate's
    "_cast_input_dtype",  # PEFT's
}


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Assign):
            yield from map(ast.unparse, node.targets)


def used_names(tree):
    """In imports from outside, attributes, and strings that could reach `getattr` or a dict."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            yield ast.unparse(node)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node) if ast.unparse(node).startswith("torch._") else node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            yield str(node.value)


# A name that a module has too is PyTorch's, even where the package assigns to it.
OURS = {name for tree in TREES.values() for name in defined_names(tree)} - set(dir(nn.Module()))


def private_names(tree):
    return [
        text
        for text in used_names(tree)
        for name in PRIVATE.findall(text)
        if "torch._" in text
        or not (
            name in OURS | EXEMPT
            or name.startswith("_lt_")
            or hasattr(torch.ops.torch_ltmatmul, name)
            or text in ("_Plan", "_C.so", "_built_for.txt", "_scale")
            or (PACKAGE / text).is_file()
        )
    ]


def test_no_other_module_uses_a_private_name():
    assert {path: names for path, tree in TREES.items() if (names := private_names(tree))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch._subclasses import FakeTensor",
        "from torch.nn.modules.module import _global_forward_hooks",
        "torch._library.anything",
        "ops.lt_linear.default._op",
        "module._forward_hooks = {}",
        "vars(module)['_backward_hooks']",
        "getattr(torch.compiler, '_is_exporting_flag')",
        "sys.modules.get('torch._inductor.virtualized')",
    ],
)
def test_the_search_finds(line):
    assert private_names(ast.parse(line))


def test_each_name_that_is_looked_up_has_a_case():
    source = (PACKAGE / "_torch_private.py").read_text()
    names = set(re.findall(r'"[\w.{}]+:(?:[\w.]*\.)?(\w+)"', source)) - {"attribute"}
    assert len(names) > 10
    assert names <= {re.split("[:.]", path)[-1] for path in without_name.CASES}


@pytest.mark.parametrize("path", without_name.CASES)
def test_a_lost_name_costs_only_its_feature(path, tmp_path):
    context = multiprocessing.get_context("forkserver")  # so that PyTorch is imported once
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo", "pytest"])
    process = context.Process(target=without_name.run, args=(path, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 0  # the traceback is in the captured output
