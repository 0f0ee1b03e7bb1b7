"""A converted language model on two ranks, against the stock one in one process."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.kinds import batch_for, counted
from tests.support.mixtures import mixture, only_experts
from tests.support.ranks import Cases, gradients, id_of, two_ranks  # noqa: F401

cases = Cases()


def parallel(model, mesh, way):
    if way == "ddp":
        return DistributedDataParallel(model, init_sync=False)  # Gloo lacks FP8
    if way == "split_head":
        head = ColwiseParallel(output_layouts=Replicate())
        return parallelize_module(model, mesh, {"lm_head": head})
    for module in (*model.model.layers, *[model.lm_head] * (way == "fsdp_head")):
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@cases(way=["ddp", "fsdp", "fsdp_head", "split_head"])
def without_logits(mesh, way):
    stock = zoo.language_model("llama", tie_word_embeddings=False).to(mesh.device_type).train()
    model = lt.convert(copy.deepcopy(stock), logits=False)
    wrapped, batch = parallel(model, mesh, way), batch_for(stock)
    for _ in range(2):  # the second step finds the parameters sharded again
        with counted() as calls:
            output, expected = wrapped(**batch), stock(**batch)
        output.loss.backward(), expected.loss.backward()
    assert output.logits is None and calls["rms_norm"] and calls["rotary"]
    assert calls["cross_entropy" if way.endswith("head") else "linear_cross_entropy"] == 1
    torch.testing.assert_close(output.loss, expected.loss)
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-4)


@cases(way=["ddp", "fsdp"], frozen=[False, True])
def experts(mesh, way, frozen):
    stock = mixture("gpt_oss" if way == "fsdp" else "mixtral").to(mesh.device_type).train()
    model = lt.convert(copy.deepcopy(stock))
    if frozen:
        lt.quantize_weights(model, filter=only_experts)
        stock = lt.dequantize_weights(copy.deepcopy(model))
    wrapped, batch = parallel(model, mesh, way), batch_for(stock)
    for _ in range(2):
        with counted() as calls:
            output = wrapped(**batch)
        output.loss.backward(), stock(**batch).loss.backward()
    assert calls["experts"] == 1
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    pytest.importorskip("transformers")
    two_ranks.run(case)
