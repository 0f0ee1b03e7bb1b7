"""A child that is forked while another thread enters and leaves our blocks can use them too."""

from tests.support.oracle import run_python

PROGRAM = """
import os, signal, threading, torch, torch_ltmatmul as lt

def use_each_block():
    with lt.batch_invariant(), lt.force_route("unfused"), lt.autotune(progress=False):
        lt.explain(int)

def is_invariant():
    try:
        lt.linear_fp8(torch.ones(1, 16), torch.ones(16, 16), scaling="tensor")
    except (ValueError, RuntimeError) as error:
        return "batch_invariant" in str(error)
    return False

def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        use_each_block()
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

def churn():
    while not done.is_set():
        use_each_block()

torch.set_num_threads(1)
done = threading.Event()
threading.Thread(target=churn).start()
try:
    assert all(holds_in_a_child(lambda: not is_invariant()) for _ in range(40))
    with lt.batch_invariant():
        assert holds_in_a_child(is_invariant)
finally:
    done.set()
"""


def test_the_child_runs_and_keeps_only_its_own_threads_blocks():
    process = run_python("-c", PROGRAM, timeout=200)
    assert process.returncode == 0, process.stderr
