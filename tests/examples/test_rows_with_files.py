import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_example_learns_from_the_files_that_its_rows_name(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)

    for script, *arguments in (["sample_data.py", "manifest"], ["rows_with_files.py", "--steps=40", "--workers=0"]):
        monkeypatch.setattr("sys.argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    printed = capsys.readouterr().out
    assert int(re.search(r"skipped (\d+) rows", printed)[1]) > 0
    assert float(re.search(r"batches: ([\d.]+)%", printed)[1]) > 80
