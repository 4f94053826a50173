"""until="once", with padding and without."""

import pytest
from torch.utils.data import DataLoader

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, StateError
from tests.support.runs import keys_of, stored, take
from tests.support.shards import write_source

pytestmark = pytest.mark.filterwarnings("ignore:This state has only")


@pytest.fixture
def keys(tmp_path):
    return write_source(tmp_path / "a", [30, 2, 18], payload=(20, 20))


def test_a_filter_that_keeps_little_runs_the_stages_about_once_for_each_sample(tmp_path):
    write_source(tmp_path / "a", [500], payload=(2, 2))
    seen = []
    source = Shards(tmp_path / "a").select(lambda one: seen.append(1) or int(one["__key__"][-5:]) % 50 == 0)
    batches = list(Loader(Mix([source], [10], until="once", collate_fn=list)))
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
    with pytest.raises(ConfigError, match=r"Pass pad=False\.$"):
        Mix([source], [8], until="once")
    assert [len(batch) for batch in Mix([source], [8], until="once", pad=False, collate_fn=list)] == [8] * 6 + [2]
    with pytest.raises(ConfigError, match=r"Pass steps_per_epoch=\.$"):
        Mix([source], [8])
    assert len(list(Mix([source], [8], steps_per_epoch=9, collate_fn=list))) == 9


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
