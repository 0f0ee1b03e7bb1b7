"""`torch.export`, and what follows it: decomposition, ONNX and AOTInductor."""

import io
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import torch_ltmatmul as lt
from tests.support.graphs import Recorder, assert_near, op_counts, our_ops
from tests.support.oracle import assert_equal

WIDTH, HIDDEN = 144, 40
DYNAMIC = ({0: Dim("batch"), 1: Dim("length")},)
PUBLIC = {
    "lt_linear",
    "lt_linear_fp8",
    "lt_mlp",
    "lt_gated_mlp",
    "lt_packed_gated_mlp",
    "lt_matmul_epilogue",
}


class EveryOp(nn.Module):
    """Every public op and kind of argument. Each reads the input, so that no error builds up."""

    def __init__(self, dtype):
        super().__init__()
        frozen = [nn.Sequential(nn.Linear(WIDTH, HIDDEN)) for _ in range(3)]
        self.layers = nn.ModuleList(
            [
                lt.Linear(WIDTH, HIDDEN),
                lt.MLP(WIDTH, HIDDEN),
                lt.GatedMLP(WIDTH, HIDDEN, recompute=True),
                lt.MLP(WIDTH, HIDDEN, activation="relu", fp8="tensor"),
                lt.GatedMLP(WIDTH, HIDDEN, activation="relu", fp8="row"),
                lt.Float8Linear(WIDTH, HIDDEN, scaling="block", fast_accum=False),
                *map(lt.quantize_weights, frozen, ("row", "block", "weight_only")),
            ]
        )
        self.square = lt.LinearActivation(WIDTH, WIDTH, "gelu_tanh")
        self.to(dtype)
        self.register_buffer("scale", torch.tensor([0.02]))

    def forward(self, x):
        w, b = self.square.weight, self.square.bias
        formats = {"out_dtype": x.dtype, "grad_dtype": torch.float8_e5m2}
        static = lt.linear_fp8(x, w, b, "silu", residual=x, input_scale=self.scale, **formats)
        product = lt.matmul_epilogue(
            x, w, "gelu_aux_bias", bias=b, c=x, alpha=0.5, beta=2, amax=True
        )
        layers = [layer(x) for layer in self.layers]
        down = w[:, : WIDTH // 2]
        layers += [
            lt.packed_gated_mlp(x, w, down, "relu2", gate_first=False, fp8=fp8)
            for fp8 in (None, "row")
        ]
        return *layers, self.square(x, x), static, product.out, product.aux, product.amax


def inputs(device, dtype):
    """The example, and then sizes on both sides of a block, and a single token."""
    shapes = (3, 5), (2, 70), (1, 1)
    return [torch.randn(*shape, WIDTH, device=device, dtype=dtype) for shape in shapes]


@cache
def exported(device, dtype, strict=False):
    model = EveryOp(dtype).to(device)
    example = inputs(device, dtype)[0]
    return model, export(model, (example,), dynamic_shapes=DYNAMIC, strict=strict)


def assert_stock(program):
    assert not our_ops(op_counts(program.graph_module))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_keeps_the_public_ops_through_a_file(device, strict):
    model, program = exported(device, torch.bfloat16, strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file)
    assert our_ops(op_counts(loaded.graph_module)).keys() == PUBLIC
    module = loaded.module()
    with torch.no_grad():
        for x in inputs(device, torch.bfloat16):
            assert_equal(module(x), model(x))


def test_an_exported_program_trains():
    model, program = exported("cpu", torch.bfloat16, False)
    x = inputs("cpu", torch.bfloat16)[1].requires_grad_()
    actual, expected = (
        torch.autograd.grad(sum(out.sum() for out in module(x)[:-1]), x)
        for module in (program.module(), model)
    )
    assert_equal(actual, expected)


def test_pytorchs_own_decompositions_keep_the_public_ops():
    _, program = exported("cpu", torch.bfloat16, False)
    assert our_ops(op_counts(program.run_decompositions().graph_module)).keys() == PUBLIC


def tolerance(device):
    """On a GPU, a few tokens meet a frozen weight unquantised."""
    return 0.05 if device == "cuda" else 0.005


@pytest.mark.parametrize("core", [False, True])
def test_decomposition(device, core):
    model, program = exported(device, torch.bfloat16, False)
    table = torch.export.default_decompositions() if core else {}
    table.update(lt.decompositions())
    stock = program.run_decompositions(table)
    assert_stock(stock)
    module = stock.module()
    with torch.no_grad():
        examples = inputs(device, torch.bfloat16)
        for x in (*examples, examples[0][:0]):
            assert_near(module(x), model(x), tolerance(device))


class Wrapped(nn.Module):
    def __init__(self, model, context):
        super().__init__()
        self.model, self.context = model, context

    def forward(self, x):
        with self.context():
            return [out.detach() for out in self.model(x)]


@pytest.mark.parametrize("context", ["autocast", "enable_grad"])
def test_decomposition_inside_a_context(context):
    """With gradients switched on, the ops run as the private ops of training."""
    enter = partial(torch.autocast, "cpu", torch.bfloat16)
    dtype = torch.float32 if context == "autocast" else torch.bfloat16
    model = Wrapped(EveryOp(dtype), enter if context == "autocast" else torch.enable_grad)
    example, *others = inputs("cpu", dtype)
    with torch.no_grad():
        program = export(model, (example,), dynamic_shapes=DYNAMIC)
        stock = program.run_decompositions(lt.decompositions())
        assert_stock(stock)
        for x in others:
            assert_near(stock.module()(x), model(x), tolerance("cpu"))
        if context == "enable_grad":
            steps = op_counts(program.run_decompositions({}).graph_module).keys()
            assert steps >= {"_linear_forward", "_gated_forward", "_cast_fp8", "_gemm_fp8"}


@pytest.mark.parametrize("batch", [2, 0])
def test_decomposition_of_a_traced_backward(batch):
    from functorch.compile import aot_module, make_boxed_func

    def record(graph, _):
        counts.append(op_counts(graph))
        assert not any(name.endswith("_") for name in counts[-1])
        return make_boxed_func(graph.forward)

    def step(module):
        return torch.autograd.grad(sum(out.sum() for out in module(x)[:-1]), [x, *trained])

    counts = []
    model = EveryOp(torch.bfloat16)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    x = inputs("cpu", torch.bfloat16)[1][:batch].requires_grad_()
    stock = aot_module(model, record, decompositions=lt.decompositions())
    assert_near(step(stock), step(model), tolerance("cpu"))
    assert [our_ops(graph) for graph in counts] == [{}, {}]


class Quantizing(nn.Module):
    def forward(self, x):
        shapes = ("tensor", (1, 128)), ("row", (1, 128)), ("block", (1, 128))
        pairs = [lt.quantize(x, scaling, block_shape=shape) for scaling, shape in shapes]
        return [lt.dequantize(*pair) for pair in pairs]


def test_decomposition_of_quantize(device):
    example, *others = inputs(device, torch.bfloat16)
    program = export(Quantizing(), (example,), dynamic_shapes=DYNAMIC)
    stock = program.run_decompositions(lt.decompositions())
    assert_stock(stock)
    for x in others:
        assert_near(stock.module()(x), Quantizing()(x), tolerance(device))


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, HIDDEN))

    def forward(self, x):
        mask = lt.matmul_epilogue(x, self.weight, "relu_aux").aux
        result = lt.matmul_epilogue(x + 1, self.weight, "drelu_bgrad", aux=mask)
        return mask, result.out, result.bias_grad


@pytest.mark.parametrize("make", [partial(EveryOp, torch.float32), Masking], ids=["every", "mask"])
def test_onnx_needs_no_table(make):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = make().eval()
    example, *others = inputs("cpu", torch.float32)
    onnx = torch.onnx.export(model, (example,), dynamic_shapes=DYNAMIC, dynamo=True, verbose=False)
    assert {node.domain for node in onnx.model_proto.graph.node} == {""}
    session = runtime.InferenceSession(
        onnx.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for x in others:
        outputs = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
        with torch.no_grad():
            assert_near(outputs, model(x), 1e-4)

    recorder = Recorder()
    with torch.no_grad():
        torch.compile(model, backend=recorder, fullgraph=True)(example)
    torch.compiler.reset()
    assert recorder.forward[0]["lt_matmul_epilogue"] > 0


class WithDtypes(nn.Module):
    """`EveryOp`, and then calls whose dtype arguments AOTInductor's runtime would misread."""

    def __init__(self):
        super().__init__()
        self.every_op = EveryOp(torch.float16)
        self.master = lt.Float8Linear(WIDTH, HIDDEN)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            under_autocast = self.master(x)
        wide = lt.matmul_epilogue(x, self.every_op.square.weight, out_dtype=torch.float32).out
        rounded = lt.dequantize(*lt.quantize(x, "row"), torch.float16)
        return (*self.every_op(x), under_autocast), (wide, rounded)


QUICK_BUILD = {
    "aot_inductor.precompile_headers": False,  # they pay from the second package on
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.vec_isa_ok": False,  # else each vector extension gets a test build and a Python to load it
}


def test_an_aotinductor_package_calls_our_ops(device, tmp_path):
    from torch._inductor import aoti_compile_and_package, aoti_load_package, config

    model = WithDtypes().to(device)
    examples = inputs(device, torch.float16)
    program = export(model, (examples[0],), dynamic_shapes=DYNAMIC)
    with config.patch(QUICK_BUILD):
        path = aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
        package = aoti_load_package(path)
    for x in examples:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            called, decomposed = package(x)
        assert {f"torch_ltmatmul::{name}" for name in PUBLIC} <= {e.name for e in profile.events()}
        with torch.no_grad():
            expected = model(x)
        assert_equal(called, expected[0])
        assert_near(decomposed, expected[1], 0.02)
