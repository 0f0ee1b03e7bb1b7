"""Many calls with changing shapes, threads and streams leave memory as it was."""

import json
import os

from tests.support import soak
from tests.support.oracle import run_python

MIB = 2**20


def test_memory_stays_flat(device, request):
    """In a process of its own, whose memory no other test has touched."""
    calls = 5_000
    if device == "cuda":
        calls = 1_000_000 if os.getenv("LTMATMUL_LARGE_TESTS") else 100_000
    process = run_python("-m", soak.__name__, device, calls)
    assert process.returncode == 0, process.stderr
    request.node.user_properties.append(("summary", f"soak on {device}: {process.stdout.strip()}"))

    report = json.loads(process.stdout)
    growth = {name: report["end"][name] - value for name, value in report["warm"].items()}
    assert report["calls"] == calls
    assert growth["host_bytes"] < 16 * MIB, report
    if device == "cuda":
        assert growth["gpu_bytes"] <= 0, report
        assert growth["gpu_reserved_bytes"] <= 32 * MIB, report
        assert report["end"]["currsize"] == soak.CACHE_CAPACITY, report
        assert growth["misses"] > calls // 50, report  # the cache was full, so each one evicted
