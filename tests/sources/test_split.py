"""Splits are disjoint and complete, and a sample never changes its part."""

import shutil

import pytest

from streammix import Indexed, IndexedShards, Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError
from streammix.stages.subsets import hash_of
from tests.support.bucket import Bucket
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import write_rows, write_source

SIZES = [30, 3, 27]
PARTS = [(0, 0.5), (0.5, 0.8), (0.8, 1)]


def write(folder, kind, name="a"):
    if kind.startswith("tar"):
        write_source(folder, SIZES, name=name, payload=(20, 20_000), compress=kind.partition(".")[2] or None)
        return
    files = [[{"id": f"{name}-{file}-{row}", "speaker": row % 9} for row in range(n)] for file, n in enumerate(SIZES)]
    write_rows(folder, files, f".{kind}")


def ids(source):
    return sorted(sample.get("id", sample["__key__"]) for sample in source)


def test_the_hash_and_what_is_hashed_never_change(tmp_path):
    assert [hash_of(text) for text in ("", "a17", "7", "000.parquet:3", "grüße/\udcff")] == [
        0.8931675160897388,
        0.3255981649027303,
        0.903565871251404,
        0.5350349090084549,
        0.4384530442042375,
    ]
    write(tmp_path / "tar", "tar")
    write(tmp_path / "parquet", "parquet")
    write(tmp_path / "jsonl", "jsonl")
    assert ids(Shards(tmp_path / "tar").split(0.95, 1)) == [
        "a-000-00005",
        "a-000-00014",
        "a-000-00019",
        "a-002-00006",
        "a-002-00009",
        "a-002-00025",
    ]
    assert ids(Shards(tmp_path / "parquet").split(0.95, 1)) == [
        "a-0-11",
        "a-0-21",
        "a-0-23",
        "a-2-1",
        "a-2-17",
        "a-2-23",
    ]
    assert ids(Shards(tmp_path / "jsonl").split(0.95, 1)) == ["a-1-0", "a-2-11", "a-2-17", "a-2-3", "a-2-4"]
    assert {row["speaker"] for row in Shards(tmp_path / "jsonl").split(0.5, 1, by="speaker")} == {0, 1, 3, 5, 7, 8}


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet", "jsonl", "jsonl.zst"])
def test_parts_are_disjoint_and_complete_counted_or_not_and_stay_so_when_the_data_moves_and_grows(tmp_path, kind):
    write(tmp_path / "old", kind)
    counted = Shards(tmp_path / "old", index=True)
    parts = [ids(counted.split(*part)) for part in PARTS]
    assert all(parts)
    assert sorted(id for part in parts for id in part) == ids(counted)

    # The common folder moves up, so each row's __key__ changes.
    shutil.move(tmp_path / "old", tmp_path / "corpus" / "2024")
    write(tmp_path / "corpus" / "2025", kind, name="b")
    grown = Shards(f"{tmp_path}/corpus/*/*", index=False, seed=5)
    later_parts = [ids(grown.split(*part)) for part in PARTS]
    assert [[id for id in part if id.startswith("a")] for part in later_parts] == parts
    assert sorted(id for part in later_parts for id in part) == ids(grown)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("tar", {}), ("tar", {"lazy": "txt"}), ("tar", {"lazy": "txt", "index": False}), ("jsonl", {})],
)
def test_a_run_stays_within_its_part_when_it_goes_on_with_other_shards(tmp_path, kind, options):
    def loader():
        part = Shards(f"{tmp_path}/*/*", **options).split(0, 0.5)
        return Loader(Mix([part], [3], until="once", buffer=600_000, on_change="continue", collate_fn=list))

    write(tmp_path / "2024", kind)
    with loader() as first:
        served = ids(sample for batch in take(first, 3) for sample in batch)
        state = first.state_dict()
    (tmp_path / "2024" / f"000.{kind}").unlink()
    write(tmp_path / "2025", kind, name="b")
    with loader() as resumed:
        resumed.load_state_dict(state)
        later = ids(sample for batch in resumed for sample in batch)
    assert later == sorted(set(ids(Shards(f"{tmp_path}/*/*").split(0, 0.5))) - set(served))


def test_files_have_the_same_parts_on_a_disk_and_behind_links_that_quote_their_names(tmp_path):
    write(tmp_path / "rows", "jsonl")
    for file, name in zip(sorted((tmp_path / "rows").iterdir()), ["a b", "a%20c", "été=1"], strict=True):
        file.rename(file.with_stem(name))
    with Bucket(tmp_path) as bucket:
        assert ids(Shards(f"{bucket.url}/rows/").split(0.5, 1)) == ids(Shards(tmp_path / "rows").split(0.5, 1))


def test_indexed_shards_are_split_only_in_a_way_that_agrees_with_shards(tmp_path):
    write(tmp_path, "jsonl")
    indexed = Indexed(IndexedShards(tmp_path))
    assert ids(indexed.split(0, 0.5, by="id")) == ids(Shards(tmp_path).split(0, 0.5, by="id"))
    for by in (None, "__key__"):
        with pytest.raises(ConfigError, match=r"Write Shards\(urls\)\.split"):
            indexed.split(0, 0.5, by=by)


def test_by_keeps_a_value_in_one_part_whether_it_is_bytes_text_or_a_number(tmp_path):
    write_source(tmp_path, [3] * 12)  # cls is the shard's number
    source = Shards(tmp_path)
    expected = sorted(3 * [shard for shard in range(12) if hash_of(str(shard)) < 0.5])
    for staged in (source, source.decode(), source.map_dict(cls=bytes.decode)):
        assert sorted(int(sample["cls"]) for sample in staged.split(0, 0.5, by="cls")) == expected
    with pytest.raises(SampleError, match=r"text or a whole number, but its field 'cls' is \d+\.0"):
        list(source.map_dict(cls=float).split(0, 0.5, by="cls"))
    with pytest.raises(SampleError, match="no field 'speaker'"):
        list(source.split(0, 0.5, by="speaker"))


def test_stored_samples_are_split_before_any_stage_wherever_it_is_written(tmp_path):
    write(tmp_path, "tar")
    held_out = ids(Shards(tmp_path).split(0.8, 1))
    seen = []

    def twice(sample):
        seen.append(sample["__key__"])
        return [(sample["__key__"], copy) for copy in range(2)]

    served = Shards(tmp_path).flat_map(twice).shuffle(8).split(0.8, 1)
    assert sorted(served) == [(key, copy) for key in held_out for copy in range(2)]
    assert set(seen) == set(held_out)


def test_a_derived_epoch_is_scaled_but_a_single_pass_is_not(tmp_path):
    write(tmp_path, "tar")
    part = Shards(tmp_path).split(0, 0.5)
    assert len(Mix([Shards(tmp_path)], [3])) == 20
    assert len(Mix([part], [3])) == 10

    def make_mix(**ranks):
        return Mix([part], [3], until="once", pad=True, collate_fn=list, **ranks)

    assert len(make_mix(rank=0, world_size=2)) == 10
    batches, _ = run_ranks(make_mix, 2, 10)
    assert ids(sample for batch in batches for sample in batch if not sample["__pad__"]) == ids(part)
    assert sorted(keys_of(Loader(Mix([part], [3], until="once", collate_fn=list)))) == ids(part)


def test_a_mix_file_gives_the_same_batches(tmp_path):
    write(tmp_path / "tars", "tar")
    write(tmp_path / "rows", "jsonl")
    (tmp_path / "mix.toml").write_text(
        '[sources.a]\nurls = "tars"\ncount = 2\nsplit = { start = 0, stop = 0.5 }\n'
        '[sources.b]\nurls = "rows"\ncount = 1\nsplit = { start = 0.5, stop = 1, by = "speaker" }\n'
    )
    sources = {"a": Shards(tmp_path / "tars").split(0, 0.5), "b": Shards(tmp_path / "rows").split(0.5, 1, by="speaker")}
    mixes = Mix(sources, [2, 1], collate_fn=list), Mix.from_file(tmp_path / "mix.toml", collate_fn=list)
    assert len(mixes[0]) == len(mixes[1])
    assert take(Loader(mixes[0]), 20) == take(Loader(mixes[1]), 20)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: rows.split(0, 0.9).map(dict).split(0, 0.5), "split already"),
        (lambda rows: rows.split(0, 90), "0 <= start < stop <= 1"),
        (lambda rows: rows.split(0.5, 0.5), "0 <= start < stop <= 1"),
        (lambda rows: rows.split(float("nan"), 1), "0 <= start < stop <= 1"),
        (lambda rows: rows.split("train", 1), "0 <= start < stop <= 1"),
        (lambda rows: rows.split(0, 0.5, by=["id"]), "one field"),
        (lambda rows: rows.split(0, 0.5, by="__key__"), "changes when files are moved or added"),
        (lambda rows: rows.split(0, 0.5, by="__url__"), "changes when files are moved or added"),
        (lambda rows: rows.join(rows.split(0, 0.5), on="id"), "Split the first source"),
    ],
)
def test_what_could_not_give_a_lasting_part_is_refused(tmp_path, make, message):
    write(tmp_path, "jsonl")
    with pytest.raises(ConfigError, match=message):
        make(Shards(tmp_path))
