"""An option that cannot take effect says so, and the remedies that messages name work when they are followed."""

import os
import warnings

import pytest
import torch

from streammix import Collate, IndexedShards, Limits, Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError, StateError
from tests.support.runs import run_ranks, take
from tests.support.shards import write_source


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_source("a", [8, 8])


def small():
    return Mix([range(9)], [2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix([Shards("a", rank=1, world_size=2).decode()], [2]), "rank= and world_size=, but in a mix"),
        (lambda: Mix([Shards("a", seed=3)], [2]), "seed=, but in a mix"),
        (lambda: Mix([Stream(range(9), split=True, world_size=1)], [2]), "world_size=, but in a mix"),
        (lambda: Shards("a").join(Shards("a", rank=1, world_size=2)), "Pass them to the first source"),
        (lambda: Shards("a", seed=1).join(Shards("a", seed=2)), "Pass them to the first source"),
        (lambda: Loader(small(), generator=torch.Generator()), "pass seed= to the mix"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_steps_per_epoch_wins_over_until_with_a_warning_at_the_users_line():
    with pytest.warns(UserWarning, match='until="shortest" has no effect') as caught:
        assert len(Mix([range(9)], [2], until="shortest", steps_per_epoch=3)) == 3
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.slow
def test_workers_that_are_not_persistent_start_anew_and_give_the_same_batches():
    def epochs(**options):
        mix = Mix([Shards("a").map(lambda sample: (sample["__key__"], os.getpid()))], [8], collate_fn=list)
        with Loader(mix, num_workers=1, **options) as loader:
            keys, workers = zip(*(sample for batch in take(loader, 4) for sample in batch), strict=True)
        return keys, len(set(workers))

    keys, workers = epochs()
    assert workers == 1
    assert epochs(persistent_workers=False) == (keys, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix([range(9)], [2], pad=False), 'together with until="once"'),
        (lambda: Loader(small(), timeout=3), "Set num_workers"),
        (lambda: Loader(small(), drop_last=True), "the mix decides"),
        (lambda: Shards("a").map_dict(cls=int, threads=2), "a function for each field"),
        (lambda: Shards("a").rename(label="cls", keep=False), "takes field names"),
        (lambda: Loader(Mix([range(9)], [2], rank=0, world_size=2), gather_state=True).state_dict(), "init_process"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def has_odd(sample):
    return "odd" in sample


def odd_ones():
    return Stream([{"odd": n} if n % 2 else {"even": n} for n in range(4000)], split=True)


def one(source, **options):
    return take(Loader(Mix([source], [4], steps_per_epoch=3, **options)), 1)


def lacks_half(**options):
    return Shards("a", **options).flat_map(lambda _: odd_ones()).to_tuple("odd")


# What fails, the words of its remedy, and the same with the remedy followed.
REMEDIES = [
    (lambda: one(odd_ones().to_tuple("odd")), "with select", lambda: one(odd_ones().select(has_odd).to_tuple("odd"))),
    (lambda: one(lacks_half()), 'or Indexed on_error="skip"', lambda: one(lacks_half(on_error="skip"))),
    (
        lambda: list(odd_ones().map(lambda sample: sample["odd"], on_error="skip")),
        "ceiling.* with select",
        lambda: list(odd_ones().select(has_odd).map(lambda sample: sample["odd"], on_error="skip")),
    ),
    (
        lambda: one(lacks_half(on_error="skip", limits=Limits(skip_count=1))),
        r"raise the shards' Limits\(skip_count=1,",
        lambda: one(lacks_half(on_error="skip", limits=Limits(skip_count=9))),
    ),
    (
        lambda: list(IndexedShards("a").map(lambda sample: 1 / int(sample["cls"]))),
        'on_error="skip" within a Mix',
        lambda: one(IndexedShards("a", on_error="skip").map(lambda sample: 1 / int(sample["cls"]))),
    ),
    (lambda: one(odd_ones()), "pass a collate_fn", lambda: one(odd_ones(), collate_fn=list)),
    (lambda: one(odd_ones(), collate_fn=Collate()), "alike with rename", lambda: one(odd_ones().rename(n="odd;even"))),
    (lambda: one("a"), r"Pass Shards\(path\)", lambda: one(Shards("a"))),
    (lambda: Loader(Shards("a")), r"Mix\(\[source\], \[count\]\)", lambda: one(Shards("a"))),
    (lambda: Stream(iter("ab"), split=True), "Pass the function", lambda: list(Stream(lambda: iter("ab"), split=True))),
    (
        lambda: one(Shards("a").pack_tokens(4, field="txt")),
        "decode it first",
        lambda: one(Shards("a").map_dict(txt=list).pack_tokens(4, field="txt")),
    ),
    (
        lambda: one(range(9), lanes=4, rank=0, world_size=3),
        "Use a multiple of 3",
        lambda: one(range(9), lanes=6, rank=0, world_size=3),
    ),
]


@pytest.mark.parametrize(("fails", "remedy", "followed"), REMEDIES, ids=[remedy for _, remedy, _ in REMEDIES])
def test_a_remedy_works_when_it_is_followed(fails, remedy, followed):
    with pytest.raises((ConfigError, SampleError), match=remedy):
        fails()
    assert followed()


@pytest.mark.parametrize("other", [lambda: Shards("a/000.tar"), lambda: Stream(range(9), split=False)])
def test_a_new_name_starts_a_source_afresh_as_the_refusal_says(other):
    def make(source, name="old", **ranks):
        return Mix({"kept": range(9), name: source}, [1, 1], steps_per_epoch=9, collate_fn=list, **ranks)

    first = Shards("a") if isinstance(other(), Shards) else other()
    with warnings.catch_warnings(action="ignore"):
        before, states = run_ranks(lambda **ranks: make(first, **ranks), 2, 2)
    with pytest.raises(StateError, match="a new name to start it afresh"):
        Loader(make(other())).load_state_dict(states)
    after, _ = run_ranks(lambda **ranks: make(other(), "new", **ranks), 1, 5, state=states)
    assert sorted(kept for kept, _ in before + after) == list(range(9))
