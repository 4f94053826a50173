"""Which files a folder or a pattern means, and that each refusal's advice works."""

import json
import re
import uuid
from pathlib import Path
from urllib.parse import quote

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streammix import IndexedShards, Loader, Mix, Shards
from streammix.cli import main
from streammix.errors import ConfigError, SampleError, ShardError
from tests.support.bucket import Bucket
from tests.support.pictures import picture
from tests.support.runs import take
from tests.support.shards import tar_bytes


def put(root, *names):
    """Each file holds one sample, whose `txt` is the file's name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"txt": [name]}), path)
        elif name.endswith((".tar", ".tgz")):
            path.write_bytes(tar_bytes([("a.txt", name.encode())]))
        else:
            path.write_text(json.dumps({"txt": name}))


def names_in(urls, **options):
    texts = [sample["txt"] for sample in Shards(urls, shuffle=False, index=False, **options)]
    return [text.decode() if isinstance(text, bytes) else text for text in texts]


def advised(urls, **options):
    with pytest.raises(ConfigError) as refusal:
        Shards(urls, **options)
    return [names_in(pattern, **options) for pattern in re.findall("'(.*?)'", str(refusal.value))]


def bare(rows):
    return [{name: value for name, value in row.items() if not name.startswith("__")} for row in rows]


@pytest.fixture(params=["disk", "bucket", "http"])
def stored(request, tmp_path):
    """Puts files there, and gives their folder's URL."""

    def stored(*names):
        put(tmp_path / "set", *names)
        if request.param == "bucket":
            url = f"memory://{uuid.uuid4().hex}/set"
            fsspec.filesystem("memory").pipe(
                {f"{url}/{name}": (tmp_path / "set" / name).read_bytes() for name in names}
            )
            return url
        return f"{server.url}/set" if request.param == "http" else str(tmp_path / "set")

    if request.param != "http":
        yield stored
        return
    with Bucket(tmp_path) as server:
        yield stored


@pytest.mark.parametrize(
    "meanings",
    [
        [["0.tar", "more/1.tar", "more/deep/2.tar"], ["0.tar"]],
        [["0.parquet", "lang=de/1.parquet"], ["0.parquet"]],
        [["a/0.jsonl", "b/1.jsonl"]],
        [
            ["test-0.parquet"],
            ["train-0.parquet", "train-1.parquet"],
            ["test-0.parquet", "train-0.parquet", "train-1.parquet"],
        ],
        [["c4-train.0.jsonl"], ["c4-validation.0.jsonl"], ["c4-train.0.jsonl", "c4-validation.0.jsonl"]],
        [["0.tar", "1.tgz"], ["val-0.tar"], ["0.tar", "val-0.tar", "1.tgz"]],
        [["split=test/0.parquet"], ["split=train/0.parquet"], ["split=test/0.parquet", "split=train/0.parquet"]],
        [["a.tar", "b.tar"], ["dev.tar"], ["a.tar", "b.tar", "dev.tar"]],
    ],
    ids=["both", "beside partitions", "below", "splits", "infix", "unnamed", "split folders", "no common name"],
)
def test_an_ambiguous_folder_is_refused_with_a_pattern_for_each_meaning(stored, meanings):
    assert advised(stored(*max(meanings, key=len))) == meanings


@pytest.mark.parametrize(
    ("names", "others"),
    [
        (["0.tar", "1.tgz", "_2.tar"], ["0.parquet", "captions/0.parquet", ".old/0.tar", "._0.tar"]),
        (["latest.tar", "train-0.tar", "values.tar"], []),
        (["test-0.jsonl", "test-1.jsonl"], ["dataset_info.json"]),
        (["0.parquet"], ["_1.parquet", "_SUCCESS", "_temporary/0/0.parquet", "metadata/notes.json"]),
        (["a=1/b=x/0.parquet", "a=2/b=y/0.parquet"], ["a=1/_temporary/0.parquet"]),
    ],
)
def test_a_clear_folder_means_its_shards(stored, names, others):
    assert names_in(stored(*names, *others)) == names


@pytest.mark.parametrize(
    "meanings",
    [
        [["data/train-0.parquet"], ["metadata.jsonl"]],
        [["shards/0.tar"], ["metadata.parquet"]],
        [["lang=de/0.parquet"], ["log.jsonl"]],
        [["code.tgz"], ["lang=de/0.parquet"]],
        [["assets/demo.tar"], ["data/0.parquet"]],
        [["data/test-0.parquet"], ["data/train-0.parquet"], ["metadata.jsonl"]],
    ],
)
def test_a_stray_file_of_another_format_does_not_hide_the_data_below(stored, meanings):
    assert advised(stored(*(name for names in meanings for name in names))) == meanings


@pytest.mark.parametrize(
    "stems",
    [
        ("training_data_train", "training_data_test"),
        ("code_eval-train", "code_eval-test"),
        ("dev_docs-train", "dev_docs-validation"),
        ("test_data-train", "test_data-test"),
        ("training_data/train", "training_data/test"),
        ("trainset", "valset"),
        ("train", "testset"),
        ("train", "train_dev"),
        ("TrainData", "TestData"),
        ("mnistTrainImages", "mnistTestImages"),
        ("train", "holdout"),
        ("source=c4_train/0", "source=c4_test/0"),
        ("use=train data/0", "use=test data/0"),
    ],
)
def test_splits_are_told_apart_however_they_are_spelled(tmp_path, stems):
    names = sorted(f"{stem}.jsonl" for stem in stems)
    put(tmp_path, *names)
    *each, both = advised(tmp_path)
    assert each == [[name] for name in names]
    assert sorted(both) == names


def test_words_in_a_partitions_text_or_in_all_names_are_no_splits(stored):
    names = [f"topic={topic}/code_eval-0.jsonl" for topic in ("art", "dev tools", "unit%20test")]
    assert names_in(stored(*names)) == names


@pytest.mark.parametrize(
    "meanings",
    [
        [["a.jsonl"], ["b.json", "a.jsonl"]],
        [["test.json"], ["train.json"], ["test.json", "train.json"]],
        [["part-0.json", "sub/part-1.json"], ["part-0.json"]],
    ],
)
def test_advice_on_json_files_drops_no_data_and_serves_no_metadata(stored, meanings):
    folder = stored(*max(meanings, key=len), "dataset_info.json")
    assert list(map(sorted, advised(folder, format="jsonl"))) == list(map(sorted, meanings))


def test_the_rule_holds_for_random_access_and_the_commands(tmp_path, capsys):
    put(tmp_path / "in [1]", "0.tar", "more/1.tar")
    assert advised(tmp_path / "in [1]") == [["0.tar", "more/1.tar"], ["0.tar"]]
    with pytest.raises(ConfigError, match="both in it and below it"):
        IndexedShards(tmp_path / "in [1]")
    for command, *rest in ["check"], ["index"], ["shard", str(tmp_path / "out")]:
        with pytest.raises(SystemExit, match="1"):
            main([command, str(tmp_path / "in [1]"), *rest])
        assert "both in it and below it" in " ".join(capsys.readouterr().err.split())


@pytest.fixture
def table(tmp_path):
    columns = {"n": range(5), "lang": ["de", "de", "a b/é=%", None, "7"], "year": [2024, -1, 7, 7, None]}
    pq.write_to_dataset(pa.table(columns), root := tmp_path / "run=1/table.parquet", partition_cols=["lang", "year"])
    (leftover := root / "_temporary/0/lang=de/year=7").mkdir(parents=True)
    pq.write_table(pa.table({"n": [9]}), leftover / "0.parquet")
    (root / "_SUCCESS").touch()
    return root


@pytest.mark.parametrize("pattern", ["", "/**/*.parquet", "/**/*"])
def test_a_partitioned_table_gives_what_pyarrow_gives(table, pattern):
    expected = pq.read_table(table).to_pylist()
    for index in True, False:
        assert bare(Shards(f"{table}{pattern}", shuffle=False, index=index)) == expected
    assert bare(IndexedShards(f"{table}{pattern}").__getitems__(range(5))) == expected


def test_partition_columns_can_be_picked_joined_and_read_over_http(table):
    for columns in ["lang"], ["year", "n"]:
        expected = pq.read_table(table, columns=columns).to_pylist()
        for index in True, False:
            assert bare(Shards(table, columns=columns, shuffle=False, index=index)) == expected
    expected = pq.read_table(table).to_pylist()
    assert bare(Shards(table, columns="n", shuffle=False).join(Shards(table), on="n")) == expected
    with Bucket(table) as server:
        assert bare(Shards(f"{server.url}/", shuffle=False)) == expected
    assert bare(Shards(table / "lang=de", shuffle=False)) == pq.read_table(table / "lang=de").to_pylist()
    assert [row["lang"] for row in Shards(f"{table}/lang={{7,de}}", shuffle=False)] == ["7", "de", "de"]


def test_json_lines_get_their_partitions_columns_too(tmp_path):
    put(tmp_path, *(f"id={text}/0.jsonl" for text in ("007", "2147483648")))
    assert [row["id"] for row in Shards(tmp_path, shuffle=False)] == ["007", "2147483648"]
    assert bare(Shards(tmp_path / "id=0*/*", columns="id")) == [{"id": 7}]


def test_names_with_an_underscore_are_read_when_they_are_spelled_out(tmp_path):
    put(tmp_path, "_a.parquet", "_b/0.parquet")
    with pytest.raises(ConfigError, match="Spell the '_' out"):
        Shards(tmp_path / "*.parquet")
    assert names_in([tmp_path / "_*.parquet", tmp_path / "_b"]) == ["_a.parquet", "_b/0.parquet"]


def test_a_state_that_was_saved_with_leftovers_goes_on_when_they_are_listed(table):
    stored = json.loads((Path(__file__).parents[1] / "stored/state-with-leftovers.json").read_text())
    for name, lines in stored["files"].items():
        (table / name).parent.mkdir(parents=True, exist_ok=True)
        (table / name).write_text(lines)
    with Loader(Mix({"rows": Shards(sorted(table.glob("**/*.jsonl")))}, {"rows": 2}, steps_per_epoch=20)) as loader:
        loader.load_state_dict(stored["state"])
        assert [batch["n"].tolist() for batch in take(loader, 12)] == stored["next"]


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "0.parquet"),
        ("Delta", "_delta_log/00000000000000000000.json", "a=1/0.parquet"),
        ("Iceberg", "metadata/v1.metadata.json", "data/a=1/0.parquet"),
    ],
)
def test_a_table_that_keeps_removed_files_is_refused_unless_its_files_are_listed(stored, kind, log, data):
    folder = stored(log, data)
    inner = f"{folder}/{quote(data) if folder.startswith('http') else data}".removesuffix("0.parquet")
    for urls in folder, inner, f"{inner}*.parquet":
        with pytest.raises(ConfigError, match=f"set is an? {kind} table.*list of its current files"):
            Shards(urls)
    assert names_in([f"{folder}/{data}"]) == [data]


def test_a_folder_of_lines_that_are_named_json_is_read_once_the_format_is_given(stored):
    folder = stored("0.json", "1.json", "dataset_info.json")
    with pytest.raises(ConfigError, match='pass format="jsonl"'):
        Shards(folder)
    assert names_in(folder, format="jsonl") == ["0.json", "1.json"]


@pytest.mark.parametrize("name", ["a.png", "a.npy", "a.csv"])
def test_a_sound_file_of_another_kind_is_told_what_is_read(tmp_path, name):
    (folder := tmp_path / "in").mkdir()
    if name == "a.npy":
        np.save(folder / name, np.ones(500))
    else:
        (folder / name).write_bytes(picture("red") if name == "a.png" else b"image,label\n" + b"a.jpg,1\n" * 100)
    for urls, format in (folder, None), (folder / name, None), (folder / name, "parquet"):
        with pytest.raises((ConfigError, ShardError), match=r"reads tars, Parquet and JSON Lines.*--from files"):
            list(Shards(urls, format=format))
    with pytest.raises(SystemExit, match="0"):
        main(["shard", str(folder), str(tmp_path / "out"), "--from", "files"])
    assert bare(Shards(tmp_path / "out")) == [{name[2:]: (folder / name).read_bytes()}]


@pytest.mark.parametrize("index", [True, False])
def test_a_table_without_rows_gets_no_advice_about_tars(tmp_path, index):
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "0.parquet")
    with pytest.raises(SampleError, match="streammix check") as refusal:
        list(Mix([Shards(tmp_path, index=index)], [2], steps_per_epoch=1))
    assert "KEY.jpg" not in str(refusal.value)
