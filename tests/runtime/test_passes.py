"""until="once", with padding and without."""

import random
from functools import partial

import pytest
from torch.utils.data import DataLoader

from streammix import Loader, Mix, Schedule, Shards, Stream
from streammix.errors import ConfigError, StateError
from tests.support.runs import assert_resumes_at_every_step, keys_of, stored, take
from tests.support.shards import write_source


@pytest.fixture
def keys(tmp_path):
    return write_source(tmp_path / "a", [30, 2, 18], payload=(20, 20))


def test_a_filter_that_keeps_little_runs_the_stages_about_once_for_each_sample(tmp_path):
    write_source(tmp_path / "a", [500], payload=(2, 2))
    seen = []
    source = Shards(tmp_path / "a").select(lambda one: seen.append(1) or int(one["__key__"][-5:]) % 50 == 0)
    batches = list(Loader(Mix([source], [10], until="once", pad=True, collate_fn=list)))
    assert [len(batch) for batch in batches] == [10] * 50
    assert sorted(int(one["__key__"][-5:]) for batch in batches for one in batch if not one["__pad__"]) == list(
        range(0, 500, 50)
    )
    assert len(seen) <= 2 * 500


@pytest.mark.parametrize("kind", ["uncounted", "packed", "cut", "stream"])
def test_the_remedy_for_a_pass_without_a_length_works(tmp_path, keys, kind):
    source = {
        "uncounted": Shards(tmp_path / "a", index=False),
        "packed": Shards(tmp_path / "a").map(lambda _: {"ids": [1, 2, 3]}).pack_tokens(3, field="ids"),
        "cut": Shards(tmp_path / "a").flat_map(lambda one: [one]),
        "stream": Stream(keys, split=True),
    }[kind]
    assert [len(batch) for batch in Mix([source], [8], until="once", pad=True, collate_fn=list)] == [8] * 7
    for pad in False, None:
        assert [len(batch) for batch in Mix([source], [8], until="once", pad=pad, collate_fn=list)] == [8] * 6 + [2]
    with pytest.raises(ConfigError, match=r"pad=True.*pad=False"):
        list(Mix([source], [8], until="once", rank=0, world_size=2))
    with pytest.raises(ConfigError, match=r"Pass steps_per_epoch=\.$"):
        Mix([source], [8])
    assert len(list(Mix([source], [8], steps_per_epoch=9, collate_fn=list))) == 9


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_dataloader_serves_one_pass_each_time_as_a_loader_does(tmp_path, keys, workers):
    sources = {
        "a": Shards(tmp_path / "a", index=False).select(lambda one: one["cls"] != b"1"),
        "b": Shards(tmp_path / "a"),
    }
    served = []
    for rank in range(2):
        mix = Mix(sources, [5, 2], until="once", pad=False, collate_fn=list, rank=rank, world_size=2)
        plain = DataLoader(mix, batch_size=None, num_workers=workers, persistent_workers=bool(workers))
        served += (batches := list(plain))
        assert all(batches)
        assert list(plain) == batches == list(Loader(mix, num_workers=workers))
    assert sorted(keys_of(served, "a")) == keys[:30] + keys[32:]
    assert sorted(keys_of(served, "b")) == keys


def test_without_padding_there_is_no_length_and_a_rank_may_get_nothing():
    mixes = [Mix([[7]], [2], until="once", pad=False, collate_fn=list, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(list(Loader(mix)) for mix in mixes) == [[], [], [[7]]]
    for sized in mixes[0], Loader(mixes[0]):
        with pytest.raises(TypeError, match="no len"):
            len(sized)


def test_a_loop_that_breaks_off_starts_the_pass_again_but_a_loaded_state_finishes_it(tmp_path, keys):
    loader = Loader(Mix([Shards(tmp_path / "a")], [8], until="once", pad=False, collate_fn=list))
    whole = list(loader)
    assert take(loader, 2) == whole[:2]
    state = stored(loader.state_dict())
    assert list(loader) == whole
    loader.load_state_dict(state)
    assert (list(loader), list(loader)) == (whole[2:], whole)
    with pytest.raises(StateError, match="saved with pad=False"):
        Loader(Mix([Shards(tmp_path / "a")], [8], until="once")).load_state_dict(state)


def on_each_rank(sources, world_size, **options):
    make = partial(Mix, sources, until="once", collate_fn=list, world_size=world_size, **options)
    return [Loader(make(rank=rank)) for rank in range(world_size)]


@pytest.mark.parametrize(
    ("samples", "count", "sizes", "repeats"),
    [
        (500, 128, [[128, 128, 128, 116]], 0),
        (130, 32, [[17, 16], [17, 16], [16, 16], [16, 16]], 0),
        (258, 32, [[32, 17, 16], [32, 17, 16], [32, 16, 16], [32, 16, 16]], 0),
        (2, 32, [[1], [1], [1]], 1),
        (5, 1, [[1, 1, 1], [1, 1, 1]], 1),
    ],
)
def test_by_default_the_last_batches_are_short_and_none_is_empty(samples, count, sizes, repeats):
    passes = [list(loader) for loader in on_each_rank([range(samples)], len(sizes), counts=[count])]
    assert [[len(batch) for batch in batches] for batches in passes] == sizes
    served = [sample for batches in passes for batch in batches for sample in batch]
    assert sorted(number for number, is_repeat in served if not is_repeat) == list(range(samples))
    assert len(served) == samples + repeats


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_serves_each_sample_once_in_equal_steps(seed):
    rng = random.Random(seed)
    sources = [range(1000 * place, 1000 * place + rng.choice([1, 2, 9, 40, 77])) for place in range(rng.randint(1, 4))]
    world_size, batch_size = rng.randint(1, 5), rng.choice([1, 2, 8])
    early = [1, *(rng.choice([0, 1]) for _ in sources[1:])]
    late = [rng.choice([0.01, 1, 2.5]) for _ in sources]
    weights = rng.choice([late, Schedule({0: early, rng.randint(1, 20): late})])
    loaders = on_each_rank(sources, world_size, weights=weights, batch_size=batch_size, lanes=2 * world_size)
    passes = [list(loader) for loader in loaders]
    assert {len(batches) for batches in passes} == {len(loaders[0])}
    batches = [batch for batches in passes for batch in batches]
    assert all(0 < len(batch) <= batch_size for batch in batches)
    numbers = [number for source in sources for number in source]
    assert sorted(number for batch in batches for number, is_repeat in batch if not is_repeat) == numbers
    assert sum(map(len, batches)) == max(len(numbers), len(batches))


@pytest.mark.slow
def test_a_pass_with_short_batches_resumes_at_every_step_and_runs_on_workers(tmp_path, keys):
    make = partial(Mix, [Shards(tmp_path / "a"), range(7)], [4, 1], until="once", collate_fn=list, world_size=3)
    assert_resumes_at_every_step(lambda: Loader(make(rank=2)), steps=7)
    served = [batch for rank in range(3) for batch in DataLoader(make(rank=rank), batch_size=None, num_workers=2)]
    assert sorted(one["__key__"] for batch in served for one in batch if isinstance(one, dict)) == keys
    loader = Loader(make(rank=0))
    take(loader, 2)
    with pytest.raises(StateError, match="same ranks"):
        Loader(make(rank=0, world_size=2)).load_state_dict(loader.state_dict())


@pytest.mark.filterwarnings("ignore:.*a map returned None")
def test_samples_that_a_map_drops_are_not_replaced_by_repeats(tmp_path, keys):
    source = Shards(tmp_path / "a").map(lambda one: None if one["__key__"] in keys[:3] else one)
    loaders = on_each_rank([source], 2, counts=[13])
    assert sorted(keys_of([batch for loader in loaders for batch in loader])) == keys[3:]
    assert sum(loader.stats()["0/samples"] for loader in loaders) == 47


@pytest.mark.filterwarnings("ignore:.*a map returned None", "ignore:Length of IterableDataset")
@pytest.mark.parametrize("lanes", [1, 2])
def test_one_rank_gets_no_repeat_for_a_batch_that_a_map_has_emptied(tmp_path, keys, lanes):
    source = Shards(tmp_path / "a").map(lambda one: one if one["__key__"] in keys[::2] else None)
    make = partial(Mix, [source], [4], until="once", collate_fn=list, lanes=lanes)
    loader = Loader(make())
    batches, states = zip(*[(batch, stored(loader.state_dict())) for batch in loader], strict=True)
    assert sorted(keys_of(batches)) == keys[::2]
    assert list(make()) == list(batches)
    assert sorted(keys_of(list(DataLoader(make(), batch_size=None, num_workers=lanes)))) == keys[::2]
    for served, state in enumerate([*states, stored(loader.state_dict())], 1):
        resumed = Loader(make())
        resumed.load_state_dict(state)
        assert list(resumed) == list(batches[served:])
    resumed.load_state_dict(states[-1])
    resumed.set_epoch(1)
    assert sorted(keys_of(list(resumed))) == keys[::2]


def test_a_filtered_source_keeps_its_marks_on_one_rank_and_needs_a_choice_on_several(tmp_path, keys):
    sources = [Shards(tmp_path / "a").select(lambda one: one["__key__"] in keys[::2])]
    [alone] = on_each_rank(sources, 1, counts=[8])
    assert sorted(keys_of(list(alone))) == keys[::2]
    assert [one["__pad__"] for batch in alone for one in batch] == [False] * 25
    with pytest.raises(ConfigError, match=r"Pass pad=True .* Pass pad=False"):
        next(iter(on_each_rank(sources, 2, counts=[8])[0]))
    for pad in True, False:
        batches = [batch for loader in on_each_rank(sources, 2, counts=[8], pad=pad) for batch in loader]
        assert sorted(one["__key__"] for batch in batches for one in batch if not one.get("__pad__")) == keys[::2]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_state_with_full_batches_keeps_them_where_pad_is_left_out(tmp_path, keys, filtered):
    sources = [Shards(tmp_path / "a").select(bool) if filtered else Shards(tmp_path / "a"), range(5)]
    padded, resumed = (on_each_rank(sources, 2, counts=[8, 1], pad=pad)[1] for pad in (True, None))
    whole = list(padded)
    take(padded, 1)
    resumed.load_state_dict(stored(padded.state_dict()))
    assert (len(resumed), list(resumed), list(resumed)) == (len(whole), whole[1:], whole)


@pytest.mark.parametrize("pad", [None, True, False])
@pytest.mark.parametrize(("saved_in", "resumed_in", "left"), [(None, None, 0), (2, 2, 0), (2, 3, 20), (None, 1, 20)])
def test_a_finished_pass_is_served_again_only_for_another_epoch(pad, saved_in, resumed_in, left):
    loader, resumed = (on_each_rank([range(20)], 1, counts=[4], pad=pad)[0] for _ in range(2))
    if saved_in is not None:
        loader.set_epoch(saved_in)
    with_last_batch = [stored(loader.state_dict()) for _ in loader][-1]
    for state in with_last_batch, stored(loader.state_dict()):
        resumed.load_state_dict(state)
        resumed.load_state_dict(stored(resumed.state_dict()))
        if resumed_in is not None:
            resumed.set_epoch(resumed_in)
        assert [sum(map(len, resumed)), sum(map(len, resumed))] == [left, 20]


@pytest.mark.parametrize("pad", [None, True])
def test_a_finished_pass_stays_finished_on_other_ranks(pad):
    [loader] = on_each_rank([range(20)], 1, counts=[4], pad=pad)
    list(loader)
    for resumed in on_each_rank([range(20)], 2, counts=[4], pad=pad):
        resumed.load_state_dict(stored(loader.state_dict()))
        assert [len(list(resumed)), len(list(resumed))] == [0, 3]
