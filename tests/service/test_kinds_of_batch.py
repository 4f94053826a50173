"""Pools, running totals and large jobs give through the service what they give locally."""

import io
import json
from functools import partial

import numpy as np
import pytest
import torch

from streammix import Collate, Loader, Mix, Schedule, Shards
from streammix.errors import ConfigError, StateError
from tests.service.kinds import KINDS, fragments, mix_of
from tests.service.serving import ask, batches_of, cursors_in, make_mix, members, remote, serving
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import write_source


def assert_served_as_locally(local, world_sizes, steps, states=None):
    """Returns the batches of each leg, and the last states."""
    legs = []
    with serving(local()) as url:
        for world_size in world_sizes:
            expected = run_ranks(local, world_size, steps, state=states)
            assert repr(run_ranks(partial(remote, url), world_size, steps, state=states)) == repr(expected)
            legs, states = [*legs, expected[0]], expected[1]
    return legs, states


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_states_are_the_local_ones_over_several_changes_of_lanes(folder, kind):
    assert_served_as_locally(partial(mix_of, kind, folder), (4, 2, 3, 1, 1), 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_tar_reader_goes_on_from_every_cursor(folder, kind):
    with serving(mix_of(kind, folder)) as url:
        cursors = cursors_in(ask(url, "/v1/stream?batches=16")[1])
        assert [cursors_in(ask(url, "/v1/stream?batches=1", one)[1])[0] for one in cursors[:-1]] == cursors[1:]


def test_a_batchs_key_arrives(folder):
    with serving(mix_of("group_by", folder)) as url:
        for batch in batches_of(remote(url), 6):
            assert {one["__group__"] for one in batch} == {(len(batch[0]["txt"]) % 3, "x")}
        tar = members(ask(url, "/v1/stream?batches=1")[1])
    groups, texts = ([data for name, data in tar if name.endswith(field)] for field in ("__group__", "txt"))
    assert list(map(json.loads, groups)) == [[len(texts[0]) % 3, "x"]] * 8


def test_each_sources_length_arrives(folder):
    with serving(mix_of("batch_length", folder)) as url, Loader(remote(url)) as loader:
        samples, stats = [one for batch in take(loader, 9) for one in batch], loader.stats()
    for name in "ab":
        assert stats[f"{name}/length"] == sum(len(one["txt"]) for one in samples if one["__source__"] == name) > 0


@pytest.mark.slow
@pytest.mark.parametrize("index", [True, False])
def test_few_long_documents_are_shared_among_more_lanes(tmp_path, index):
    write_source(tmp_path / "books", [2], payload=(50_000, 90_000))
    books = Shards(tmp_path / "books", index=index).flat_map(fragments)
    legs, _ = assert_served_as_locally(partial(Mix, [books], [4], steps_per_epoch=9, collate_fn=list), (6, 4, 5), 2)
    keys = [one["__key__"] for batches in legs for batch in batches for one in batch]
    assert len(set(keys)) == len(keys) == 4 * 2 * (6 + 4 + 5)


def test_weights_are_not_set_remotely_but_a_steered_state_goes_on(folder):
    local = partial(make_mix, folder, None, weights=[1, 1], batch_size=8)
    with serving(local()) as url, Loader(remote(url)) as loader:
        with pytest.raises(ConfigError, match=r"cannot change its weights: .* Use a Schedule at the server"):
            loader.set_weights({"a": 1, "b": 0})
        assert take(loader, 2) == batches_of(local(), 2)
    with Loader(local()) as loader:
        loader.set_weights({"a": 1, "b": 7})
        take(loader, 3)
        legs, _ = assert_served_as_locally(local, (1, 3), 3, loader.state_dict())
    assert {len(keys_of([batch], "b")) for batches in legs for batch in batches} == {7}


def assert_one_rank_resumes(local, world_sizes):
    state = None
    with serving(local(), lanes=1024) as url:
        for world_size in world_sizes:
            results = []
            for make in local, partial(remote, url):
                with Loader(make(rank=world_size - 1, world_size=world_size)) as loader:
                    if state:
                        loader.load_state_dict(state)
                    results.append((take(loader, 3), json.dumps(loader.state_dict())))
            assert results[0] == results[1]
            state = json.loads(results[1][1])


@pytest.mark.slow
def test_a_mix_of_100_sources_resumes_from_1016_lanes_on_1024():
    sources = [range(10**8 + 977 * number) for number in range(100)]
    assert_one_rank_resumes(partial(Mix, sources, [4] * 100, steps_per_epoch=1000, collate_fn=list), (1016, 1024))


@pytest.mark.slow
def test_a_schedule_of_2000_entries_is_served():
    counts = Schedule({step: [1 + (step + number) % 3 for number in range(3)] for step in range(2000)})
    assert_one_rank_resumes(partial(Mix, [range(10**6)] * 3, counts, steps_per_epoch=9, collate_fn=list), (8, 6))


def test_a_plan_too_large_for_a_cursor_is_refused_at_start_up(folder, monkeypatch):
    monkeypatch.setattr("streammix.service.protocol._LARGEST_EXPANDED", 1000)
    with pytest.raises(StateError, match="Give a Schedule fewer entries"), serving(mix_of("long schedule", folder)):
        pass


def test_packed_rows_come_with_their_ragged_images_and_the_names_of_their_documents(folder):
    def chat(sample):
        number = int(sample["__key__"][-1])
        return {"ids": [number] * (2 + number), "images": [torch.full((3, 1 + number, 2), number)] * (number % 3)}

    def served(mix):
        with Loader(mix) as loader:
            return [(batch, loader.origins(documents=True)) for batch in loader]

    chats = Shards(folder / "a").map(chat).pack_tokens(16, field="ids", whole=True, targets="next", keep="images")
    text = Shards(folder / "a").map(chat).pack_tokens(16, field="ids", targets="next")
    collate = Collate(cu_seqlens=True, lists="images")
    local = Mix({"chats": chats, "text": text}, [2, 1], steps_per_epoch=3, collate_fn=collate)
    expected = served(local)
    with serving(local) as url:
        assert repr(served(remote(url, collate_fn=collate))) == repr(expected)
        in_tar = [data for name, data in members(ask(url, "/v1/stream?batches=3")[1]) if name.endswith(".images")]
    rows = [images for batch, _ in expected for images in batch["images"][:2]]
    for data, images in zip(in_tar, rows, strict=True):
        arrays = np.load(io.BytesIO(data)).values() if images else json.loads(data)
        assert [array.tolist() for array in arrays] == [image.tolist() for image in images]
    assert any(len(images) > 1 for batch, _ in expected for images in batch["images"])
    assert any(len(documents) > 1 for _, rows in expected for documents in rows)
