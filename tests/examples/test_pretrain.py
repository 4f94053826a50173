"""examples/pretrain.py, with GPT-2's real tokenizer."""

import re
from itertools import groupby

import pytest

from tests.examples.trainers.launch import download_tokenizer, run_recorded, torchrun


@pytest.mark.slow
def test_the_model_learns_at_exact_token_shares_and_goes_on_with_other_ranks(tmp_path):
    download_tokenizer("openai-community/gpt2")

    def train(ranks, steps):
        command = [*torchrun(ranks), "examples/pretrain.py", tmp_path / "run", f"--steps={steps}"]
        return run_recorded(command, tmp_path / str(steps), ranks)

    (before, first), (after, second) = train(2, 5), train(1, 20)

    assert "{'prose': 960, 'code': 320}" in first
    assert "{'prose': 2880, 'code': 960}" in second
    losses = dict(re.findall(r"step (\d+): loss ([\d.]+)", first + second))
    assert list(losses) == ["5", "10", "15", "20"]
    assert float(losses["20"]) < float(losses["5"]) - 1
    # A row is known by its first document. Only one that a rank was in the middle of may come again.
    old, new = (
        [[key for step in rank for name, key in step["batch"] if name == "prose"] for rank in ranks]
        for ranks in (before, after)
    )
    assert not set(old[0]) & set(old[1])
    assert set(new[0]) & set(old[0] + old[1]) <= {old[0][-1], old[1][-1]}
    assert len(list(groupby(new[0]))) == len(set(new[0])) > 1
