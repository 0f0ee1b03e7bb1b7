"""`python -m tests.support.mutated_algorithms DEVICE FILE` runs layers under edited plan files.

It prints each algorithm before running it, so that the last line names one that hangs or crashes.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch

import torch_ltmatmul as lt
from tests.support.fp8 import ternary
from tests.tuning.test_plan_file import ALGORITHM
from tests.tuning.test_tuning import fields_of
from torch_ltmatmul.testing import poisoned_memory

PROBLEMS = [
    (64, 11528, 64, torch.bfloat16),
    (250, 520, 392, torch.float16),
    (37, 1031, 45, torch.bfloat16),
    (40, 2056, 72, torch.float32),
]
EXTREMES = [-(2**63), -(2**31) - 1, -2, -1, 255, 2**16, 2**16 + 3, 2**31 - 1, 2**32 + 2, 2**63 - 1]
PLAUSIBLE = {"id": 80, "tile": 640, "splits": 40, "reduction": 8, "stages": 40, "cluster": 20}


def mutated(algorithm, others, rng):
    algorithm = dict(algorithm)
    for name in rng.sample(list(algorithm), rng.choice([1, 1, 2])):
        nearby, borrowed = rng.randrange(PLAUSIBLE.get(name, 6)), rng.choice(others)[name]
        algorithm[name] = rng.choice([nearby, nearby, borrowed, rng.choice(EXTREMES)])
    return algorithm


def try_problem(m, k, n, dtype, device, path, rng):
    """Yields `ran`, `refused` or a fault for each file."""
    input, weight = (ternary(rows, k, dtype=dtype, device=device) for rows in (m, n))
    input[:, :-8] *= torch.rand(m, k - 8, device=device) < 200 / k  # keeps every partial sum exact
    bias = ternary(n, dtype=dtype, device=device)
    exact, bases = (input.double() @ weight.double().T + bias).to(dtype), [ALGORITHM]
    lt.cache_clear()
    with lt.autotune(progress=False):
        lt.linear(input, weight, bias)
    lt.save_plans(path)
    document = json.loads(path.read_text())
    if device == "cuda":
        bases = [fields_of(one.algorithm) for one in lt.Plan(input, weight.T).candidates(16)]

    for _ in range(150 if device == "cuda" else 2):
        algorithm, outputs = mutated(rng.choice(bases), bases, rng), []
        for entry in document["problems"]:
            entry["algorithm"] = algorithm
        path.write_text(json.dumps(document))
        lt.load_plans(path)
        print(case := f"{m}x{k}x{n} {dtype} {algorithm}", flush=True)
        try:
            gemms = lt.explain(lambda out=outputs: out.append(lt.linear(input, weight, bias)))
        except RuntimeError as error:
            yield f"{case} raised {str(error)[:100]}"
            continue
        if not torch.equal(outputs[0], exact):
            yield f"{case} gave wrong values"
        else:
            yield "ran" if any(fields_of(g.algorithm) == algorithm for g in gemms) else "refused"


if __name__ == "__main__":
    torch.manual_seed(0)
    rng = random.Random(int(os.environ.get("LTMATMUL_PROPERTY_SEED", "0")))
    device, path, outcomes = sys.argv[1], Path(sys.argv[2]), []
    with poisoned_memory(), lt.force_route("unpadded"):
        for problem in PROBLEMS:
            outcomes += try_problem(*problem, device, path, rng)
    print(json.dumps(outcomes))
