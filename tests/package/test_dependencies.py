"""Dependencies run one way. These tests read the source and import none of it."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "torch_ltmatmul"
CSRC = ROOT / "csrc"

# From the top down. None of these may reach an earlier one, even through other modules.
LAYERS = (
    "conversion",
    "freezing",
    "checkpoints",
    "quantized",
    "nn",
    "_ops",
    "functional",
    "_library",
)

# The folders of csrc whose headers each folder may include, beside its own.
BELOW = {
    "ops": {"lt", "kernels", "common"},
    "lt": {"common"},
    "kernels": {"common"},
    "common": set(),
}
TORCH_HEADER = re.compile(r"(ATen|c10|torch)/")
BARRED_HEADER = re.compile(r"Python\.h|pybind11/|torch/(extension|torch|all)\.h")

SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def imported_names(module):
    """In full, also those that a function imports. `from a import b` counts as `a.b`."""
    folders = [PACKAGE.name, *module.split(".")[:-1]]
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = folders[: len(folders) + 1 - node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*start, node.module, alias.name]))


def own_imports(module):
    for name in imported_names(module):
        package, *parts = name.split(".")
        if package != PACKAGE.name:
            continue
        prefixes = (parts[:count] for count in range(len(parts), -1, -1))
        files = (".".join(prefix + end) for prefix in prefixes for end in ([], ["__init__"]))
        yield next(file for file in files if file in SOURCES)


IMPORTS = {module: set(own_imports(module)) for module in SOURCES}


def includes(folder):
    for path in sorted((CSRC / folder).rglob("*.*")):
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M):
            yield str(path.relative_to(ROOT)), header


def test_modules_form_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(SOURCES)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_no_module_reaches_a_layer_above_it(layer):
    reached = [module for module in SOURCES if module.split(".")[0] == layer]
    for module in reached:  # grows meanwhile
        reached += IMPORTS[module] - set(reached)
    above = LAYERS[: LAYERS.index(layer)]
    assert [module for module in reached if module.split(".")[0] in above] == []


@pytest.mark.parametrize("folder", sorted(path.name for path in CSRC.iterdir() if path.is_dir()))
def test_a_folder_includes_only_what_lies_below_it(folder):
    def is_allowed(header):
        if (CSRC / header).exists():
            return header.split("/")[0] in BELOW[folder] | {folder}
        if header.startswith("..") or BARRED_HEADER.match(header):
            return False
        return folder == "ops" or not TORCH_HEADER.match(header)

    assert [pair for pair in includes(folder) if not is_allowed(pair[1])] == []


@pytest.mark.parametrize(
    "part",
    [lambda path: Path(path).parent, lambda path: Path(path).with_suffix("")],
    ids=["folders", "files"],
)
def test_includes_form_no_cycle(part):
    """A source file and its header count as one."""
    graph = defaultdict(set)
    for source, header in includes(""):
        if (CSRC / header).exists():
            graph[part(source)] |= {part(f"csrc/{header}")} - {part(source)}
    assert graph[part("csrc/ops/blocks/autograd.cpp")]
    TopologicalSorter(graph).prepare()  # raises, and names the cycle
