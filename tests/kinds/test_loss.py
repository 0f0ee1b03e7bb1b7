"""The loss of a converted language model, with its logits and without."""

import contextlib
import copy
import functools
import pickle
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.kinds import assert_same_step, batch_for, counted, step
from torch_ltmatmul.conversion import kinds
from torch_ltmatmul.conversion.kinds import running

transformers = pytest.importorskip("transformers")

each_setting = pytest.mark.parametrize("logits", [True, False])


@functools.cache
def _stock(name):
    return zoo.language_model(name, tie_word_embeddings=False).train()


def pair(name="llama", device="cpu", **options):
    stock = copy.deepcopy(_stock(name)).to(device)
    return lt.convert(copy.deepcopy(stock), **options), stock


@each_setting
@pytest.mark.parametrize("option", ["count", "tensor count", "shifted", "ignored"])
def test_the_options_of_the_loss(option, logits, device):
    model, stock = pair(device=device, logits=logits)
    ids = zoo.tokens_for(model)["input_ids"]
    options = {
        "count": {"num_items_in_batch": 50},
        "tensor count": {"num_items_in_batch": torch.tensor(50)},
        "shifted": {"shift_labels": ids.flip(1)},
        "ignored": {"labels": ids, "ignore_index": int(ids[0, 4])},
    }[option]
    with counted() as calls:
        assert_same_step(step(model, **options), step(stock, **options))
    assert calls["cross_entropy" if logits else "linear_cross_entropy"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_logits_may_be_overwritten_before_backward(hooked, dtype, device):
    def overwriting_step(model):
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
        with hooks if hooked else contextlib.nullcontext():
            output = model.to(dtype)(**batch_for(model))
        output.logits.div_(0.7)[..., 0] = -1e4
        (output.loss / 3).backward()
        return output, {name: p.grad for name, p in model.named_parameters()}

    tolerance = 1e-4 if dtype is torch.float32 else 0.05
    assert_same_step(*map(overwriting_step, pair(device=device)), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [None, 7, 100_000])
@pytest.mark.parametrize("factor", [1, 0.3, 1024])
def test_the_gradient_of_given_logits_takes_its_factor_late(factor, count, dtype, device):
    logits = (3 * torch.randn(2, 5, 1003, device=device)).to(dtype).requires_grad_()
    target = torch.randint(1003, (2, 5), device=device).index_fill(1, logits.new_ones(1).long(), -1)
    wide = logits.double()
    total = F.cross_entropy(wide.mT, target, ignore_index=-1, reduction="sum")
    (expected,) = torch.autograd.grad(factor * total / (count or 8), wide)
    loss = factor * kinds.loss.loss_of_logits(logits, target, count, -1)
    torch.testing.assert_close(loss.double(), factor * total / (count or 8), rtol=1e-6, atol=0)
    info = torch.finfo(dtype)
    rtol, atol = max(1.5 * info.eps, 1e-5), info.smallest_normal * info.eps
    for keeps in (True, False):
        (grad,) = torch.autograd.grad(loss, logits, retain_graph=keeps)
        torch.testing.assert_close(grad.double(), expected, rtol=rtol, atol=atol)


def test_higher_and_batched_derivatives_of_given_logits(device):
    leaf = torch.randn(4, 9, device=device, requires_grad=True)
    target = torch.tensor([1, -100, 8, 0], device=device)

    def derivatives(loss):
        (grad,) = torch.autograd.grad(loss(leaf * 2), leaf, create_graph=True)
        (second,) = torch.autograd.grad(grad.square().sum(), leaf)
        factors = torch.tensor([1.0, -2.0], device=device)
        batched = torch.autograd.grad(loss(leaf), leaf, factors, is_grads_batched=True)
        return grad, second, batched, torch.func.grad(loss)(leaf)

    torch.testing.assert_close(
        derivatives(lambda z: kinds.loss.loss_of_logits(z, target, None, -100)),
        derivatives(lambda z: F.cross_entropy(z, target)),
    )


@each_setting
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)], ids=["mean", "count", "tensor"])
def test_a_batch_with_every_token_ignored_has_zero_gradients(count, logits, device):
    for model in pair(device=device, logits=logits):
        labels = torch.full_like(batch_for(model)["labels"], -100)
        output, grads = step(model, labels=labels, num_items_in_batch=count)
        assert output.loss.isnan() and grads and not any(grad.any() for grad in grads.values())


def test_only_a_training_call_with_labels_loses_its_logits():
    model, stock = pair(logits=False)
    batch = batch_for(model)
    assert model(**batch).logits is None and running(model)[model] == "head with loss"
    loss, logits, *_ = model(**batch, return_dict=False)
    assert logits is None and loss.requires_grad
    expected = stock(**batch).logits
    torch.testing.assert_close(model(batch["input_ids"]).logits, expected)
    torch.testing.assert_close(model.eval()(**batch).logits, expected)
    torch.testing.assert_close(lt.convert(model.train())(**batch).logits, expected)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_the_logits_are_never_computed(name):
    model, _ = pair(name, logits=False)
    widths = set()

    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            widths.update(out.shape[-1:] if torch.is_tensor(out) and out.ndim == 3 else ())
            return out

    model.resize_token_embeddings(331, mean_resizing=False)
    fused = mock.patch.object(kinds.loss, "linear_cross_entropy", lambda x, *_, **__: x.sum())
    with Widths(), fused:
        model(**batch_for(model))
    assert model.config.hidden_size in widths and 331 not in widths


def after_head(change):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **kwargs):
            logits = change(self.lm_head(self.model(input_ids)[0]))
            return self.loss_function(logits, labels, self.config.vocab_size), logits

    stock = copy.deepcopy(_stock("llama"))
    stock.__class__ = Model
    return stock


def masking(logits):
    logits[..., 0] = -5.0
    return logits * 2


def peeking(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits


@pytest.mark.parametrize(
    "change, is_fused",
    [
        (lambda z: 0.5 * z.float() / 3, True),
        (lambda z: torch.tanh(z * 3 / 2) * 2 * 4, True),
        (lambda z: z.tanh(), True),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z * -2, False),
        (lambda z: z * torch.tensor(2.0), False),
        (lambda z: z * 2 + z.sin(), False),
        (lambda z: F.softplus(z / 2), False),
        (masking, False),
        (peeking, False),
    ],
)
def test_what_follows_the_head_is_honoured(change, is_fused):
    stock = after_head(change)
    model = lt.convert(copy.deepcopy(stock), logits=False)
    ids = zoo.tokens_for(stock)["input_ids"]
    with counted() as calls:
        (loss, logits), (expected, _) = model(ids, ids), stock(ids, ids)
    assert logits is None and calls["linear_cross_entropy"] == is_fused
    grads = [
        torch.autograd.grad(*each)
        for each in ((loss, model.lm_head.weight), (expected, stock.lm_head.weight))
    ]
    torch.testing.assert_close((loss, grads[0]), (expected, grads[1]), rtol=1e-4, atol=1e-5)


def recomputed(logits):
    return checkpoint(torch.sin, logits, use_reentrant=True)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda logits: logits + logits)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


def doubled(logits):
    return Doubling.apply(logits)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("change", [recomputed, doubled])
def test_logits_that_would_lose_their_gradient_in_an_autograd_function_are_refused(change):
    model = lt.convert(after_head(change), logits=False)
    ids = zoo.tokens_for(model)["input_ids"]
    with pytest.raises(RuntimeError, match="convert it with logits=True"):
        model(ids, ids)


def test_a_subclass_gets_real_logits_from_its_base():
    class Model(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss = output.loss + recomputed(output.logits).mean()
            return output

    stock = copy.deepcopy(_stock("llama"))
    stock.__class__ = Model
    actual = step(lt.convert(copy.deepcopy(stock), logits=False))
    assert_same_step(actual, step(stock))
    assert actual[0].logits is None


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_the_norms_of_common_models_copy_nothing(name):
    norms = [each for each, kind in running(pair(name)[0]).items() if kind == "norm"]
    assert {vars(each)[kinds.norm.NORM].copies for each in norms} == {False}


def with_hook(model):
    model.lm_head.register_forward_hook(lambda module, args, out: out.sin())


def with_adapter(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def offloaded(model):
    pytest.importorskip("accelerate").cpu_offload(model.lm_head.requires_grad_(False), "cpu")


def frozen(model):
    lt.quantize_weights(model, "weight_only", filter=lambda layer, name: name == "lm_head")


@pytest.mark.parametrize("change", [with_hook, with_adapter, offloaded, frozen])
def test_a_head_that_does_more_is_called(change):
    model, stock = pair(logits=False)
    change(model), change(stock)
    actual = step(model)
    assert_same_step(actual, step(stock))
    assert actual[0].logits is None and running(model)[model] == "loss"


@each_setting
@pytest.mark.parametrize("place", ["instance", "table", "torch"])
def test_a_loss_that_is_replaced_later_runs(place, logits, monkeypatch):
    model, _ = pair(logits=logits)

    def replacement(*args, **kwargs):
        return torch.tensor(7.0)

    if place == "instance":
        model.loss_function = replacement
    elif place == "table":
        monkeypatch.setitem(transformers.loss.loss_utils.LOSS_MAPPING, "ForCausalLM", replacement)
    else:
        monkeypatch.setattr(F, "cross_entropy", replacement)
    assert model(**batch_for(model)).loss == 7 and model not in running(model)


def test_another_thread_gets_real_logits_during_a_training_call():
    model, _ = pair(logits=False)
    ids, results = zoo.tokens_for(model)["input_ids"], []

    def interleave(module, args):
        handle.remove()
        thread = threading.Thread(target=lambda: results.append(model(ids).logits))
        thread.start()
        thread.join()

    handle = model.model.norm.register_forward_pre_hook(interleave)
    assert model(ids, labels=ids).logits is None and type(results[0]) is torch.Tensor


@each_setting
def test_a_model_on_the_meta_device_gives_shapes(logits):
    model, _ = pair(device="meta", logits=logits)
    ids = torch.zeros(2, 5, dtype=torch.int64, device="meta")
    output = model(ids, attention_mask=torch.zeros(2, 1, 5, 5, device="meta"), labels=ids)
    assert output.loss.shape == () and (output.logits is not None) == logits


def test_a_failed_call_leaves_the_head_in_place():
    model, _ = pair(logits=False)
    head = model.lm_head
    with pytest.raises(IndexError):
        model(torch.tensor([[10**6]]), labels=torch.tensor([[0]]))
    assert model.lm_head is head


@each_setting
def test_compiled_whole(logits, device):
    model, stock = pair("gemma2", device, logits=logits)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    actual = step(model)
    assert_same_step(actual, step(stock))
    assert (actual[0].logits is not None) == logits and "lm_head" not in vars(model)
    (code,) = graphs
    assert not any(name in code for name in ("lt_rms_norm", "lt_rotary", "lt_cross_entropy"))
    assert ("lt_linear_cross_entropy" in code) != logits


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_compiled_in_pieces(name):
    model, stock = pair(name, logits=False)
    model.model.norm.register_forward_hook(torch.compiler.disable(lambda *args: None))
    torch.compiler.reset()
    model.compile(backend="eager")
    actual = step(model)
    assert_same_step(actual, step(stock))
    assert actual[0].logits is None and type(model.lm_head) is lt.Linear


@pytest.mark.parametrize("is_frozen", [False, True])
def test_copies_are_converted_and_revert_undoes_it(is_frozen):
    stock = copy.deepcopy(_stock("llama"))
    if is_frozen:
        lt.quantize_weights(stock, "weight_only")
    model = lt.convert(copy.deepcopy(stock), logits=False)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert set(running(each).values()) == {"norm", "rotary", "head with loss"}
        assert_same_step(step(each), step(stock))
    for module, expected in zip(lt.revert(model).modules(), stock.modules(), strict=True):
        assert type(module) is type(expected) and vars(module).keys() == vars(expected).keys()


@pytest.mark.parametrize("kind", ["norm", "rotary", "loss", "lora", "experts"])
def test_skip_leaves_one_kind_alone(kind):
    model, _ = pair(skip=[kind])
    layers = model.config.num_hidden_layers
    expected = Counter(norm=2 * layers + 1, rotary=layers, loss=1)
    del expected[kind]
    assert Counter(running(model).values()) == expected


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"skip": ("norms",)}, ValueError, "one of norm, rotary, loss, lora, experts.*'norms'"),
        ({"skip": "norm"}, TypeError, "collection of names"),
        ({"logits": None}, TypeError, "True or False"),
        ({"logits": False, "skip": ("loss",)}, ValueError, "skip names 'loss'"),
    ],
)
def test_a_wrong_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        lt.convert(torch.nn.Linear(2, 2), **options)


def test_a_model_without_a_causal_loss_warns():
    with pytest.warns(UserWarning, match="logits=False has no effect"):
        lt.convert(copy.deepcopy(_stock("llama").model), logits=False)


def test_an_interrupted_call_changes_nothing():
    model = copy.deepcopy(_stock("llama"))
    before = [(type(each), list(vars(each))) for each in model.modules()]
    interrupt = mock.patch.object(kinds.attention, "make_method", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        lt.convert(model, logits=False)
    assert [(type(each), list(vars(each))) for each in model.modules()] == before
