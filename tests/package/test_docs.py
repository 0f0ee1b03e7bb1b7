"""Runs each page's Python snippets, top to bottom in one namespace, and follows its links."""

import re
from pathlib import Path

import pytest
import torch

import torch_ltmatmul as lt
from tests.conftest import NO_GPU
from tests.support.frozen import tiny_llama

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CHECKPOINT = "path/to/an/fp8/checkpoint"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def snippets(page):
    """Blank lines in front make a traceback show the page's line numbers."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCED.finditer(text)
        if block[1] == "python"
    ]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def write_checkpoint(folder):
    model = tiny_llama().bfloat16()
    from tests.support.checkpoint_files import write  # skips without safetensors

    model.config.save_pretrained(folder)
    write(folder, lt.quantize_weights(model).state_dict())


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if CHECKPOINT in page.read_text():
        write_checkpoint(tmp_path / CHECKPOINT)
    namespace = {"__name__": "__main__"}
    try:
        for snippet in snippets(page):
            exec(compile(snippet, str(page), "exec"), namespace)
    except ModuleNotFoundError as error:
        pytest.skip(f"{page.name} needs {error.name}")
    except lt.UnsupportedError:
        if torch.cuda.is_available():
            raise
        pytest.skip(f"the Plan that ends {page.name} {NO_GPU}")
    finally:
        lt.cache_clear()  # one page tunes
    assert namespace["lt"] is lt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_api_page_names_every_public_function_and_module():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    assert set(lt.__all__) - words == set()
