"""One sample to any number of them."""

import itertools

import pytest

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError
from streammix.stages import barren
from tests.support.runs import assert_resumes_at_every_step, run_ranks, stored, take
from tests.support.shards import write_source


@pytest.fixture
def shards(tmp_path):
    write_source(tmp_path / "a", [4, 3])
    return Shards(tmp_path / "a", shuffle=False)


def loader_of(source, count=3, **options):
    return Loader(Mix({"a": source}, [count], steps_per_epoch=50, collate_fn=list), **options)


def thirds(sample):
    return [(sample["__key__"], part) for part in range(3)]


def fails_after_one(sample):
    yield sample["__key__"], 0
    if sample["__key__"] == "a-000-00002":
        raise OSError("no such segment")
    yield sample["__key__"], 1


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_names_the_sample_and_the_last_state_goes_on_once_it_is_mended(shards, threads):
    with loader_of(shards.flat_map(fails_after_one, threads=threads), num_workers=1) as loader:
        first = take(loader, 1)
        with pytest.raises(SampleError, match=r"^a: flat_map failed on sample a-000-00002 of .*000.tar .*no such") as e:
            take(loader, 1)
        state = stored(loader.state_dict())
    assert (e.value.source, e.value.key, e.value.url[-9:]) == ("a", "a-000-00002", "a/000.tar")
    assert 'on_error="skip" to flat_map' in str(e.value)
    mended = loader_of(shards.flat_map(fails_after_one, threads=threads, on_error="skip"))
    mended.load_state_dict(state)
    served = [(key[-1], part) for batch in first + take(mended, 1) for key, part in batch]
    assert served == [("0", 0), ("0", 1), ("1", 0), ("1", 1), ("2", 0), ("3", 0)]
    assert [skip.key for skip in mended.skips()] == ["a-000-00002"]


@pytest.mark.parametrize("result", [None, 7, "text", b"bytes", {"a": 1}])
def test_what_is_no_iterable_of_samples_is_refused(shards, result):
    with pytest.raises(
        SampleError, match=rf"a: flat_map failed on sample a-000-00000 .*gave a {type(result).__name__}"
    ):
        take(loader_of(shards.flat_map(lambda _: result)), 1)


def test_a_dict_that_is_changed_and_yielded_again_gives_different_samples(shards):
    def reusing(sample):
        for sample["part"] in range(3):
            yield sample

    assert [sample["part"] for sample in take(loader_of(shards.flat_map(reusing)), 1)[0]] == [0, 1, 2]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_million_outputs_are_made_as_they_are_served(shards, threads):
    class Output(int):
        alive = most = 0

        def __init__(self, _):
            Output.alive += 1
            Output.most = max(Output.most, Output.alive)

        def __del__(self):
            Output.alive -= 1

    source = shards.flat_map(lambda _: map(Output, range(10**6)), threads=threads)
    with loader_of(source, 500) as loader, loader_of(source, 500) as resumed:
        firsts = [int(batch[0]) for batch in itertools.islice(loader, 20)]
        resumed.load_state_dict(stored(loader.state_dict()))
        assert [*firsts, take(resumed, 1)[0][0]] == list(range(0, 10_500, 500))
    assert Output.most < 4000


BARREN = {
    "no outputs": lambda s: s.flat_map(lambda _: []),
    "outputs that are all filtered out": lambda s: s.flat_map(thirds).select(lambda _: False),
    "endless Nones": lambda s: s.flat_map(lambda _: itertools.repeat(None)),
    "endless outputs that are filtered out": lambda s: s.flat_map(lambda _: itertools.count()).select(lambda _: False),
    "endless outputs that give none": lambda s: s.flat_map(lambda _: itertools.count()).flat_map(lambda _: ()),
    "endless failures": lambda s: s.flat_map(lambda _: itertools.count()).map(len, on_error="skip"),
    "endless empty documents": lambda s: s.flat_map(lambda _: itertools.repeat({"t": []})).pack_tokens(4, field="t"),
}


@pytest.mark.parametrize("stages", BARREN)
@pytest.mark.parametrize("endless", [False, True])
def test_a_stage_that_keeps_giving_nothing_ends_in_an_error(shards, monkeypatch, stages, endless):
    monkeypatch.setattr(barren, "MOST_REJECTED", 300)
    source = Stream(lambda: ({"__key__": n} for n in itertools.count()), split=True) if endless else shards
    with pytest.raises(SampleError, match=r"^a: .*(Check the (stages|filter)|past the ceiling)"):
        take(loader_of(BARREN[stages](source)), 1)


@pytest.mark.slow
def test_nested_outputs_resume_at_every_step(shards):
    source = shards.flat_map(thirds).flat_map(lambda one, rng: [(*one, rng.random())] * one[1], rng=True, threads=2)
    assert_resumes_at_every_step(lambda: loader_of(source, 2), 12)


def test_a_half_served_sample_is_finished_on_other_ranks(shards):
    def make(**ranks):
        return Mix([shards.flat_map(thirds)], [1], steps_per_epoch=9, collate_fn=list, **ranks)

    before, states = run_ranks(make, 2, 4)
    after, _ = run_ranks(make, 1, 13, state=states)
    assert sorted(one for batch in before + after for one in batch) == sorted(shards.flat_map(thirds))


def test_it_cannot_follow_packing(shards):
    with pytest.raises(ConfigError, match="Write flat_map first"):
        shards.pack_tokens(4, field="ids").flat_map(thirds)
