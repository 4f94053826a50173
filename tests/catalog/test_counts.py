"""`count()`, and the counts that lie beside public shards."""

import json

import pytest

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError
from tests.support.bucket import Bucket
from tests.support.runs import keys_of, take
from tests.support.shards import write_rows, write_source


@pytest.fixture
def keys(tmp_path):
    return write_source(tmp_path, [10, 20])


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("streammix.catalog.lengths.LARGEST_SCAN", 1000)
    monkeypatch.setattr("streammix.catalog.lengths.COUNTED_FREELY", 1000)


def write_sizes(folder, *counts):
    (folder / "sizes.json").write_text(json.dumps({f"{n:03}.tar": count for n, count in enumerate(counts)}))


def write_stats(folder, *counts):
    for number, count in enumerate(counts):
        (folder / f"{number:03}_stats.json").write_text(json.dumps({"count": 99, "successes": count}))


@pytest.mark.parametrize("write", [write_sizes, write_stats])
def test_an_index_comes_first_then_the_counts_beside_the_shards(tmp_path, keys, write):
    write(tmp_path, 11, 22)
    with Bucket(tmp_path) as bucket:
        assert Shards(f"{bucket.url}/00{{0,1}}.tar").count() == 33
        assert bucket.bytes_sent < 1000
    assert Shards(tmp_path / "001.tar").select(bool).count() == 22
    assert Shards(tmp_path, index=True).count() == Shards(tmp_path).count() == 30


@pytest.mark.parametrize("text", ['{"000.tar": 5}', '{"000.tar": 5, "001.tar": -1}', "[5, 5]", "<html>", ""])
def test_counts_that_are_partial_or_no_counts_lead_to_a_scan(tmp_path, keys, text):
    (tmp_path / "sizes.json").write_text(text)
    assert Shards(tmp_path).count() == 30


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl.zst"])
def test_rows_are_counted(tmp_path, suffix):
    write_rows(tmp_path, [[{"a": 1}] * 7, [{"a": 2}] * 4], suffix)
    assert Shards(tmp_path, index=False).count() == 11


@pytest.mark.parametrize("counts", [(10, 20), (3, 3), (45, 45)])
def test_a_believed_count_sets_the_epochs_length_and_never_repeats_or_loses_a_sample(tmp_path, keys, large, counts):
    with pytest.raises(ConfigError, match="would scan"):
        Mix([Shards(tmp_path)], [3])
    write_stats(tmp_path, *counts)
    with Loader(Mix([Shards(tmp_path)], [3], collate_fn=list)) as loader:
        assert len(loader) == sum(counts) // 3
        assert sorted(keys_of(take(loader, 10))) == sorted(keys_of(take(loader, 10))) == keys


def test_a_mix_believes_no_count_under_once_or_where_it_would_scan(tmp_path, keys, request):
    write_sizes(tmp_path, 3, 3)
    small = Shards(tmp_path / "000.tar")
    assert len(Mix([small], [1])) == 10
    request.getfixturevalue("large")
    assert sum(map(len, Mix([Shards(tmp_path)], [4], until="once", pad=True, collate_fn=list))) == 32
    assert sum(map(len, Mix([Shards(tmp_path)], [4], until="once", collate_fn=list))) == 30


@pytest.mark.parametrize("options", [{}, {"until": "once"}])
def test_a_scan_in_one_machines_cache_does_not_change_its_plan(tmp_path, keys, large, options):
    write_sizes(tmp_path, 10, 20)
    before = Mix([Shards(tmp_path)], [3], collate_fn=list, **options)
    Shards(tmp_path, index=True)
    after = Mix([Shards(tmp_path)], [3], collate_fn=list, **options)
    assert Loader(after).state_dict() == Loader(before).state_dict()
    assert list(after) == list(before)


def test_a_state_that_was_saved_on_a_counted_source_stays_counted(tmp_path, keys, large):
    write_sizes(tmp_path, 10, 20)
    counted, believed = (Loader(Mix([Shards(tmp_path, index=index)], [3], collate_fn=list)) for index in (True, None))
    take(counted, 4)
    believed.load_state_dict(counted.state_dict())
    assert take(believed, 12) == take(counted, 12)
