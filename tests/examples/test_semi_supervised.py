import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "semi_supervised.py"


@pytest.mark.slow
def test_the_example_learns_from_a_few_labels_beside_unlabelled_shards(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--steps", "30", "--workers", "0"])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)

    runpy.run_path(str(EXAMPLE), run_name="__main__")

    printed = capsys.readouterr().out
    assert "30 batches of 16 labelled + 112 unlabelled" in printed
    assert float(re.search(r"from 30 labels: ([\d.]+)%", printed)[1]) > 65
