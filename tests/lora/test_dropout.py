"""The masks: their statistics, and their replay under seeds, checkpoints and CUDA graphs."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.lora import BLOCKS, FP32, KINDS, Case, make_case, masks_after, results
from tests.support.oracle import assert_equal


def dropped_ones(device, dropout, tokens=512, k=255):
    """An identity adapter on a zero base shows its dropout."""
    ones, eye = torch.ones(tokens, k, device=device), torch.eye(k, device=device)
    return lt.lora_linear(ones, 0 * eye, None, eye, eye, dropout=dropout)


def assert_share(events, probability):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean().item() - probability) <= 5 * deviation


@pytest.mark.parametrize("dropout", [0.0, 0.001, 0.05, 0.5, 0.99, 1.0])
def test_the_right_share_is_dropped_and_the_rest_is_scaled(device, dropout):
    out = dropped_ones(device, dropout)
    assert_share(out == 0, dropout)
    kept = out[out != 0]
    torch.testing.assert_close(kept * (1 - dropout), torch.ones_like(kept))


def test_neighbours_and_calls_are_independent(device):
    first, second = (dropped_ones(device, 0.5) == 0 for _ in range(2))
    assert_share(first == second, 0.5)
    for shift, dim in itertools.product((1, 2, 8), (0, 1)):
        assert_share(first == first.roll(shift, dim), 0.5)


def test_the_layers_of_a_block_are_independent():
    """`check_case` shows that these are the masks that the block uses."""
    case = make_case("gated_mlp", "cpu", tokens=(512,), k=64, hidden=64, dropout=0.5)
    for first, second in itertools.combinations(masks_after(1, case), 2):
        assert_share(first == second, 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_same_masks(device, kind):
    case = make_case(kind, device, dropout=0.5)
    first, again, other = (results(Case.ours, case, seed=seed) for seed in (1, 1, 2))
    assert_equal(first, again)
    assert not first["out"].equal(other["out"])


def test_without_dropout_the_generator_stays(device):
    case = make_case("gated_mlp", device, ranks=(4, None, 4), dropout=(0.0, 0.5, 0.0))
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = state()
    case.ours()
    assert_equal(state(), before)


@pytest.mark.parametrize("kind", ["linear", "gated_mlp"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("trained", [("input", "lora"), ("input", "lora", "bias")], ids="+".join)
def test_a_checkpoint_recomputes_the_same_masks(device, kind, reentrant, trained):
    def step(wrap):
        case, leaves = given.training(given.names(trained))
        torch.manual_seed(1)
        out = wrap(lambda input: case._replace(input=input).ours(), case.input)
        out.square().sum().backward()
        return [out, *(leaf.grad for leaf in leaves.values())]

    given = make_case(kind, device, torch.float64, dropout=0.5)
    actual = step(lambda fn, input: checkpoint(fn, input, use_reentrant=reentrant))
    torch.testing.assert_close(actual, step(lambda fn, input: fn(input)))


def test_a_compiled_checkpoint_recomputes_the_same_masks(device):
    def squares(input):
        return lt.lora_linear(input, 0 * eye, None, eye, eye, dropout=0.5).square()

    torch.compiler.reset()
    eye, ones = torch.eye(16, device=device), torch.ones(8, 16, device=device, requires_grad=True)
    compiled = torch.compile(
        lambda input: checkpoint(squares, input, use_reentrant=False),
        backend="aot_eager",
        fullgraph=True,
    )
    first, second = compiled(ones), compiled(ones)
    assert not first.equal(second)
    assert_equal(torch.autograd.grad(first.sum(), ones)[0], 2 * first.detach())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["linear", BLOCKS[1]])
def test_each_replay_of_a_graph_draws_new_masks(kind):
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            out = case.ours()
        return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), out.detach())]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        case, leaves = make_case(kind, "cuda", factors=FP32, dropout=0.5).training()
        step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        torch.manual_seed(3)
        expected = [step(), step()]
        torch.manual_seed(3)
        for each in expected:
            graph.replay()
            assert_equal(replayed, each)
        assert not expected[0][0].equal(expected[1][0])
