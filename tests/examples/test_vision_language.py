import re

import pytest

from tests.examples.trainers.launch import run, torchrun


@pytest.mark.slow
def test_image_chats_fill_their_rows_and_resume_on_other_ranks_with_each_image_beside_its_tokens(tmp_path):
    def train(ranks, steps):
        command = [*torchrun(ranks), "examples/vision_language.py", tmp_path, f"--steps={steps}", "--workers=0"]
        return run(command, tmp_path / "output.txt")

    first, resumed = train(2, 40), train(1, 60)

    assert re.findall(r"step (\d+)", resumed) == ["50", "60"]
    for printed in (first, resumed):
        assert float(re.search(r"([\d.]+)% full", printed)[1]) > 97
    right, asked = map(int, re.search(r"colour of (\d+) of (\d+)", resumed).groups())
    assert right == asked > 300  # an image in another's place would be named wrongly three times in four
    seen = [key for path in tmp_path.glob("chats-seen-*.txt") for key in path.read_text().split()]
    assert len(set(seen)) == len(seen) > 1000
