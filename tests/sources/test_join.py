"""A join adds fields from sidecar files, and reads each of them about once in a pass."""

import pickle
import random
from functools import partial

import pytest

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError, ShardError, StateError
from tests.support.bucket import Bucket
from tests.support.runs import assert_resumes_at_every_step, keys_of, take
from tests.support.shards import tar_bytes, write_rows, write_source

counted_or_not = pytest.mark.parametrize("index", [True, False])


def write_sidecars(folder, keys, suffix, padding=0, **options):
    """The rows of each sidecar are in random order."""
    files, rng = {}, random.Random(0)
    for key in keys:
        files.setdefault(key[:-6], []).append({"key": key, "caption": f"of {key}" + rng.randbytes(padding).hex()})
    files = [rng.sample(rows, len(rows)) for rows in files.values()]
    if suffix != ".tar":
        return write_rows(folder, files, suffix, **options)
    folder.mkdir()
    for number, rows in enumerate(files):
        members = [(f"{row['key']}.caption", row["caption"].encode()) for row in rows]
        (folder / f"{number:03}.tar").write_bytes(tar_bytes(members))


@pytest.fixture
def keys(tmp_path):
    return write_source(tmp_path / "a", [12, 5, 9])


def mix(source, count=8, **options):
    return Mix([source], [count], **{"steps_per_epoch": 1000, "collate_fn": list, "buffer": "100kB"} | options)


@counted_or_not
@pytest.mark.parametrize("suffix", [".tar", ".parquet", ".jsonl", ".jsonl.gz"])
def test_each_sample_gets_its_own_row_from_sidecars_of_any_format(tmp_path, keys, suffix, index):
    write_sidecars(tmp_path / "b", keys, suffix)
    sidecars, on = (
        (Shards(tmp_path / "b"), None) if suffix == ".tar" else (Shards(tmp_path / "b", columns="caption"), "key")
    )
    plain = Shards(tmp_path / "a", index=index, shuffle=False)
    spelled = str.encode if suffix == ".tar" else str
    wanted = [sample | {"caption": spelled(f"of {sample['__key__']}")} for sample in plain]
    assert list(plain.join(sidecars, on=on)) == wanted
    shuffled = list(Shards(tmp_path / "a", index=index).join(sidecars, on=on))
    assert shuffled != wanted == sorted(shuffled, key=lambda sample: sample["__key__"])


@counted_or_not
@pytest.mark.parametrize("payload", [(20, 40), (20_000, 21_000)])
def test_samples_that_are_made_only_when_served_get_their_rows_too(tmp_path, index, payload):
    keys = write_source(tmp_path / "a", [110, 90], payload=payload)
    write_sidecars(tmp_path / "b", keys, ".jsonl")
    plain = Shards(tmp_path / "a", index=index)
    served = take(mix(plain.join(Shards(tmp_path / "b", columns="caption"), on="key"), 50, buffer="12MB"), 4)
    joined = {sample["__key__"]: sample for batch in served for sample in batch}
    assert joined == {one["__key__"]: one | {"caption": f"of {one['__key__']}", "__source__": "0"} for one in plain}


def test_rows_are_joined_on_a_column_whose_numbers_match_text(tmp_path):
    write_rows(tmp_path / "a", [[{"id": n, "text": "t"} for n in range(5)]], ".parquet")
    write_rows(tmp_path / "b", [[{"id": str(n), "score": n / 2} for n in (4, 2, 0, 1, 3)]], ".jsonl")
    (tmp_path / "c.tar").write_bytes(tar_bytes([(f"{n}.cls", b"%d" % n) for n in range(5)]))
    rows = (
        Shards(tmp_path / "a").join(Shards(tmp_path / "b"), on="id").join(Shards(tmp_path / "c.tar").decode(), on="id")
    )
    assert sorted((row["id"], row["score"], row["cls"]) for row in rows) == [(n, n / 2, n) for n in range(5)]


def test_a_sidecar_replaces_a_field_unless_it_is_renamed_and_stages_keep_their_order(tmp_path, keys):
    write_sidecars(tmp_path / "b", keys, ".jsonl")
    sidecars, plain = Shards(tmp_path / "b").rename(txt="caption"), Shards(tmp_path / "a", shuffle=False)
    assert next(iter(plain.decode().map_dict(txt=len).join(sidecars, on="key")))["txt"] == f"of {keys[0]}"
    assert next(iter(plain.rename(old="txt").join(sidecars, on="key"))).keys() >= {"old", "txt"}
    some = sidecars.select(lambda row: row["key"].endswith("1"))
    assert keys_of([plain.join(some, on="key", missing="drop").map(lambda one: one | {"__source__": 0})]) == [
        key for key in keys if key.endswith("1")
    ]
    with pytest.raises(ConfigError, match="Write join first"):
        list(plain.map(lambda one: {"a": 1}).join(sidecars, on="key"))


def test_a_stage_that_changes_a_sidecars_list_does_not_reach_the_next_pass(tmp_path, keys):
    write_rows(tmp_path / "b", [[{"__key__": key, "tags": []} for key in keys]] * 3, ".jsonl")
    source = Shards(tmp_path / "a").join(Shards(tmp_path / "b")).map(lambda one: one["tags"].append("a") or one)
    assert {len(one["tags"]) for batch in take(mix(source, 26), 3) for one in batch} == {1}


@counted_or_not
def test_missing_rows_raise_or_are_dropped_or_kept(tmp_path, keys, index):
    write_sidecars(tmp_path / "b", present := keys[:3] + keys[4:], ".parquet")
    join = partial(Shards(tmp_path / "a", index=index).join, Shards(tmp_path / "b"), on="key")
    with pytest.raises(SampleError, match=rf"{keys[3]} of .*000\.tar.*not in .*000\.parquet.*missing="):
        list(join())
    assert sorted(one["__key__"] for one in join(missing="drop")) == present
    assert [one["__key__"] for one in join(missing="keep") if "caption" not in one] == [keys[3]]
    assert {len(batch) for batch in take(mix(join(missing="drop")), 8)} == {8}


@counted_or_not
@pytest.mark.parametrize("missing", ["raise", "drop", "keep"])
def test_sidecars_whose_keys_are_all_spelled_otherwise_are_refused_until_a_stage_mends_them(
    tmp_path, keys, index, missing
):
    write_sidecars(tmp_path / "b", [key.upper() for key in keys], ".jsonl")
    join = partial(Shards(tmp_path / "a", index=index, on_error="skip").join, on="key", missing=missing)
    with pytest.raises(ConfigError, match=r"like 'a-00.*shares no key with its sidecar .*like 'A-00.*map_dict"):
        list(join(Shards(tmp_path / "b")))
    joined = join(Shards(tmp_path / "b").map_dict(key=str.lower))
    assert sorted(one["caption"] for one in joined) == [f"of {key.upper()}" for key in keys]


@counted_or_not
def test_two_sidecars_that_are_swapped_are_refused(tmp_path, index):
    keys = write_source(tmp_path / "a", [12] * 5)
    paths = write_sidecars(tmp_path / "b", keys, ".jsonl")
    second, fourth = paths[1].read_bytes(), paths[3].read_bytes()
    paths[1].write_bytes(fourth)
    paths[3].write_bytes(second)
    with pytest.raises(ConfigError, match=r"00[13]\.tar.* shares no key with its sidecar .*00[13]\.jsonl"):
        list(Shards(tmp_path / "a", index=index).join(Shards(tmp_path / "b"), on="key", missing="drop"))


@counted_or_not
def test_a_sidecar_with_one_row_or_none_is_not_refused_by_ranks_that_never_meet_its_sample(tmp_path, index):
    keys = write_source(tmp_path / "a", [60] * 3)
    write_rows(tmp_path / "b", [[{"key": keys[59]}], [], [{"key": keys[120]}]], ".parquet")
    ranks = (Shards(tmp_path / "a", index=index, rank=rank, world_size=4) for rank in range(4))
    served = [one for source in ranks for one in source.join(Shards(tmp_path / "b"), on="key", missing="keep")]
    assert sorted(one["key"] for one in served if "key" in one) == [keys[59], keys[120]]


@counted_or_not
def test_numbered_files_pair_by_number_although_a_folder_has_10_before_2(tmp_path, index):
    for number in range(12):  # the keys start again in each, so they could not show a wrong pair
        (tmp_path / f"mp3_{number}.tar").write_bytes(tar_bytes([("0.cls", b"%d" % number)]))
        (tmp_path / f"text_{number}.jsonl").write_text(f'{{"key": 0, "shard": {number}}}')
    joined = Shards(tmp_path / "*.tar", index=index).join(Shards(tmp_path / "text_{0..11}.jsonl"), on="key")
    assert sorted((int(one["cls"]), one["shard"]) for one in joined) == [(n, n) for n in range(12)]


@counted_or_not
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_the_key_is_read_after_the_sidecars_stages(tmp_path, keys, index, suffix):
    files = [[{"path": f"{key}.wav", "text": key} for key in keys if key[4] == shard] for shard in "012"]
    write_rows(tmp_path / "b", files, suffix)
    manifest = Shards(tmp_path / "b", columns=["path", "text"])

    def stem(path):
        return path.removesuffix(".wav")

    for sidecars, on in (
        (manifest.map_dict(path=stem), "path"),
        (manifest.map(lambda row: {"id": stem(row["path"]), "text": row["text"]}), "id"),
        (manifest.rename(id="text").map(lambda row: row | {"text": row["id"], "noise": random.random()}), "id"),
        (manifest.map(lambda row: row | {"__key__": stem(row["path"])}), None),
    ):
        joined = Shards(tmp_path / "a", index=index).join(sidecars, on=on)
        assert sorted((one["__key__"], one["text"]) for one in joined) == [(key, key) for key in keys]
    with pytest.raises(ConfigError, match="draw random numbers before its key 'id' is made"):
        Shards(tmp_path / "a").join(manifest.map(lambda row: {"id": row["text"], "noise": random.random()}), on="id")


def test_stages_that_make_the_key_can_be_pickled_for_a_spawned_worker(tmp_path, keys):
    write_sidecars(tmp_path / "b", [key.upper() for key in keys], ".jsonl")
    joined = Shards(tmp_path / "a").join(Shards(tmp_path / "b").map_dict(key=lambda key: key.lower()), on="key")
    assert sorted(one["key"] for one in pickle.loads(pickle.dumps(joined))) == keys


@pytest.mark.parametrize("numbers_in", ["sidecars", "shards"])
def test_a_key_that_lost_its_leading_zeros_is_refused(tmp_path, numbers_in):
    write_rows(tmp_path / "numbers", [[{"id": n} for n in range(95, 105)]], ".parquet")
    write_rows(tmp_path / "texts", [[{"id": f"{n:03}"} for n in range(95, 105)]], ".parquet")
    numbers, texts = Shards(tmp_path / "numbers"), Shards(tmp_path / "texts")
    shards, sidecars, spell = (texts, numbers, "{:03}".format) if numbers_in == "sidecars" else (numbers, texts, int)
    with pytest.raises(ConfigError, match=r"compares keys as text.*map_dict"):
        list(shards.join(sidecars, on="id", missing="drop"))
    assert len(list(shards.join(sidecars.map_dict(id=spell), on="id"))) == 10


@pytest.mark.parametrize(
    ("line", "words"),
    [('{"key": "a-001-00002"}', "'a-001-00002' twice"), ("{oops", "a bad line"), ("{}", "no text or")],
)
def test_a_doubled_key_or_a_bad_row_is_named_or_skipped(tmp_path, keys, line, words):
    path = write_sidecars(tmp_path / "b", keys, ".jsonl")[1]
    place = path.stat().st_size
    path.write_text(f"{path.read_text()}{line}\n")
    with pytest.raises(ShardError, match=rf"001\.jsonl(?=.*{words}).*{place}"):
        list(Shards(tmp_path / "a").join(Shards(tmp_path / "b"), on="key"))
    wanted = [key for key in keys if key not in line]
    for joined in (
        Shards(tmp_path / "a", on_error="skip").join(Shards(tmp_path / "b"), on="key"),
        Shards(tmp_path / "a").join(Shards(tmp_path / "b", on_error="skip"), on="key", missing="drop"),
    ):
        assert sorted(one["__key__"] for one in joined) == wanted


def test_mistakes_are_refused_at_once(tmp_path, keys):
    paths = write_sidecars(tmp_path / "b", keys, ".parquet")
    tars, rows = Shards(tmp_path / "a"), Shards(tmp_path / "b")
    for words, mistake in {
        r"3 shard.* 2 shard.*001\.tar, file number 2": lambda: tars.join(Shards(paths[::2]), on="key"),
        r"000\.parquet has no column '__key__', only \['key', 'caption'\].*on=": lambda: tars.join(rows),
        r"000\.parquet has no column 'id'": lambda: rows.join(tars, on="id"),
        "columns= leaves it out": lambda: Shards(paths, columns="caption").join(rows, on="key"),
        "tars have none": lambda: tars.join(tars, on="key"),
        "missing must be": lambda: tars.join(tars, missing="skip"),
        "takes a Shards": lambda: tars.join(tmp_path / "b"),
        "Write it first": lambda: tars.flat_map(list).join(tars),
        "after the join": lambda: tars.join(tars.map(dict, threads=2)),
        "a join itself": lambda: tars.join(tars.join(tars)),
    }.items():
        with pytest.raises(ConfigError, match=words):
            mistake()


@counted_or_not
def test_a_resume_gives_the_same_batches_and_refuses_other_sidecars(tmp_path, index):
    keys = write_source(tmp_path / "a", [9] * 8)
    write_sidecars(tmp_path / "b", keys, ".jsonl", padding=300)
    write_sidecars(tmp_path / "c", keys, ".jsonl")
    source, other = (Shards(tmp_path / "a", index=index).join(Shards(tmp_path / name), on="key") for name in "bc")
    assert_resumes_at_every_step(lambda: Loader(mix(source, 17, buffer="150kB")), 4)
    with Loader(mix(source)) as loader, Loader(mix(other)) as refusing, pytest.raises(StateError, match="joined to"):
        refusing.load_state_dict(loader.state_dict())


@counted_or_not
@pytest.mark.slow
@pytest.mark.parametrize("kind", [".tar", ".tar.gz", ".parquet"])
def test_a_pass_over_200_shards_fetches_sidecars_that_do_not_fit_the_buffer_about_once(tmp_path, index, kind):
    if kind.startswith(".tar"):
        keys = write_source(tmp_path / "a", [20] * 200, compress=kind[5:] or None)
    else:
        keys = [f"a-{shard:03}-{number:05}" for shard in range(200) for number in range(20)]
        rows = [{"key": key, "text": random.Random(key).randbytes(800).hex()} for key in keys]
        write_rows(tmp_path / "a", [rows[at : at + 20] for at in range(0, 4000, 20)], kind, row_group_size=5)
    size = sum(path.stat().st_size for path in write_sidecars(tmp_path / "b", keys, ".jsonl", padding=500))
    with Bucket(tmp_path / "b") as bucket:
        source = Shards(tmp_path / "a", index=index).join(Shards(f"{bucket.url}/{{000..199}}.jsonl"), on="key")
        one_pass = Mix([source], [100], until="once", pad=False, buffer=size // 3, collate_fn=list)
        bucket.reset()
        served = [sample for batch in one_pass for sample in batch]
        assert bucket.bytes_sent <= 1.1 * size
        assert bucket.requests <= 220
    assert sorted(sample["caption"][3:14] for sample in served) == keys
    assert all(sample["caption"][3:14] == sample.get("key", sample["__key__"]) for sample in served)
    assert len({sample["__url__"] for sample in served[:100]}) >= 5
