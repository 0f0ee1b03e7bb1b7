"""What importing the package does to the process, and how it refuses a build that does not fit."""

import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import run_python
from torch_ltmatmul import _library
from torch_ltmatmul._remedy import remedy

PACKAGE = Path(lt.__file__).parent
OBSERVE_IMPORT = """
import json
import pickle, sys, torch

def cuda_libraries():
    paths = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
    return sorted(path for path in paths if path.rpartition("/")[2].startswith(("libcu", "libnv")))

before = cuda_libraries()
import torch_ltmatmul
seen = {"before": before, "after": cuda_libraries(), "initialized": torch.cuda.is_initialized()}
seen["modules"] = sorted({name.partition(".")[0] for name in sys.modules})
seen["contexts"] = [torch._C._cuda_hasPrimaryContext(i) for i in range(torch.cuda.device_count())]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def fresh_import():
    command = [sys.executable, "-c", OBSERVE_IMPORT]
    return json.loads(subprocess.check_output(command, cwd=PACKAGE.parent, text=True))


def test_import_starts_no_context_and_loads_no_cuda_library(fresh_import, device):
    assert not fresh_import["initialized"]
    assert fresh_import["contexts"] == [False] * torch.cuda.device_count()
    assert fresh_import["after"] == fresh_import["before"]
    copies = sum("libcublasLt" in path for path in fresh_import["after"])
    assert copies == (torch.version.cuda is not None)


def test_import_needs_no_optional_package(fresh_import):
    assert not {"onnx", "peft", "timm", "transformers"} & set(fresh_import["modules"])


def test_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs the import's checks on a stamp, under PyTorch 2.12.1, with a library that is no ELF."""
    monkeypatch.setattr(_library, "_LIBRARY", tmp_path / "_C.so")
    monkeypatch.setattr(_library, "_BUILT_FOR", tmp_path / "_built_for.txt")
    monkeypatch.setattr(torch, "__version__", "2.12.1+cu130")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    _library._LIBRARY.touch()

    def refusal(stamp):
        if stamp is not None:
            _library._BUILT_FOR.write_text(stamp)
        with pytest.raises(ImportError) as raised:
            _library._load()
        return str(raised.value)

    return refusal


@pytest.mark.parametrize(
    ("stamp", "reason"),
    [
        ("2.11.0+cu130 13.0", "for PyTorch 2.11 (CUDA 13), but this is PyTorch 2.12 (CUDA 13)"),
        ("2.1.0 13.0", "built for PyTorch 2.1 (CUDA 13), but"),
        ("2.12.1+cu140 14.0", "built for PyTorch 2.12 (CUDA 14), but"),
        ("2.12.1+cpu None", "built for PyTorch 2.12 (no CUDA), but"),
        # Another patch release and minor CUDA version pass the check, and reach the loader.
        ("2.12.0+cu132 13.2", "for PyTorch 2.12.0+cu132, and does not load into 2.12.1+cu130"),
        ("", "is damaged"),
        (None, "is not built"),
    ],
)
def test_unfit_build_is_refused_with_the_remedy(load, stamp, reason):
    message = load(stamp)
    assert reason in message
    assert f"TORCH_LTMATMUL_TORCH_DIR={shlex.quote(str(Path(torch.__file__).parent))} " in message


def advice(packages, installer, origin):
    """The remedy's first line, and its command's words."""
    records = packages / "torch_ltmatmul-0.1.0.dist-info"
    records.mkdir()
    (records / "METADATA").write_text("Name: torch_ltmatmul\n")
    (records / "INSTALLER").write_text(f"{installer}\n")
    if origin is not None:
        (records / "direct_url.json").write_text(json.dumps(origin))
    first, command, *_ = remedy(packages / "torch_ltmatmul", Path("/my env/torch")).split("\n\n")
    return first, shlex.split(command)


@pytest.mark.parametrize(
    ("installer", "start"),
    [
        ("pip", [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]),
        ("uv", ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]),
    ],
)
def test_remedy_uses_the_installer_without_its_cache(tmp_path, installer, start):
    source = tmp_path / "the source"
    source.mkdir()
    _, words = advice(tmp_path, installer, {"url": source.as_uri(), "dir_info": {}})
    assert words == ["TORCH_LTMATMUL_TORCH_DIR=/my env/torch", *start, "--no-deps", str(source)]


GIT = {"url": "file:///repository", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (GIT, "git+file:///repository@abc"),
        (GIT | {"subdirectory": "lt"}, "git+file:///repository@abc#subdirectory=lt"),
        ({"url": "https://example.org/lt.tar.gz"}, "https://example.org/lt.tar.gz"),
        ({"url": "https://example.org/torch_ltmatmul-0.1.0-py3-none-any.whl"}, "."),
        ({"url": "file:///since/deleted"}, "."),
        ([], "."),
        (None, "."),
    ],
)
def test_remedy_names_the_source_where_it_is_known(tmp_path, origin, source):
    first, words = advice(tmp_path, "pip", origin)
    assert words[-1] == source
    assert ("in its source folder" in first) == (source == ".")


def test_remedy_for_a_wheel_names_the_sdist_beside_it(tmp_path):
    wheel = tmp_path / "torch_ltmatmul-0.1.0-py3-none-linux_x86_64.whl"
    sdist = tmp_path / "torch_ltmatmul-0.1.0.tar.gz"
    sdist.touch()
    assert advice(tmp_path, "pip", {"url": wheel.as_uri()})[1][-1] == str(sdist)


def test_remedy_in_a_checkout_is_make(tmp_path):
    (tmp_path / "setup.py").touch()
    (tmp_path / "csrc").mkdir()
    words = advice(tmp_path, "pip", None)[1]
    assert words == ["make", "-C", str(tmp_path), "build", f"PYTHON={sys.executable}"]


@pytest.mark.parametrize(
    "kind", [lt.Linear, lt.Float8Linear, lt.LinearActivation, lt.MLP, lt.GatedMLP]
)
def test_a_module_is_pickled_under_its_public_path(kind):
    """`weights_only` loading compares this name with the one in the file."""
    assert f"torch_ltmatmul.nn\n{kind.__name__}\n".encode() in pickle.dumps(kind, protocol=2)


@pytest.mark.gpu
def test_a_build_without_kernels_for_the_gpu_names_the_entry_to_add(monkeypatch):
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", "1")  # the driver then ignores all machine code
    program = "import torch, torch_ltmatmul as lt; lt.rms_norm(torch.empty(4, 8, device='cuda'))"
    process = run_python("-c", program, timeout=120)
    if process.returncode == 0:
        pytest.skip("the build holds PTX for this GPU")
    assert (
        "TORCH_CUDA_ARCH_LIST={}.{}.".format(*torch.cuda.get_device_capability()) in process.stderr
    )
