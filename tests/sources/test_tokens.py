"""`Tokens` in a mix: its rows, its order, its resumes and what it fetches."""

import os
from collections import Counter

import pytest
import torch

from streammix import Collate, Loader, Mix, RemoteMix, Stream, Tokens
from streammix.errors import ConfigError, StateError
from tests.service.serving import serving
from tests.support.bucket import Bucket
from tests.support.runs import assert_fair_at_every_step, assert_resumes_at_every_step, keys_of, run_ranks, take
from tests.support.tokens import SEPARATOR, expected_row, llmc, megatron, some_tokens, write_tokens

LENGTH = 16
SIZES = [1600, 7, 963, 320]
KEYS = [f"{number:03}.bin:{row}" for number, size in enumerate(SIZES) for row in range(size // LENGTH)]
FIELDS = ("input_ids", "document_ids", "position_ids", "targets")
SMALL_BUFFER = 18_000  # windows of 31 rows


@pytest.fixture
def files(tmp_path):
    return write_tokens(tmp_path / "a", SIZES)


@pytest.fixture
def source(tmp_path, files):
    return with_all_fields(tmp_path / "a")


def with_all_fields(urls, **options):
    return Tokens(urls, LENGTH, separator=SEPARATOR, targets="targets", **options)


def plain(batch):
    return {name: (value.dtype, value.tolist()) if torch.is_tensor(value) else value for name, value in batch.items()}


def assert_rows_are_right(batch, files):
    for place, key in enumerate(batch["__key__"]):
        assert {field: batch[field][place].tolist() for field in FIELDS} == expected_row(files, key, LENGTH)


@pytest.mark.parametrize("buffer", [1, SMALL_BUFFER, "1MB"])
def test_each_pass_has_every_row_once_with_its_ids_and_targets(source, files, buffer):
    batches = take(Loader(Mix([source], [12], buffer=buffer)), 30)
    keys = [key for batch in batches for key in batch["__key__"]]
    assert sorted(keys[:180]) == sorted(keys[180:]) == sorted(KEYS)
    assert keys[:180] != keys[180:]
    for batch in batches:
        assert_rows_are_right(batch, files)


def test_targets_without_a_separator_are_the_next_tokens(tmp_path, files):
    rows = list(Tokens(tmp_path / "a/000.bin", LENGTH, field="x", targets="y", shuffle=False))
    assert list(rows[0]) == ["__key__", "__url__", "x", "y"]
    assert torch.cat([row["y"] for row in rows]).tolist() == [*files["000.bin"][1:], -100]


@pytest.mark.parametrize("options", [{}, {"collate_fn": Collate(cu_seqlens=True)}, {"by_source": True}])
def test_a_batch_that_is_made_at_once_equals_one_of_single_rows(tmp_path, source, options):
    write_tokens(tmp_path / "b", [320, 320], lambda stem, tokens: llmc(stem, tokens, "uint32"))

    def served(stage):
        sources = {"a": stage(source), "b": stage(with_all_fields(tmp_path / "b"))}
        loader = Loader(Mix(sources, weights=[3, 1], batch_size=7, buffer=SMALL_BUFFER, **options))
        for _, batch in zip(range(30), loader, strict=False):
            parts = batch.values() if "by_source" in options else [batch]
            yield [list(plain(part).items()) for part in parts], loader.origins(), loader.origins(documents=True)
        yield [loader.stats()[figure] for figure in ("a/samples", "a/length", "b/length")]

    assert list(served(lambda source: source)) == list(served(lambda source: source.map(dict)))


def test_its_rows_share_a_batch_with_packed_ones_that_have_the_same_fields(tmp_path):
    tokens = [5, 6, SEPARATOR, 7, 8, 9, 10, SEPARATOR]
    stored = Tokens(megatron(tmp_path / "a", tokens), 4, separator=SEPARATOR, targets="targets", shuffle=False)
    texts = Stream([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9, 10]}], split=True)
    packed = texts.pack_tokens(4, field="input_ids", separator=SEPARATOR, targets="targets")
    batch = next(iter(Mix([stored, packed], [2, 2], steps_per_epoch=1)))
    for field in FIELDS:
        assert batch[field].dtype == torch.int64
        assert batch[field][:2].tolist() == batch[field][2:].tolist()


def test_each_document_of_a_row_has_an_origin_that_tells_its_place(source):
    with Loader(Mix({"a": source}, [5]), num_workers=1) as loader:
        batch = next(iter(loader))
        for key, positions, origins in zip(
            batch["__key__"], batch["position_ids"], loader.origins(documents=True), strict=True
        ):
            starts = (positions == 0).nonzero().flatten().tolist()
            assert [origin.key for origin in origins] == [f"{key}+{start}" for start in starts]
        assert loader.stats()["a/length"] == 5 * LENGTH


def test_the_order_is_the_one_that_stored_states_rest_on(source):
    batches = take(Loader(Mix({"a": source}, [3], buffer=SMALL_BUFFER)), 40)
    assert batches[0]["__key__"] + batches[-1]["__key__"] == [
        "000.bin:94",
        "000.bin:19",
        "003.bin:6",
        "002.bin:48",
        "000.bin:70",
        "003.bin:4",
    ]


def test_a_batch_draws_on_many_files(tmp_path):
    write_tokens(tmp_path, [3200] * 20)
    batches = take(Loader(Mix([Tokens(tmp_path, LENGTH)], [16], buffer=300_000)), 20)
    assert min(len(set(batch["__url__"])) for batch in batches) >= 6


def test_splits_are_contiguous_parts_of_each_file_with_exact_counts(source, files):
    train, held_out = source.split(0, 0.29), source.map(dict).split(0.29, 1)
    assert (source.count(), train.count(), held_out.count()) == (180, 29 + 17 + 5, 71 + 43 + 15)
    kept = {"000.bin": 29, "002.bin": 17, "003.bin": 5}
    assert {row["__key__"] for row in train} == {f"{name}:{row}" for name in kept for row in range(kept[name])}
    assert sorted(row["__key__"] for row in [*train, *held_out]) == sorted(KEYS)
    for buffer in (SMALL_BUFFER, "1MB"):
        batches = list(Mix([held_out], [10], until="once", buffer=buffer))
        assert sum(len(batch["__key__"]) for batch in batches) == 129
        for batch in batches:
            assert_rows_are_right(batch, files)


def test_wrong_arguments_are_refused(tmp_path, source):
    for arguments, message in [
        ({"length": 0}, "length must be"),
        ({"dtype": "float32"}, "must be an integer type"),
        ({"separator": 128_000}, "ends at 65,535"),
        ({"targets": True}, "must be the name of a field"),
        ({"targets": "input_ids"}, "names another field"),
        ({"shuffle": 1000}, "True or False"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Tokens(tmp_path / "a", **{"length": LENGTH} | arguments)
    for part, message in [((0.5, 0.5), "start < stop"), ((0, 0.001), "holds none")]:
        with pytest.raises(ConfigError, match=message):
            source.split(*part)
    with pytest.raises(ConfigError, match="split already"):
        source.split(0, 0.5).split(0, 0.5)
    with pytest.raises(ConfigError, match="Pass them to Mix"):
        Mix([Tokens(tmp_path / "a", LENGTH, seed=1)], [1])


def test_it_resumes_and_seeks_at_every_step(source):
    def make_loader():
        return Loader(Mix([source], [25], buffer=SMALL_BUFFER))

    assert_resumes_at_every_step(make_loader, 9, plain)
    sought = make_loader()
    sought.seek(11)
    assert plain(next(iter(sought))) == plain(take(make_loader(), 12)[-1])


def test_other_ranks_go_on_with_nothing_repeated_or_skipped(source):
    def make_mix(**ranks):
        return Mix([source], [7], buffer=SMALL_BUFFER, collate_fn=list, **ranks)

    batches, state = [], None
    for world_size, steps in [(2, 5), (4, 4), (1, 9), (3, 8)]:
        more, states = run_ranks(make_mix, world_size, steps, state=state)
        batches, state = batches + more, states[0]
    assert_fair_at_every_step(batches, "0", KEYS)


def test_a_resume_notices_another_length_or_split_but_not_another_place(tmp_path, source):
    loader = Loader(Mix([source], [4]))
    take(loader, 2)
    state = loader.state_dict()
    for other, difference in [(Tokens(tmp_path / "a", 8), "length=8"), (source.split(0, 0.5), r"split\(0.0, 0.5\)")]:
        with pytest.raises(StateError, match=difference):
            Loader(Mix([other], [4])).load_state_dict(state)
    expected = next(iter(loader))["__key__"]
    (tmp_path / "a").rename(tmp_path / "moved")
    moved = Loader(Mix([Tokens(tmp_path / "moved", LENGTH)], [4]))
    moved.load_state_dict(state)
    assert next(iter(moved))["__key__"] == expected


@pytest.mark.parametrize("part", [(0, 1), (0.2, 0.9)])
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_pass_goes_on_when_files_were_added_and_removed(tmp_path, files, part, world_size):
    def make_mix(**ranks):
        source = with_all_fields(tmp_path / "a").split(*part)
        return Mix([source], [4], buffer=SMALL_BUFFER, on_change="continue", **ranks)

    before, states = run_ranks(make_mix, 2, 5)
    (tmp_path / "a/002.bin").unlink()
    added = some_tokens(480, seed=9)
    files[megatron(tmp_path / "a/001b", added).name] = added.tolist()
    served = {key for batch in before for key in batch["__key__"]}
    left = {row["__key__"] for row in with_all_fields(tmp_path / "a").split(*part)} - served

    # Holes make the lanes uneven, so one may begin the next pass while another ends this one.
    after, _ = run_ranks(make_mix, world_size, (len(left) + 40) // 4 // world_size, state=states)
    keys = [key for batch in after for key in batch["__key__"]]
    assert left <= set(keys)
    assert not served & set(keys[: len(left) // 2])
    for batch in after:
        assert len(batch["__key__"]) == 4
        assert_rows_are_right(batch, files)


def test_another_length_begins_a_fresh_pass_when_asked_to_continue(tmp_path, source):
    loader = Loader(Mix([source], [4]))
    take(loader, 7)
    shorter = Tokens(tmp_path / "a", 8)
    resumed = Loader(Mix([shorter], [4], on_change="continue", collate_fn=list))
    resumed.load_state_dict(loader.state_dict())
    assert len(set(keys_of(take(resumed, 90)))) == shorter.count() == 360


def test_from_a_bucket_each_byte_is_fetched_once_through_faults_and_a_small_source_is_kept(tmp_path, files):
    with Bucket(tmp_path) as bucket:
        remote = with_all_fields(f"{bucket.url}/a/*")
        bucket.fail_next(2, "cut", method="GET")
        with Loader(Mix({"a": remote}, [60])) as loader:
            batches = take(loader, 9)
            assert loader.stats()["a/bytes"] < 1.05 * 2 * sum(SIZES)
    assert Counter(key for batch in batches for key in batch["__key__"]) == dict.fromkeys(KEYS, 3)
    for batch in batches:
        assert_rows_are_right(batch, files)


def test_the_service_gives_the_same_batches(source):
    mix = Mix([source], [5], steps_per_epoch=4)
    with serving(mix) as url, Loader(RemoteMix(url)) as remote, Loader(mix) as local:
        assert list(map(plain, remote)) == list(map(plain, local))
        assert remote.origins(documents=True) == local.origins(documents=True)


@pytest.mark.slow
def test_one_lane_of_thousands_starts_far_into_a_trillion_tokens_within_its_buffer(tmp_path):
    first = tmp_path / "00000.bin"
    some_tokens(8192).astype("uint16").tofile(first)
    os.truncate(first, 200_000_000)
    for number in range(1, 10_000):
        os.link(first, tmp_path / f"{number:05}.bin")
    source = Tokens(tmp_path, 2048, dtype="uint16")
    assert source.count() == 10_000 * (10**8 // 2048)

    with Loader(Mix([source], [16], rank=5000, world_size=8192, buffer="64MB", collate_fn=list)) as loader:
        loader.seek(3000)
        assert len(set(keys_of(take(loader, 1)))) == 16
        assert loader.stats()["0/bytes"] <= 66e6
