"""Random pipelines, through changes of ranks, workers and weights and through the service, against a plain model."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from streammix import Loader, Mix, RemoteMix, Schedule
from tests.composition.cases import Case, cases, key_of, length_of, tagged, write_data
from tests.service.serving import serving
from tests.support.runs import stored, take

pytestmark = pytest.mark.filterwarnings(
    "ignore:This state has only", "ignore:The state lacks", "ignore:The mix has other", "error:.*give other items"
)

# EXAMPLES=500 has the slow suite look further.
EXAMPLES = [12, pytest.param(int(os.environ.get("EXAMPLES", 50)), marks=pytest.mark.slow, id="more")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("composition"))


def holds_for(*strategies):
    def as_test(check):
        @pytest.mark.timeout(3000)
        @pytest.mark.parametrize("examples", EXAMPLES)
        def test(data, examples):
            # Shrinking would start workers for minutes.
            settings(max_examples=examples, phases=[Phase.generate])(given(st.just(data), *strategies)(check))()

        return test

    return as_test


def numbers_in(samples):
    assert all((one["labels"] == -one["ids"]).all() for one in samples if "ids" in one)
    return [
        n for one in samples for n in (one["ids"][one["document_ids"] >= 0].tolist() if "ids" in one else [one["n"]])
    ]


class Leg(NamedTuple):
    """`handed` is which states a rank loads: "all" of them, its "own", or rank 0's, the "first"."""

    world_size: int
    workers: int
    steps: int
    rare_weight: float
    handed: str
    steered: bool = False  # the weights are set anew after each step


legs = st.builds(
    Leg,
    st.integers(1, 3),
    st.sampled_from([0, 0, 0, 0, 2]),
    st.integers(0, 4),
    st.sampled_from([0.002, 0.03, 1]),
    st.sampled_from(["all", "all", "own", "first"]),
    st.sampled_from([False, False, True]),
)


def walk(make, planned, replays=True):
    """Each leg's batches by rank, and the last states. A leg that loads less than all states keeps what it must."""
    batches, states, before = [], None, None
    for leg in planned:
        leg = leg._replace(handed="own") if leg.handed == "first" and not replays else leg
        if before and leg.handed != "all":
            leg = leg._replace(world_size=before.world_size, workers=before.workers)
            leg = leg._replace(rare_weight=before.rare_weight) if leg.handed == "first" else leg
        saved = []
        for rank in range(leg.world_size):
            with Loader(make(leg, rank=rank, world_size=leg.world_size), num_workers=leg.workers) as loader:
                if states:
                    loader.load_state_dict(states if leg.handed == "all" else states[rank * (leg.handed == "own")])
                for step in range(leg.steps):
                    if leg.steered and step:  # by then the workers run
                        loader.set_weights(steering(step))
                    batches += [(leg._replace(steered=not replays or leg.steered), *take(loader, 1))]
                saved.append(stored(loader.state_dict()))
        states, before, replays = saved, leg, replays and not leg.steered
    return batches, states


def steering(step):
    return [(1, 0.3), (0, 1), (2, 0), (0.7, 0.2)][step % 4]


def assert_all_came_equally_often(mix, name, batches, states, case, data):
    """A single lane finishes the open passes in order."""
    wanted, served = case.build(data)[1], [one for _, batch in batches for one in batch.get(name, ())]
    with Loader(mix({"a": 0, "rare": 0, name: 7})) as loader:
        loader.load_state_dict(states)
        passes = loader.state_dict()["sources"][name]["deal"].get("next_pass", 0) + 1
        passes += -passes % 5 * (case.ending == "shuffled rows")  # a row that holds two passes is shuffled in the later
        # The next pass fills up the last batches of each key or length, so there a little more must come.
        by_tags = "_by" in case.ending and case.source[:7] != "indexed"
        while len(numbers_in(served)) < (passes + 3 * by_tags) * len(wanted):
            served += take(loader, 1)[0][name]
    if not by_tags:
        assert Counter(numbers_in(served)[: passes * len(wanted)]) == Counter(wanted * passes)
        return
    plain = tagged(case._replace(ending="none", afterwards=[]).build(data)[0])
    reference = Mix(
        {name: plain}, [passes * len(case._replace(ending="none").build(data)[1])], steps_per_epoch=1, **OPTIONS
    )
    tags = Counter(one["tag"] for one in served)
    assert set(tags.values()) == {1}
    assert {one["tag"] for one in next(iter(reference))[name] if one["n"] in wanted} <= tags.keys()


OPTIONS = {"buffer": "100kB", "collate_fn": list, "by_source": True}


@holds_for(cases, st.lists(legs, min_size=2, max_size=4))
def test_nothing_is_repeated_or_skipped_and_the_counts_are_exact(data, case, planned):
    rare = Case("uncounted", [], "none", [])
    mix = partial(Mix, {"a": case.build(data)[0], "rare": rare.build(data)[0]}, steps_per_epoch=3, **OPTIONS)
    batches, states = walk(lambda leg, **ranks: mix(weights=[1, leg.rare_weight], batch_size=6, **ranks), planned)
    for leg, batch in batches:
        if "group_by" in case.ending:
            assert len({key_of(one) for one in batch.get("a", ())}) <= 1 or case.source[:7] == "indexed"
        else:
            assert sum(map(len, batch.values())) == 6
            assert leg.steered or abs(len(batch["a"]) - 6 / (1 + leg.rare_weight)) < 1
    assert_all_came_equally_often(mix, "a", batches, states, case, data)
    assert_all_came_equally_often(mix, "rare", batches, states, rare, data)


class Rule(NamedTuple):
    """A way to make batches."""

    endings: list[str]
    options: Callable  # of the rare source's weight
    holds: Callable  # of a batch's samples


RULES = {
    "weights": Rule(
        ["none", "pack_tokens", "shuffle"],
        lambda rare: {"weights": [1, rare], "batch_size": 6},
        lambda samples: len(samples) == 6,
    ),
    "ramp": Rule(
        ["none", "pack_tokens", "sort_by"],
        lambda rare: {"weights": Schedule({0: [1, rare], 5: [0, 1], 9: [2, 1]}, ramp=True), "batch_size": 6},
        lambda samples: len(samples) == 6,
    ),
    "one source": Rule(
        ["none", "whole documents", "shuffle"],
        lambda rare: {"weights": [1, rare], "counts": [5, 2], "one_source": True},
        lambda samples: len(samples) in (5, 2),
    ),
    "length": Rule(
        ["sort_by", "sort_by and a filter"],
        lambda rare: {"weights": [1, rare], "batch_length": 30},
        lambda samples: len(samples) * max(map(length_of, samples)) <= 30,
    ),
    "length of one source": Rule(
        ["sort_by"],
        lambda rare: {"weights": [1, rare], "batch_length": 30, "one_source": True},
        lambda samples: len(samples) * max(map(length_of, samples)) <= 30,
    ),
    "key": Rule(
        ["group_by", "group_by and skips"],
        lambda rare: {"weights": [1, rare], "batch_size": 6, "by_source": False},
        lambda samples: len({one["__group__"] for one in samples}) == 1 and len(samples) <= 6,
    ),
}


@st.composite
def ruled(draw):
    rule = RULES[name := draw(st.sampled_from(list(RULES)))]
    case = draw(cases.filter(lambda case: case.source[:7] != "indexed"))._replace(
        ending=draw(st.sampled_from(rule.endings))
    )
    return name, case, Case("uncounted", [], case.ending, [])


def by_name(samples):
    return {name: [one for one in samples if one["of"] == name] for name in ("a", "rare")}


def ruled_mix(data, name, case, rare, rare_weight, **options):
    sources = {
        source: one.build(data)[0].map(lambda sample, source=source: sample | {"of": source})
        for source, one in (("a", case), ("rare", rare))
    }
    return Mix(sources, **OPTIONS | {"by_source": False} | RULES[name].options(rare_weight) | options)


@holds_for(ruled(), st.lists(legs, min_size=2, max_size=4))
def test_nothing_is_repeated_or_skipped_under_running_totals(data, drawn, planned):
    name, case, rare = drawn
    batches, states = walk(
        lambda leg, **ranks: ruled_mix(data, *drawn, leg.rare_weight, steps_per_epoch=3, **ranks), planned, False
    )
    assert all(RULES[name].holds(samples) for _, samples in batches)
    batches = [(leg, by_name(samples)) for leg, samples in batches]
    mix = partial(Mix, {"a": case.build(data)[0], "rare": rare.build(data)[0]}, steps_per_epoch=3, **OPTIONS)
    for source, one in (("a", case), ("rare", rare)):
        assert_all_came_equally_often(mix, source, batches, states, one, data)


@holds_for(ruled(), st.integers(0, 12), st.sampled_from([0, 0, 0, 2]), st.booleans())
def test_a_resume_under_running_totals_gives_the_same_batches(data, drawn, steps, workers, steered):
    def run(loader, steps):
        for step in steps:
            if steered and step % 3:
                loader.set_weights(steering(step // 2))
            yield from take(loader, 1)

    with (
        Loader(ruled_mix(data, *drawn, 0.4, steps_per_epoch=5), num_workers=workers) as unbroken,
        Loader(ruled_mix(data, *drawn, 0.4, steps_per_epoch=5), num_workers=workers) as resumed,
    ):
        list(run(unbroken, range(steps)))
        resumed.load_state_dict(stored(unbroken.state_dict()))
        later = range(steps, steps + 12)
        assert repr(list(run(resumed, later))) == repr(list(run(unbroken, later)))


@holds_for(cases, st.integers(0, 7), st.sampled_from([1, 2]))
def test_a_resume_gives_the_same_batches_and_draws(data, case, steps, lanes):
    def loader():
        return Loader(Mix([case.build(data)[0]], [4], steps_per_epoch=5, lanes=lanes, **OPTIONS))

    with loader() as unbroken, loader() as resumed:
        take(unbroken, steps)
        resumed.load_state_dict(stored(unbroken.state_dict()))
        assert repr(take(resumed, 9)) == repr(take(unbroken, 9))


@holds_for(cases, st.lists(legs, max_size=2), st.integers(1, 3))
def test_a_pass_without_padding_serves_everything_once(data, case, planned, world_size):
    source, numbers = case.build(data)
    make = partial(Mix, [source], [3], until="once", pad=False, **OPTIONS)
    served, states = [], None
    for leg in [*planned, Leg(world_size, 0, None, 0, "all")]:
        saved = []
        for rank in range(leg.world_size):
            with Loader(make(rank=rank, world_size=leg.world_size), num_workers=leg.workers) as loader:
                if states:
                    loader.load_state_dict(states)
                served += [n for batch in islice(loader, leg.steps) for n in numbers_in(batch["0"])]
                saved.append(stored(loader.state_dict()))
        states = saved
    assert Counter(served) == Counter(numbers)


@holds_for(
    cases.filter(lambda case: case.source != "stream"),  # which cannot be served
    st.lists(legs, min_size=2, max_size=3),
    st.lists(st.booleans(), min_size=3, max_size=3).filter(any),
    st.booleans(),
)
def test_any_leg_can_go_through_the_service_with_the_same_batches_and_states(data, case, planned, served, pad):
    sources = {"a": case.build(data)[0], "rare": Case("uncounted", [], "none", []).build(data)[0]}
    # RemoteMix has no live weights, but goes on from a state that has them. It replays no other counts than its own.
    planned = [
        leg._replace(steered=leg.steered and pad and not far, handed="own" if leg.handed == "first" else leg.handed)
        for leg, far in zip(planned, served, strict=False)
    ]
    ending = {"steps_per_epoch": 3} if pad else {"until": "once", "pad": False}
    planned = planned if pad else [leg._replace(handed="all", rare_weight=1, steps=leg.steps // 2) for leg in planned]

    def local(leg, **ranks):
        return Mix(sources, weights=[1, leg.rare_weight], batch_size=6, **ending, **OPTIONS, **ranks)

    def local_or_remote(leg, rank, world_size):
        if not rank:
            urls.append(servers.enter_context(serving(local(leg), streams=64)) if served[len(urls)] else None)
        if not urls[-1]:
            return local(leg, rank=rank, world_size=world_size)
        return RemoteMix(urls[-1], collate_fn=list, by_source=True, rank=rank, world_size=world_size)

    with ExitStack() as servers:
        urls = []
        assert repr(walk(local_or_remote, planned)) == repr(walk(local, planned))
