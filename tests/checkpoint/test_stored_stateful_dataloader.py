"""States that torchdata's StatefulDataLoader saved over a `Mix` under an earlier release."""

import json
from pathlib import Path

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from streammix import Mix, Shards

DIGITS = Path(__file__).parents[2] / "shards"
# Saved after 3 batches of 8. Those with a pool are of format 2, and the others of format 1.
EXAMPLES = json.loads((Path(__file__).parents[1] / "stored" / "stateful-dataloader-states.json").read_text())


def has_even_size(sample):
    return len(sample["png"]) % 2 == 0


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: "workers={workers}-pooled={pooled}".format(**example))
def test_a_stored_state_goes_on_with_the_same_batches(example):
    written = Shards(DIGITS / "handwritten", index=False).select(has_even_size)
    if example["pooled"]:
        written = written.shuffle(20)
    sources = {"written": written, "printed": Shards(DIGITS / "printed")}
    mix = Mix(sources, [3, 1], steps_per_epoch=8, buffer="1MB", collate_fn=keys_of)
    loader = StatefulDataLoader(mix, batch_size=None, num_workers=example["workers"])

    loader.load_state_dict(example["state"])

    assert list(loader) == example["rest"]
