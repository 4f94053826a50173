"""The examples in the package's docstrings."""

import doctest
from importlib import import_module

import pytest

from tests.docs.pages import ROOT


def modules_with_examples():
    for path in sorted((ROOT / "streammix").rglob("*.py")):
        text = path.read_text()
        if ">>>" not in text:
            continue
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        needs_a_trainer = name.startswith("streammix.integrations")
        starts_a_process = ">>> import subprocess" in text
        yield pytest.param(name, marks=[pytest.mark.slow] if needs_a_trainer or starts_a_process else [])


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_print_what_they_show(name, monkeypatch):
    monkeypatch.chdir(ROOT)  # they read shards/

    result = doctest.testmod(import_module(name), optionflags=doctest.ELLIPSIS, verbose=False)

    assert result.attempted > 0
    assert result.failed == 0
