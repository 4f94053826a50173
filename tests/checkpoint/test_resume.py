"""Exact and elastic resume."""

import io
import json
import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from streammix import Loader, Mix, Schedule, Shards
from streammix.errors import StateError
from tests.support.runs import assert_fair_at_every_step, assert_resumes_at_every_step, keys_of, run_ranks, stored, take
from tests.support.shards import write_source
from tests.support.states import opened

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def augment(sample):
    return sample | {"noise": random.random()}


def tokenise(sample):
    return sample | {"ids": [random.randrange(99) for _ in sample["txt"][::12]]}


def fail_on_some(sample):
    return sample | {"ratio": 1 / (int(sample["__key__"][-2:]) % 7)}


STAGES = {
    "raw": lambda source: source,
    "augmented": lambda source: source.decode().map(augment),
    "filtered": lambda source: source.select(lambda sample: random.random() < 0.5),
    "dropping": lambda source: source.map(lambda sample: sample if len(sample["txt"]) % 3 else None),
    "skipping": lambda source: source.map(fail_on_some),
    "packed": lambda source: source.map(tokenise).pack_tokens(50, field="ids", separator=0).map(augment),
}
KINDS = {"plain": None, "gz": "gz", "mixed": [None, "zst", None]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    keys = {name: write_source(root / name, [30, 4, 26], compress=compress) for name, compress in KINDS.items()}
    return root, keys | {"large": write_source(root / "large", [200, 150, 250])}


def mix_of(root, name, index, counts=(9, 2), stage="raw", **options):
    source = Shards(root / name, index=index, on_error="skip" if stage == "skipping" else "raise")
    small = [{"__key__": f"small-{number}"} for number in range(5)]
    options = {"steps_per_epoch": 4, "buffer": "150kB", "collate_fn": list} | options
    return partial(Mix, {"a": STAGES[stage](source), "b": small}, counts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("name", ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gz", "mixed"))])
def test_every_kind_of_source_and_stage_resumes_at_every_step(data, name, index, stage):
    """Ten steps pass step 0, mid-window, an epoch's last step, later epochs, and both sources' wrapping."""
    make = mix_of(data[0], name, index, stage=stage, lanes=2 if name == "plain" else None)
    assert_resumes_at_every_step(lambda: Loader(make()), 10, repr)


@pytest.mark.slow
def test_workers_that_prefetch_resume_after_the_last_batch_received(data):
    make = mix_of(data[0], "plain", False, stage="augmented")
    assert_resumes_at_every_step(lambda: Loader(make(), num_workers=2), 3)


@pytest.mark.slow
def test_weights_and_schedules_resume_at_every_step(data):
    weights = Schedule({0: [1, 2], 3: [0, 1], 5: [5, 0.3]})
    make = mix_of(data[0], "plain", True, None, weights=weights, batch_size=7, lanes=3)
    assert_resumes_at_every_step(lambda: Loader(make()), 8)


@pytest.mark.parametrize(("steps", "rest"), [(0, 4), (1, 3), (4, 4), (7, 1)])
def test_only_the_first_epoch_after_a_resume_is_short(data, steps, rest):
    make = mix_of(data[0], "plain", True)
    loader = Loader(make())
    loader.load_state_dict(run_ranks(make, 1, steps)[1])
    iter(loader)  # never used, as Lightning does
    loader.set_epoch(0)
    assert [len(list(loader)) for _ in range(3)] == [rest, 4, 4]


@pytest.mark.parametrize("index", [True, False])
def test_packed_rows_lose_no_token_across_topologies(tmp_path, index):
    keys = write_source(tmp_path, [25, 15], name="a")
    documents = {key: list(range(100 * number, 100 * number + 3 + number * 7 % 60)) for number, key in enumerate(keys)}
    source = Shards(tmp_path, index=index).map(lambda sample: {"ids": documents[sample["__key__"]]})
    make = partial(Mix, [source.pack_tokens(1, field="ids")], steps_per_epoch=4, buffer="100kB")
    tokens, states = [], None
    for world_size, steps in [(2, 3), (3, 2), (4, 1)]:
        batches, states = run_ranks(partial(make, [13]), world_size, steps, state=states)
        tokens += torch.cat([batch["ids"] for batch in batches]).flatten().tolist()
    everything = [token for document in documents.values() for token in document]
    passes = opened(run_ranks(partial(make, [1]), 1, 0, state=states)[1][0])["sources"]["0"]["assignment"]["passes"][
        "first"
    ]
    [rest], _ = run_ranks(partial(make, [passes * len(everything) - len(tokens)]), 1, 1, state=states)
    assert Counter(tokens + rest["ids"].flatten().tolist()) == dict.fromkeys(everything, passes)


@pytest.mark.slow
@pytest.mark.parametrize("index", [True, False])
def test_pinned_lanes_give_the_same_batches_on_any_topology_up_to_a_change_of_counts(data, index):
    make = mix_of(data[0], "large", index, Schedule({0: [9, 2], 30: [3, 3]}), "augmented", lanes=6)
    unbroken, _ = run_ranks(make, 1, 30)
    batches, states = [], None
    for world_size, workers, steps in [(1, 2, 5), (3, 2, 3), (2, 0, 4), (1, 3, 8)]:
        more, states = run_ranks(make, world_size, steps, workers=workers, state=states)
        batches += more
    assert batches == unbroken
    later, _ = run_ranks(partial(make, lanes=None), 4, 11, state=states)
    assert [len(batch) for batch in later] == [11] * 40 + [6] * 4


def test_one_ranks_state_is_enough_for_computable_sources(data):
    root, keys = data
    make, batches, state = mix_of(root, "plain", True, stage="augmented"), [], None
    for world_size in (3, 2, 2, 4, 1):
        more, [state, *_] = run_ranks(make, world_size, 3, state=state)
        batches += more
        assert_fair_at_every_step(batches, "a", keys["plain"], len(batches))


@pytest.mark.parametrize(("index", "stage"), [(False, "raw"), (True, "filtered"), (True, "packed"), (True, "dropping")])
def test_a_rank_without_its_cursors_replays_or_refuses(data, index, stage):
    make = mix_of(data[0], "plain", index, stage=stage)
    unbroken, _ = run_ranks(make, 2, 9)
    _, [first, _] = run_ranks(make, 2, 5)
    with pytest.warns(UserWarning, match="replays them"):
        assert repr(run_ranks(make, 2, 4, state=first)[0]) == repr(unbroken[10:])
    with pytest.raises(StateError, match=r"'a' needs the cursors of all 2 lanes.*every rank's state"):
        run_ranks(make, 3, 1, state=first)


@pytest.mark.parametrize("index", [True, False])
def test_sources_go_on_from_where_they_stood_under_a_new_recipe(data, index):
    root, keys = data
    large, plain, added = (Shards(root / name, index=index) for name in ("large", "plain", "large"))
    make = partial(Mix, steps_per_epoch=4, buffer="300kB", collate_fn=list)
    first, states = run_ranks(partial(make, {"a": large, "b": plain}, [10, 5]), 2, 5)
    second, states = run_ranks(partial(make, {"c": added, "a": large}, [3, 20]), 2, 5, state=states)
    third, _ = run_ranks(partial(make, {"a": large, "c": added}, [30, 3]), 1, 10, state=states)
    assert {len(keys_of([batch], "a")) for batch in second} == {20}
    assert sorted(keys_of(first + second + third, "a")) == keys["large"]
    assert len(set(keys_of(second + third, "c"))) == 60


def test_each_rank_can_change_the_counts_of_an_uncounted_source_from_its_own_state(data):
    _, states = run_ranks(mix_of(data[0], "large", False), 2, 5)
    unbroken, _ = run_ranks(mix_of(data[0], "large", False), 2, 9)
    for rank, state in enumerate(states):
        loader = Loader(mix_of(data[0], "large", False, (18, 1))(rank=rank, world_size=2))
        loader.load_state_dict(state)
        assert keys_of(take(loader, 2), "a") == keys_of(unbroken[10 + rank :: 2], "a")


@pytest.mark.parametrize("index", [True, False])
def test_the_saved_geometry_wins_and_shards_may_move(data, tmp_path, index):
    make = mix_of(data[0], "large", index)
    unbroken, (_, states) = run_ranks(make, 1, 9)[0], run_ranks(make, 1, 5)
    shutil.copytree(data[0] / "large", tmp_path / "moved")
    resumed, _ = run_ranks(mix_of(tmp_path, "moved", not index, buffer="9MB"), 1, 4, state=states)
    assert keys_of(resumed) == keys_of(unbroken[5:])


def test_a_state_that_does_not_fit_is_refused_with_what_differs(data):
    root, _ = data
    make = mix_of(root, "plain", False)
    _, [state] = run_ranks(make, 1, 2)
    for mix, given_state, message in [
        (mix_of(root, "large", False)(), state, r"'a' is not the data.*3 replaced \(000.tar, "),
        (make(seed=1), state, "seed=0, but this mix has seed=1"),
        (Mix({"x": range(3)}, [1]), state, r"sources \['a', 'b'\]"),
        (make(), state | {"step": 3}, "damaged.*saved at step 2"),
        (make(), state | {"state": state["state"][:-8]}, "damaged"),
        (make(), state | {"state": state["state"].swapcase()}, "damaged"),
        (make(), {key: value for key, value in state.items() if key != "state"}, "damaged.*no text"),
        (make(), state | {"format": 4}, "format 4.*Upgrade"),
        (make(), {"model": 1}, r"what state_dict\(\) returned"),
        (make(), [], "empty"),
        (make(), [state, run_ranks(make, 1, 3)[1][0]], "steps 2 and 3"),
    ]:
        with pytest.raises(StateError, match=message):
            Loader(mix).load_state_dict(given_state)


@pytest.mark.slow
def test_a_state_is_small_plain_and_does_not_grow(data):
    loader, sizes = Loader(mix_of(data[0], "plain", False, lanes=8)()), []
    for steps in (8, 200):
        take(loader, steps)
        sizes.append(len(json.dumps(state := loader.state_dict())))
    torch.save(state, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True) == state == stored(state)
    assert sizes[1] < sizes[0] + 100 < 16_000


@pytest.mark.parametrize(("workers", "steps"), [(0, 3), (2, 0), (2, 3)])
def test_torchdata_resumes_a_mix(data, workers, steps):
    def make(**options):
        mix = mix_of(data[0], "plain", False, stage="augmented", steps_per_epoch=7, **options)()
        return mix, StatefulDataLoader(mix, batch_size=None, num_workers=workers)

    mix, loader = make()
    mix.set_epoch(1)
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    state, (_, resumed) = loader.state_dict(), make()
    resumed.load_state_dict(state)
    rest = list(batches)
    assert list(resumed) == rest
    assert len(rest) == 7 - steps
    if not workers:  # torchdata is slow to stop workers that failed
        _, elsewhere = make(rank=1, world_size=2)
        elsewhere.load_state_dict(state)
        with pytest.raises(StateError, match=r"streammix\.Loader can change them"):
            list(elsewhere)


STORED = Path(__file__).parents[1] / "stored" / "state-1"


def stored_mix(**options):
    """One source of each kind, on the shards stored beside the state."""
    plain, packed = STORED / "plain", STORED / "compressed"
    sources = {
        "counted": Shards(plain, index=True).map(augment),
        "uncounted": Shards(plain, index=False),
        "counted-gz": Shards(packed, index=True),
        "uncounted-gz": Shards(packed, index=False),
        "packed": Shards(plain).map(tokenise).pack_tokens(9, field="ids"),
        "list": [{"__key__": str(number)} for number in range(5000)],
    }
    weights = [3, 2.5, 2, 2, 1, 0.7]
    return Mix(sources, weights=weights, batch_size=11, steps_per_epoch=5, buffer="300kB", collate_fn=list, **options)


def outline(batches):
    return [
        " ".join(f"{s['__key__']}:{s.get('noise', 0):.3f}:{int(sum(s.get('ids', ())))}" for s in b) for b in batches
    ]


def test_a_stored_state_of_format_1_goes_on_with_the_same_batches():
    example = json.loads((STORED / "example.json").read_text())
    batches, _ = run_ranks(stored_mix, 3, 8, state=example["states"])
    assert outline(batches) == example["batches on 3 ranks"]


@pytest.mark.filterwarnings("ignore:The state lacks")
@pytest.mark.parametrize("steps", [0, 1])
def test_states_that_are_saved_soon_after_a_replay_go_on_over_other_ranks(tmp_path, steps):
    keys = write_source(tmp_path / "a", [120], payload=(20, 20))

    def make(lanes=4, **ranks):
        return Mix(
            [Shards(tmp_path / "a", index=False)], [2], steps_per_epoch=99, lanes=lanes, collate_fn=list, **ranks
        )

    before, states = run_ranks(make, 2, 5)
    replayed, states = run_ranks(make, 2, steps, state=states[0])
    after, _ = run_ranks(lambda **ranks: make(None, **ranks), 1, 50 - 2 * steps, state=states)
    assert sorted(keys_of(before + replayed + after)) == keys


@pytest.mark.parametrize("rare", [0.01, 0.03])
def test_ranks_with_their_own_states_agree_though_only_some_drew_from_a_source(tmp_path, rare):
    keys = write_source(tmp_path / "a", [90], payload=(20, 20))
    sources = {"rare": Shards(tmp_path / "a", index=False), "web": [{"__key__": n} for n in range(99)]}

    def make(weight, **ranks):
        return Mix(sources, weights=[weight, 1], batch_size=6, steps_per_epoch=99, collate_fn=list, **ranks)

    served, states = run_ranks(lambda **ranks: make(rare, **ranks), 3, 4)
    assert 0 < len(keys_of(served, "rare")) < 3
    for rank in range(3):
        (loader := Loader(make(1, rank=rank, world_size=3))).load_state_dict(states[rank])
        served += take(loader, 5)
        states[rank] = loader.state_dict()
    served += run_ranks(lambda **ranks: make(1, **ranks), 1, 50, state=states)[0]
    assert sorted(keys_of(served, "rare")[:180]) == sorted(keys * 2)
