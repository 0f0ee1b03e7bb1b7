"""The interpreter ends quietly, whatever of ours is still alive."""

from tests.support.oracle import run_python

PROGRAM = """
import atexit, sys, threading
import torch
import torch_ltmatmul as lt

device = sys.argv[1]
x = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
weight = x.clone().requires_grad_()
lt.mlp(x, weight, None, weight, None).sum().backward()
unfinished_step = lt.linear_fp8(x, weight)

if device == "cuda":
    cycle = [lt.Plan(x, x)]
    cycle += [cycle, cycle[0](x, x)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = lt.linear(x, x, x[0], "gelu"), cycle[0](x, x)
    graph.replay()

open_blocks = [lt.force_route("unfused"), lt.batch_invariant()]
for block in open_blocks:
    block.__enter__()

queued = threading.Event()

def work():
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        held = [lt.linear(x, x)]
        if device == "cuda":
            held.append(lt.Plan(x, x))
            torch.cuda._sleep(1_000_000_000)
        held += [lt.linear(x, x) for _ in range(20)]
    queued.set()
    threading.Event().wait()

atexit.register(lambda: print(lt.linear(x, x).shape[0], lt.cache_info().currsize > 0))
threading.Thread(target=work, daemon=True).start()
assert queued.wait(60)
"""


def test_with_plans_graphs_open_blocks_and_a_daemon_threads_work(device):
    process = run_python("-c", PROGRAM, device, timeout=120)
    expected = f"64 {device == 'cuda'}\n"
    assert (process.returncode, process.stdout, process.stderr) == (0, expected, "")
