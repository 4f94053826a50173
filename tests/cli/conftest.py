import importlib
import json
import sys
from typing import NamedTuple

import pytest

from streammix.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        return Ran(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def report(run):
    def report(*words, status=0):
        ran = run(*words, "--json")
        assert ran.status == status, ran
        return json.loads(ran.out)

    return report


@pytest.fixture
def refusal(run):
    def refusal(*words):
        ran = run(*words)
        assert (ran.status, ran.out) == (1, "")
        return ran.err

    return refusal


@pytest.fixture
def python_mix(run, monkeypatch, tmp_path):
    """Writes a module whose `mix` is the given expression. Returns its name for the commands, and the mix."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    modules = []

    def python_mix(expression):
        modules.append(module := f"recipe_{len(modules)}")
        code = f"import time\nfrom streammix import *\nmix = {expression}\n"
        (tmp_path / f"{module}.py").write_text(code)
        importlib.invalidate_caches()
        exec(code, names := {})
        return f"{module}.py:mix", names["mix"]

    yield python_mix
    for module in modules:
        sys.modules.pop(module, None)
