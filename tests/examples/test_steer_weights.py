from collections import Counter

import pytest
import torch

from tests.examples.trainers.launch import run_recorded, torchrun


@pytest.mark.slow
def test_the_losses_move_the_shares_and_a_killed_run_ends_with_the_same_model(tmp_path):
    def train(name, checkpoint, **options):
        command = [*torchrun(2), "examples/steer_weights.py", tmp_path / checkpoint]
        return run_recorded(command, tmp_path / name, 2, **options)[0]

    whole = train("whole", "whole.pt")
    train("killed", "killed.pt", kill_after=37)
    resumed = train("resumed", "killed.pt")

    written = [Counter(name for name, _ in step["batch"])["handwritten"] for step in whole[0]]
    assert written[:4] == [16] * 4  # these were prefetched before the first call
    assert max(written) >= 18  # handwriting is the harder
    assert resumed == [steps[30:] for steps in whole]  # each step's samples, and the weights after it
    ours, theirs = (torch.load(tmp_path / name, weights_only=True)["model"] for name in ("whole.pt", "killed.pt"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
