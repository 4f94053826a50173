"""rng=, threads= and on_error=, and the spelling of fields."""

import random
import shutil
import threading
from collections import defaultdict

import numpy as np
import pytest
import torch

from streammix import IndexedShards, Loader, Mix, Shards, Stream, randomness
from streammix.errors import ConfigError, SampleError
from streammix.storage import backends
from tests.support.pictures import picture
from tests.support.runs import run_ranks, take
from tests.support.shards import tar_bytes, write_source

SOURCES = {
    "counted": Shards,
    "uncounted": lambda folder: Shards(folder, index=False),
    "indexed": IndexedShards,
    "stream": lambda _: Stream(lambda: ({"__key__": str(n)} for n in range(12)), split=True),
}


@pytest.fixture
def folder(tmp_path):
    write_source(tmp_path / "a", [7, 5])
    return tmp_path / "a"


def loader_of(source, count=4, num_workers=0, **options):
    mix = Mix({"a": source}, [count], **{"steps_per_epoch": 50, "collate_fn": list} | options)
    return Loader(mix, num_workers=num_workers)


def draw(sample, rng):
    return sample | {"draws": (*sample.get("draws", ()), rng.random())}


def one_pass(source, world_size=1, workers=0, name="a", **options):
    drawn = {}
    for rank in range(world_size):
        ranks = {"rank": rank, "world_size": world_size}
        mix = Mix({name: source}, [2], until="once", pad=False, collate_fn=list, **ranks, **options)
        drawn |= {one["__key__"]: one["draws"] for batch in Loader(mix, num_workers=workers) for one in batch}
    return drawn


@pytest.mark.parametrize("kind", SOURCES)
def test_a_sample_gets_the_same_draws_on_any_ranks_workers_and_threads(folder, kind):
    def source(threads=1, place=folder):
        return SOURCES[kind](place).map(draw, rng=True, threads=threads).map(draw, rng=True)

    plain = one_pass(source())
    assert len({number for draws in plain.values() for number in draws}) == 24
    assert one_pass(source(), 3) == one_pass(source(4), 1, 2) == one_pass(source(2), 2, buffer="30kB") == plain
    assert one_pass(source(place=shutil.copytree(folder, folder.with_name("moved")))) == plain
    for other in one_pass(source(), seed=1), one_pass(source(), name="b"):
        assert set(other.values()).isdisjoint(plain.values())


def test_each_pass_has_new_draws_which_a_change_of_ranks_keeps(folder):
    def make(**ranks):
        return Mix([Shards(folder).map(draw, rng=True)], [2], collate_fn=list, **ranks)

    def by_key(batches):
        drawn = defaultdict(set)
        for sample in (sample for batch in batches for sample in batch):
            drawn[sample["__key__"]].add(sample["draws"])
        return drawn

    before, states = run_ranks(make, 2, 4)
    unbroken = by_key(run_ranks(make, 1, 18)[0])
    assert by_key(before + run_ranks(make, 5, 2, state=states)[0]) == unbroken
    assert {len(draws) for draws in unbroken.values()} == {3}


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("kind", ["counted", "uncounted", "indexed"])
def test_with_rng_the_trainers_generators_are_not_even_borrowed(folder, kind):
    """So a trainer that draws on another thread meanwhile is not disturbed."""
    before, seen = global_states(), []
    source = SOURCES[kind](folder).decode().map(lambda one, rng: seen.append(global_states()) or one, rng=True)
    with loader_of(source.rename(label="cls"), collate_fn=None) as loader:
        take(loader, 4)
    assert seen == [before] * 16
    assert global_states() == before


@pytest.mark.parametrize("stage", ["map", "select", "flat_map", "decode"])
def test_threads_run_together_and_keep_the_order(folder, stage):
    together, first = threading.Barrier(3, timeout=60), threading.Semaphore(3)

    def work(sample, _=None, waits=True):
        if waits and first.acquire(blocking=False):
            together.wait()
        return {"flat_map": [sample], "decode": None}.get(stage, sample)

    with loader_of(getattr(Shards(folder), stage)(work, threads=3)) as threaded:
        batches = take(threaded, 7)
    assert batches == take(loader_of(getattr(Shards(folder), stage)(work)), 7)
    assert not together.broken


def test_a_threaded_stage_fails_only_when_the_samples_turn_comes(folder):
    source = Shards(folder, shuffle=False).map(lambda one: 1 / (one["__key__"] != "a-000-00005"), threads=8)
    with loader_of(source, 1) as loader:
        assert len(take(loader, 5)) == 5
        with pytest.raises(SampleError, match="map failed on sample a-000-00005"):
            take(loader, 1)


def test_closing_ends_the_threads(folder):
    before = set(threading.enumerate())
    with loader_of(Shards(folder).map(dict, threads=4)) as loader:
        take(loader, 2)
        started = [thread for thread in set(threading.enumerate()) - before if "stage" in thread.name]
    for thread in started:
        thread.join(60)
    assert started
    assert not any(thread.is_alive() for thread in started)


def test_a_stalled_read_does_not_hold_up_another_mix(folder, monkeypatch):
    stalled, go_on, real = threading.Event(), threading.Event(), backends.read_local
    slow = loader_of(Shards(folder).map(lambda one: random.random()))
    expected = take(loader_of(Shards(folder).map(lambda one: random.random())), 1)
    slow.state_dict()  # it reads the index now, so that the read which stalls is a batch's
    monkeypatch.setattr(backends, "read_local", lambda *given: stalled.set() or (go_on.wait() and real(*given)))
    aside = randomness.aside
    monkeypatch.setattr(randomness, "aside", lambda: waiting.set() or aside())
    waiting, got = threading.Event(), []
    held = threading.Thread(target=lambda: got.extend(take(slow, 1)))
    other = threading.Thread(target=lambda: take(loader_of(Stream(range(9), split=True).map(float)), 3))
    held.start()
    try:
        assert stalled.wait(60) and waiting.wait(60)
        other.start()
        other.join(60)
        assert not other.is_alive()
    finally:
        go_on.set()
        held.join()
    assert got == expected


def fails_on_odd(sample):
    return sample | {"ratio": 1 / (1 - int(sample["__key__"][-1]) % 2)}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_remedy_for_a_failing_stage_works_on_every_source(folder, kind):
    with pytest.raises(SampleError, match='pass on_error="skip" to map'):
        take(loader_of(SOURCES[kind](folder).map(fails_on_odd)), 3)
    batches = take(loader_of(SOURCES[kind](folder).map(fails_on_odd, on_error="skip")), 3)
    assert [int(sample["__key__"][-1]) % 2 for batch in batches for sample in batch] == [0] * 12


def test_a_stages_on_error_overrides_the_sources_for_that_stage_alone(folder):
    with pytest.raises(SampleError, match="map failed"):
        list(Shards(folder, on_error="skip").map(fails_on_odd, on_error="raise"))
    with pytest.raises(SampleError, match="map_2 failed"):
        list(Shards(folder).map(dict, on_error="skip").map(fails_on_odd))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rng": np.random.default_rng()}, "rng must be True"),
        ({"rng": True}, "takes no rng"),
        ({"threads": 0}, "threads"),
        ({"threads": 2.5}, "threads"),
        ({"threads": 10**6}, "at most 256 threads"),
        ({"on_error": "ignore"}, '"raise" or "skip"'),
    ],
)
@pytest.mark.parametrize("stage", ["map", "select", "flat_map"])
def test_a_wrong_option_is_refused_at_once(stage, options, message):
    with pytest.raises(ConfigError, match=message):
        getattr(Stream([], split=True), stage)(lambda sample: sample, **options)


@pytest.mark.parametrize("spelled", ["png", ".png", "PNG", "jpg;png", ".jpg; .png", "jpg;PNG"])
def test_a_field_is_spelled_alike_wherever_it_is_taken(tmp_path, spelled):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.png", data := picture(size=(5, 3))), ("a.cls", b"7")]))
    shards = Shards(tmp_path / "a.tar", fields=[spelled])
    for only in spelled, [spelled], (spelled, "json"), f"{spelled} json":
        [sample] = shards.decode("pil", only=only)
        assert (sample["png"].size, sample["cls"]) == ((5, 3), b"7")
    assert list(shards.to_tuple(spelled)) == [(data,)]
    assert list(shards.rename(image=spelled).to_tuple("image")) == [(data,)]
    assert list(shards.map_dict(**{spelled: len}).to_tuple("png")) == [(len(data),)]


def test_rename_swaps_and_keeps_the_other_fields():
    source = Stream([{"__key__": "k", "a": 1, "b": 2, "c": 3}], split=True)
    assert list(source.rename(a="b", b="a", id="__key__")) == [{"__key__": "k", "id": "k", "a": 2, "b": 1, "c": 3}]
    with pytest.raises(SampleError, match=r"rename failed on sample k .*no field 'x;y', only \['a', 'b', 'c'\]"):
        list(source.rename(z="x;y"))


@pytest.mark.parametrize(
    "stage",
    [lambda s: s.decode(), lambda s: s.rename(a="cls"), lambda s: s.map_dict(cls=int), lambda s: s.to_tuple("cls")],
)
def test_a_stage_that_needs_names_says_to_come_before_to_tuple(folder, stage):
    with pytest.raises(SampleError, match="write this stage before to_tuple"):
        list(stage(Shards(folder).to_tuple("cls", "txt")))
