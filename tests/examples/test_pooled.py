"""The examples whose batches come from a pool: by length, by shape and of whole chats."""

import re
import shutil
import sys

import pytest

from tests.examples.trainers.launch import download_tokenizer, run
from tests.support.servers import require

pytestmark = pytest.mark.slow


def figures(pattern, printed):
    found = re.findall(pattern, printed)
    assert found, printed
    return [float(figure) for figure in found]


def train(example, folder, steps):
    return run([sys.executable, f"examples/{example}.py", folder, f"--steps={steps}"], folder / "output.txt")


def test_speech_is_learnt_from_batches_with_little_padding_at_its_shares_of_the_seconds(tmp_path):
    require(shutil.which("espeak-ng"), "espeak-ng")
    printed = train("speech", tmp_path, 100)

    english, german = figures(r"(?:en|de): (\d+) s", printed)
    assert english / german == pytest.approx(2, rel=0.05)
    assert figures(r"padding: ([\d.]+)%", printed)[0] < 5
    assert figures(r"loss ([\d.]+)", printed)[-1] < 1  # guessing gives more than 2.3


def test_pictures_are_learnt_from_batches_of_one_shape_each(tmp_path):
    printed = train("aspect_buckets", tmp_path, 100)

    assert len(batches := figures(r"(\d+) batches of", printed)) == 5 and sum(batches) == 100
    written, typeset = figures(r"(\d+) pictures", printed)
    assert written / typeset == pytest.approx(3, rel=0.1)
    assert figures(r"Right on (\d+) of the last 500", printed)[0] > 350


def test_chats_are_packed_whole_with_labels_on_the_answers_alone(tmp_path):
    download_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    printed = train("finetune", tmp_path, 10)

    first, last = figures(r"loss ([\d.]+)", printed)
    assert last < first / 2
    assert figures(r"rows were ([\d.]+)% full", printed)[0] > 97
    chat, labels = (re.search(rf"{title}: '(.*)'", printed)[1] for title in ("A chat", "Its labels"))
    assert chat.startswith("<|im_start|>system") and chat.endswith(r"<|im_end|>\n")
    assert labels == "".join(re.findall(r"assistant\\n(.*?<\|im_end\|>\\n)", chat))
