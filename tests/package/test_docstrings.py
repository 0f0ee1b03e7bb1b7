"""Each public function and module documents its arguments, and has an example that runs."""

import doctest
import inspect
import re
import typing

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.conftest import NO_GPU
from torch_ltmatmul import testing

EXPORTED = [
    *(getattr(lt, name) for name in lt.__all__),
    *(value for value in vars(testing).values() if inspect.getmodule(value) is testing),
    *(
        getattr(lt.distributed, name)
        for name in lt.distributed.__all__
        if torch.distributed.is_available()
    ),
]
RESULTS = (tuple, list, Exception)  # users get these, and do not make them
PUBLIC = [
    value
    for value in EXPORTED
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, RESULTS))
]
FREE_TEXT = {"device", "path", "name_or_path", "folder", "output_layer"}

each_public = pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)


def section(public, title):
    found = re.search(rf"^{title}:\n((?: .*\n|\n)+)", inspect.cleandoc(public.__doc__) + "\n", re.M)
    return found[1] if found else ""


@each_public
def test_each_argument_is_documented(public):
    heads = re.findall(r"^    ([\w*][\w*, ]*):", section(public, "Args"), re.M)
    assert sorted(re.findall(r"\w+", " ".join(heads))) == sorted(
        inspect.signature(public).parameters
    )


@each_public
def test_a_string_option_is_a_literal(public):
    for name, parameter in inspect.signature(public, eval_str=True).parameters.items():
        kinds = (parameter.annotation, *typing.get_args(parameter.annotation))
        assert str not in kinds or name in FREE_TEXT or "Callable" in str(kinds[0]), name


@each_public
def test_the_example_runs(public, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": nn, "lt": lt}
    test = doctest.DocTestParser().get_doctest(
        section(public, "Example"), names, public.__name__, None, 0
    )
    assert test.examples
    try:
        doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    except doctest.DocTestFailure as failure:
        pytest.fail(f"{failure.example.source}gave\n{failure.got}and not\n{failure.example.want}")
    except doctest.UnexpectedException as failure:
        error = failure.exc_info[1]
        if isinstance(error, ModuleNotFoundError):
            pytest.skip(f"the example of {public.__name__} needs {error.name}")
        if isinstance(error, lt.UnsupportedError) and not torch.cuda.is_available():
            pytest.skip(f"the example of {public.__name__} {NO_GPU}")
        raise error from None
    finally:
        lt.cache_clear()  # some examples tune
