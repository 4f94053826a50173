import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.mark.slow
def test_the_demo_learns_digits_from_exact_batches(tmp_path):
    command = [sys.executable, EXAMPLE, "--steps", "60"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run.returncode == 0, run.stderr
    assert "60 batches of 84 handwritten + 42 printed" in run.stdout
    accuracy = re.search(r"accuracy: ([\d.]+)% on 500 handwritten digits", run.stdout)
    assert accuracy, run.stdout
    assert float(accuracy[1]) > 85


def test_the_readmes_example_runs(monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[2])
    exec(re.search(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)[1], names := {})
    assert (names["images"].shape, names["labels"].shape, names["state"]["step"]) == ((126, 8, 8), (126,), 100)
