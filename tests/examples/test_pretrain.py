"""examples/pretrain.py, with GPT-2's real tokenizer.

Run as a module, it writes the losses of an unbroken run and of one that changes its ranks. The ranks are forked, so
that transformers is imported only once.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.examples.trainers.launch import download_tokenizer, run
from tests.support.ranks import on_ranks


def losses_of(folder, jobs):
    from examples.pretrain import train

    losses = []
    for ranks, steps, workers in jobs:
        losses += on_ranks(ranks, lambda _, *arguments: list(train(*arguments)), folder, steps, workers)[0]
    return losses


@pytest.mark.slow
def test_from_2_ranks_to_4_to_1_through_a_schedule_the_losses_are_an_unbroken_runs(tmp_path):
    download_tokenizer("openai-community/gpt2")
    run([sys.executable, "-m", "tests.examples.test_pretrain", tmp_path], tmp_path / "output.txt")
    unbroken, resumed = (dict(losses) for losses in json.loads((tmp_path / "losses.json").read_text()))
    assert list(resumed) == list(range(22))
    assert resumed == pytest.approx(unbroken, abs=1e-3)
    assert unbroken[19] < unbroken[0] - 1


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    unbroken = losses_of(folder / "unbroken", [(1, 22, 0)])
    resumed = losses_of(folder / "resumed", [(2, 3, 2), (4, 7, 0), (1, 22, 1)])
    (folder / "losses.json").write_text(json.dumps([unbroken, resumed]))
