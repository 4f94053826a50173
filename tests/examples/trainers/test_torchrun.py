"""Ranks and workers under a real torchrun with gloo."""

import json
from collections import Counter
from functools import partial

import pytest

from tests.examples.trainers.job import COUNTS, SAVED_AT, STEPS, make_mix
from tests.examples.trainers.launch import run, torchrun
from tests.support.runs import assert_fair_at_every_step, keys_of, run_ranks
from tests.support.shards import write_source

pytestmark = pytest.mark.slow

SIZES = {"single": [50], "uneven": [1, 30, 0, 6], "uncounted": [700, 200, 300]}


def test_a_mix_made_before_the_process_group_serves_spawned_workers_and_gathers_one_state(tmp_path):
    keys = {name: write_source(tmp_path / name, sizes) for name, sizes in SIZES.items()}
    run([*torchrun(2), "-m", "tests.examples.trainers.job", tmp_path], tmp_path / "log.txt")
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    assert [len(result["batches"]) for result in results] == [STEPS, STEPS]
    batches = [batch for step in zip(*(result["batches"] for result in results), strict=True) for batch in step]
    assert all([sample["__source__"] for sample in batch] == list(Counter(COUNTS).elements()) for batch in batches)
    for name in ("single", "uneven"):
        assert_fair_at_every_step(batches, name, keys[name], world_size=2)
    assert set(Counter(keys_of(batches, "uncounted")).values()) == {1}

    # The same lanes give the same batches, also under a plain DataLoader and with no workers or process group.
    assert all(result["plain"] == result["batches"] for result in results)
    pinned = partial(make_mix, tmp_path, lanes=4)
    assert run_ranks(pinned, 2, STEPS)[0] == batches

    # One rank's gathered state holds every lane's cursors, so it goes on with another number of ranks.
    assert results[0]["state"] == results[1]["state"]
    assert run_ranks(pinned, 1, 20, state=results[1]["state"])[0] == batches[2 * SAVED_AT :][:20]
