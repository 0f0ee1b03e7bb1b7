"""What the benchmarks' tests share: stand-ins for CUDA's graphs, clocks, memory and profiler."""

from itertools import count
from types import SimpleNamespace
from unittest.mock import MagicMock

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks import compiled_contender, footprint, generator, graphs, profiling, timer


class TinyTimer(timer.Timer):
    def __init__(self, quick):
        super().__init__(quick, "cpu")

    def randn(self, *shape, **options):
        return super().randn(*(size if size <= 20 else 8 + size % 13 for size in shape), **options)


def stand_in_for_cuda(monkeypatch):
    cuda = MagicMock()
    cuda.Event.return_value.elapsed_time.return_value = 1.0
    cuda.get_device_properties.return_value = SimpleNamespace(L2_cache_size=256)
    cuda.memory_stats.side_effect = (
        {"requested_bytes.all.current": n, "requested_bytes.all.peak": n} for n in count(step=4096)
    )
    for name in ("synchronize", "empty_cache"):
        setattr(cuda, name, lambda: None)
    for module in (timer, graphs, footprint, profiling, compiled_contender, generator):
        monkeypatch.setattr(module, "cuda", cuda)
    monkeypatch.setattr(timer, "_WALL_TURN_US", 1)
    monkeypatch.setattr(timer, "_REPORTED_TURN_US", 1)
    monkeypatch.setattr(timer, "_WALL_PATIENCE", 0)
    monkeypatch.setattr(profiling, "ProfilerActivity", SimpleNamespace(CUDA=ProfilerActivity.CPU))
    monkeypatch.setattr(profiling, "DeviceType", SimpleNamespace(CUDA=DeviceType.CPU))
    return cuda
