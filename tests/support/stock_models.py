"""Tiny models of each family that `convert` knows, and ways to see what a model runs."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ltmatmul as lt
from tests.support.oracle import assert_accurate

WIDTH, HIDDEN, VOCABULARY = 32, 64, 99
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
}
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}


def with_biases(model):
    """Transformers starts biases at zero, where a lost one would not show."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.2)
    return model.eval()


def gpt2(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
    config = transformers.GPT2Config(**sizes | NO_SPECIAL_TOKENS | options)
    return with_biases(transformers.GPT2LMHeadModel(config))


def bert(**options):
    transformers = pytest.importorskip("transformers")
    return with_biases(transformers.BertForMaskedLM(transformers.BertConfig(**SIZES | options)))


def llama(family="llama", **options):
    transformers = pytest.importorskip("transformers")
    heads = {"num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        family, **SIZES | heads | NO_SPECIAL_TOKENS | options
    )
    return with_biases(transformers.AutoModelForCausalLM.from_config(config))


def vit(**options):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": WIDTH, "depth": 1, "num_heads": 2}
    return with_biases(timm.models.VisionTransformer(num_classes=10, **sizes | options))


def sequential(*between):
    between = between or (nn.GELU(),)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), *between, nn.Linear(HIDDEN, WIDTH))


def module_of(forward, **attributes):
    module = type("Block", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def block_of(forward, **attributes):
    """A module with names that tell nothing, whose `a` and `b` widen and whose `c` narrows."""
    block = {"a": nn.Linear(WIDTH, HIDDEN), "b": nn.Linear(WIDTH, HIDDEN)}
    block |= {"c": nn.Linear(HIDDEN, WIDTH), "narrow": nn.Linear(WIDTH, 1)}
    block |= {"norm": nn.LayerNorm(WIDTH), "drop": nn.Dropout(0.0), "act": nn.GELU()}
    block |= {"function": F.silu, "flag": True, "scale": 0.5}
    return module_of(forward, **block | attributes)


FAMILIES = {"gpt2": gpt2, "bert": bert, "llama": llama, "vit": vit, "sequential": sequential}


def everything(module, name):
    return True


each_family = pytest.mark.parametrize("make", FAMILIES.values(), ids=FAMILIES)
each_transformer = pytest.mark.parametrize("make", [gpt2, bert, llama])
ALL_FP8 = {"fp8": "row", "filter": everything}
with_and_without_fp8 = pytest.mark.parametrize("options", [{}, ALL_FP8], ids=["plain", "fp8"])


def input_for(model, length=12):
    parameter = next(model.parameters())
    if hasattr(model, "get_input_embeddings"):
        return torch.randint(VOCABULARY, (3, length), device=parameter.device)
    shape = (length, 3, 8, 8) if hasattr(model, "patch_embed") else (3, length, WIDTH)
    return torch.randn(shape).to(parameter)


def output_of(model, input):
    out = model(input)
    return out if isinstance(out, torch.Tensor) else out[0]


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def ops_run(model, input=None):
    """How often a forward calls each op. Inference mode shows them whole, above their autograd."""
    input = input_for(model) if input is None else input
    with torch.inference_mode(), _Counter() as counter:
        model(input)
    return counter.counts


def blocks_run(model, input=None):
    counts = ops_run(model, input)
    return counts["lt_mlp"] + counts["lt_gated_mlp"] + counts["lt_packed_gated_mlp"]


def records(model):
    return {record.name: record for record in lt.report(model)}


def fingerprint(model):
    """All that conversion could change."""
    return [
        (name, module, type(module), {key: id(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]


def results(model, input):
    """The output, and the gradients as one vector. Dropouts draw the same masks on each call."""
    torch.manual_seed(1)
    out = output_of(model, input)
    weights = torch.linspace(0, 40, out.numel()).cos().bfloat16().view(out.shape).to(out)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(out, trained, weights, materialize_grads=True)
    return out.detach(), torch.cat([grad.flatten() for grad in grads])


def assert_same_function(model, stock, input=None):
    """For float32 models: the same outputs and gradients, up to the order of sums."""
    input = input_for(stock) if input is None else input
    for actual, expected in zip(results(model, input), results(stock, input), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5 * expected.abs().max())


def assert_as_accurate(model, stock):
    """The project's accuracy rule, on the output and the gradients of a whole model."""
    input = input_for(stock)
    exact = results(copy.deepcopy(stock).double(), input.double() if input.dim() > 2 else input)
    for triple in zip(results(model, input), results(stock, input), exact, strict=True):
        assert_accurate(*triple, terms=4 * HIDDEN)


def converted_copy(stock, **options):
    return lt.convert(copy.deepcopy(stock), **options)


def traced(model, *, rewrite, **options):
    """`model` under Dynamo, with or without the pass of `compile_options`, and its graphs."""
    graphs = []

    def backend(module, inputs):
        if rewrite:
            lt.compile_options()["pre_grad_custom_pass"](module.graph)
            module.recompile()
        graphs.append(module)
        return module

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options), graphs


def ops_in(module):
    """Our ops in a graph, each as its name and its activation."""
    return [
        f"{node.target.__name__.split('.')[0].removeprefix('lt_')} {argument}"
        for node in module.graph.nodes
        if getattr(node.target, "namespace", None) == "torch_ltmatmul"
        for argument in (*node.args, node.kwargs.get("activation"))
        if isinstance(argument, str)
    ]


def assert_treated_alike(stock, expected, input=None, **options):
    """The rewrite and `convert` both give these ops and stock's values. Returns their graphs."""
    found = []
    for model, rewrite in ((stock, True), (converted_copy(stock), False)):
        compiled, graphs = traced(model, rewrite=rewrite, **options)
        assert_same_function(compiled, stock, input)
        assert [*map(ops_in, graphs)] == [expected], "rewritten" if rewrite else "converted"
        found += graphs
    return found
