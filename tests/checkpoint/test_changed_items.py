"""A resume after a change to a dataset, to a stream's order, or to the stages before a pool."""

import random
from functools import partial
from pathlib import Path

import pytest

from streammix import Indexed, Loader, Mix, Stream
from streammix.errors import ConfigError, StateError
from tests.support.runs import run_ranks


def run(source, steps, state=None, ranks=1, **options):
    make = partial(Mix, {"data": source}, [10], steps_per_epoch=100, collate_fn=list, **options)
    batches, states = run_ranks(make, ranks, steps, state=state)
    return [sample for batch in batches for sample in batch], states


def test_on_change_takes_only_its_two_values():
    with pytest.raises(ConfigError, match=r'on_change must be .*"continue".*but is True'):
        Mix([range(5)], [1], on_change=True)


def test_a_mix_file_has_on_change(tmp_path):
    shard = tmp_path / "data" / "0.jsonl"
    shard.parent.mkdir()
    shard.write_text('{"n": 0}\n')
    (tmp_path / "mix.toml").write_text('format = 1\non_change = "continue"\n[sources.a]\nurls = "data"\ncount = 1\n')
    state = Loader(Mix.from_file(tmp_path / "mix.toml")).state_dict()
    shard.with_stem("1").write_text('{"n": 1}\n')

    loader = Loader(Mix.from_file(tmp_path / "mix.toml"))
    loader.load_state_dict(state)

    assert sorted(int(batch["n"]) for batch in loader) == [0, 1]


@pytest.mark.parametrize("make", [str, lambda n: Path(f"/data/{n}.jpg"), lambda n: (f"{n}.jpg", 0), lambda n: [{1: n}]])
def test_a_list_in_another_order_is_refused_or_begins_a_fresh_pass(make):
    items = [make(number) for number in range(100)]
    reordered = random.Random(0).sample(items, len(items))
    _, states = run(items, 5)

    with pytest.raises(StateError, match=r"the same in another order.*on_change"):
        run(reordered, 0, states)
    assert sorted(map(str, run(reordered, 10, states, on_change="continue")[0])) == sorted(map(str, items))


def test_a_list_of_paths_may_move():
    before, states = run([f"/old/{number}.jpg" for number in range(100)], 5)
    after, _ = run([f"/new/{number}.jpg" for number in range(100)], 5, states)

    assert len({Path(path).name for path in before + after}) == 100


def test_a_longer_dataset_begins_a_fresh_pass_on_any_ranks():
    _, states = run(range(100), 3, ranks=2)

    assert sorted(run(range(150), 5, states[0], ranks=3, on_change="continue")[0]) == list(range(150))


def stream_of(seed):
    return Stream(lambda: random.Random(seed).sample(range(200), 200), split=True)


@pytest.mark.parametrize(("ranks_before", "ranks_after"), [(1, 1), (2, 2), (2, 1)])
def test_a_stream_in_another_order_is_refused_or_begins_a_fresh_pass(ranks_before, ranks_after):
    _, states = run(stream_of(0), 3, ranks=ranks_before)

    with pytest.raises(StateError, match=r"another order than when the state was saved.*on_change"):
        run(stream_of(1), 1, states, ranks_after)
    fresh, _ = run(stream_of(1), 20 // ranks_after, states, ranks_after, on_change="continue")
    assert sorted(fresh) == list(range(200))


def pooled_without(blocked):
    return Indexed(range(400)).select(lambda number: number not in blocked).shuffle(50)


@pytest.mark.parametrize("ranks_before", [1, 2])
def test_other_items_before_a_pool_are_refused_or_dropped(ranks_before, caplog):
    """One sample is let in and one is left out, so that the pool still ends at the same place."""
    first_served, _ = run(pooled_without({}), 1, ranks=ranks_before)
    before, states = run(pooled_without({first_served[0]}), 2, ranks=ranks_before)
    edited = pooled_without({before[3]})

    with pytest.raises(StateError, match=r"stages before shuffle give other items.*on_change"):
        run(edited, 30, states)
    after, _ = run(edited, 25, states, on_change="continue")
    assert len(set(before + after)) == len(before + after)
    assert "pool held is dropped" in caplog.text


def test_rows_of_another_length_before_a_pool_are_refused_or_dropped():
    def rows(length):
        documents = Indexed([{"ids": list(range(7 * number, 7 * number + 7))} for number in range(400)])
        return documents.pack_tokens(length, field="ids").shuffle(20)

    before, states = run(rows(5), 3)

    with pytest.raises(StateError, match="give other items"):
        run(rows(6), 1, states)
    after, _ = run(rows(6), 20, states, on_change="continue")
    tokens = [token for row in before + after for token in row["ids"].tolist()]
    assert len(set(tokens)) == len(tokens)
