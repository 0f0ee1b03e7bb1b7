"""`python -m tests.compat.record FOLDER` writes the files that pin the installed release.

With a GPU it writes the plan file and what runs under it, and without one all the rest.
"""

import json
import pickle
import sys
from pathlib import Path

import torch

import torch_ltmatmul as lt
from tests.compat import models, surface


def write_json(path, members):
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in members.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_surface(folder):
    for describe in (surface.schemas, surface.callables, surface.options):
        write_json(folder / f"{describe.__name__}.json", describe())


def record_modules(folder):
    input = torch.randn(3, models.WIDTH)
    for name, make in models.MODULES.items():
        module = make().eval()
        fused = [record.name for record in lt.report(module) if record.status == "fused"]
        case = module, input, module(input).detach(), fused
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(case))


@torch.no_grad()
def record_weights(folder):
    tokens = torch.randint(models.VOCABULARY, (1, 6))
    for scaling in models.SCALINGS:
        model = lt.quantize_weights(models.llama(), scaling)
        case = model.state_dict(), tokens, model(tokens).logits
        torch.save(case, folder / f"state_{scaling}.pt")
        if scaling == "row":
            model.save_pretrained(folder / "saved_row")
            torch.save(model.model.layers[0].mlp, folder / "saved_block.pt")


def record_plans(folder):
    with lt.autotune(progress=False):
        models.tuned_work()
    lt.save_plans(folder / "plans.json")
    ran = lt.explain(models.tuned_work)
    write_json(folder / "planned.json", {str(i): [*map(str, each)] for i, each in enumerate(ran)})


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    on_cpu = record_surface, record_modules, record_weights
    for record in (record_plans,) if torch.cuda.is_available() else on_cpu:
        record(folder)
