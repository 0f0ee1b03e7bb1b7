"""Processes that form one group and run cases, and what those cases share.

A case is a function of the 1-D mesh. It runs on every rank, with one seed, and asserts there.
"""

import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from collections import Counter
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.oracle import name_of
from torch_ltmatmul.testing import poisoned_memory

if not dist.is_available():
    pytest.skip("this PyTorch has no torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

SECONDS = 35
CPU_SECONDS = 300  # a busy machine is slow to import and to compile; a collective still gets 35


class Cases(list):
    """`@cases(a=[1, 2], b=[3])` lists a function once for each combination of its arguments."""

    def __call__(self, **choices):
        def add(fn):
            for values in itertools.product(*choices.values()):
                self.append(partial(fn, **dict(zip(choices, values, strict=True))))
            return fn

        return add


def id_of(case):
    names = (getattr(value, "name", None) or name_of(value) for value in case.keywords.values())
    return "-".join([case.func.__name__, *names])


def _gather_through_the_host(tensor, size, group):
    collectives = torch.ops._c10d_functional
    gathered = collectives.all_gather_into_tensor(tensor.cpu(), size, group)
    return collectives.wait_tensor(gathered).to(tensor.device)


def _exchange_through_the_host(tensor, gather_dim, shard_dim, group):
    size = dist.get_world_size()
    parts = _gather_through_the_host(tensor.contiguous(), size, group).chunk(size)
    return torch.cat(parts, gather_dim).chunk(size, shard_dim)[dist.get_rank()].contiguous()


def _serve(pipe, rank, size, device, backend, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    if (device, backend) == ("cuda", "gloo"):
        # Gloo stages its other collectives itself. It crashes in the first, and lacks the second.
        torch.library.impl(
            "_c10d_functional::all_gather_into_tensor", "CUDA", _gather_through_the_host
        )
        torch.library.impl("_dtensor::shard_dim_alltoall", "CUDA", _exchange_through_the_host)
    timeout = timedelta(seconds=SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, world_size=size, rank=rank)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device, mesh_dim_names=("all",))
    with poisoned_memory():
        while True:
            case = pipe.recv()
            torch.manual_seed(0)
            try:
                case(mesh)
                pipe.send(None)
            except BaseException:
                pipe.send(traceback.format_exc())


class Ranks:
    """They start with the first case, and start again after a failure."""

    def __init__(self, size, device="cpu", backend="gloo"):
        self.setup = size, device, backend
        self.processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()
        if self.processes:
            self.folder.cleanup()
        self.processes = {}

    def _start(self):
        size, device, _ = self.setup
        # Forks share the cost of the imports, but CUDA does not survive one.
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        if device == "cpu":
            context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, *self.setup, f"{self.folder.name}/store"
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.processes[ours] = process

    def failure(self, case, seconds):
        """What went wrong with `case`, or `None`."""
        deadline = time.monotonic() + seconds
        if not self.processes:
            self._start()
        waiting = {pipe: rank for rank, pipe in enumerate(self.processes)}
        failures = []
        try:
            for pipe in waiting:
                pipe.send(case)
            while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
                for pipe in ready:
                    rank = waiting.pop(pipe)
                    if error := pipe.recv():
                        failures.append(f"rank {rank}: {error}")
                        deadline = min(deadline, time.monotonic() + 1)
            failures += [f"rank {rank} did not finish" for rank in waiting.values()]
        except (EOFError, OSError):
            waiting = True
            failures.append("a rank died")
        if waiting:  # ranks that all failed alike are still in step
            self.__exit__()
        return "\n".join([id_of(case), *failures]) if failures else None

    def run(self, case):
        if failure := self.failure(case, CPU_SECONDS):
            self.__exit__()
            pytest.fail(failure, pytrace=False)


@pytest.fixture(scope="module")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks


def spread(tensor, mesh, *placements):
    """A leaf `DTensor` from a tensor that all ranks have."""
    if tensor is None:
        return None
    shards = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return shards.requires_grad_(tensor.element_size() > 1)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(module):
    return {name: whole(p.grad) for name, p in module.named_parameters() if p.requires_grad}


def submesh(mesh, shape, names):
    """The ranks of `mesh` in another shape, on its backend."""
    backends = dict.fromkeys(names, dist.get_backend())
    return dist.init_device_mesh(
        mesh.device_type, shape, mesh_dim_names=names, backend_override=backends
    )


class Recorder(TorchDispatchMode):
    """Notes our ops and the collectives. `CommDebugMode`'s module hooks would unfuse a block."""

    def __init__(self):
        super().__init__()
        self.calls, self.collectives = [], Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("torch.distributed") for kind in types):
            return NotImplemented
        name = op.overloadpacket.__name__
        if op.namespace == "torch_ltmatmul" or name in ("mm", "addmm", "bmm", "linear"):
            self.calls.append((name, [tuple(a.shape) for a in args if torch.is_tensor(a)]))
        elif op.namespace == "_c10d_functional" and name.startswith(("all_", "reduce_")):
            self.collectives[name] += 1
        return op(*args, **(kwargs or {}))

    @property
    def names(self):
        return [name for name, _ in self.calls]

    def assert_only_ours(self):
        assert self.calls
        assert not {"mm", "addmm", "bmm", "linear"} & set(self.names), self.calls
