"""origins(), skips(), stats() and what errors and reprs tell."""

import time

import pytest

from streammix import IndexedShards, Limits, Loader, Mix, Schedule, Shards, Stream
from streammix.errors import SampleError
from tests.support.runs import take
from tests.support.shards import tar_bytes, write_source


@pytest.fixture
def folder(tmp_path):
    write_source(tmp_path / "a", [6, 4])
    return tmp_path / "a"


@pytest.mark.parametrize("workers", [0, 2])
def test_origins_name_each_sample_of_the_last_batch_whatever_became_of_it(folder, workers):
    def hidden(sample):
        return sample["__key__"].upper()

    sources = {
        "cut": Shards(folder).select(lambda one: one["cls"] == b"1").flat_map(lambda one: [hidden(one)] * 2, threads=2),
        "indexed": IndexedShards(folder).map(hidden),
        "list": ["0", "1", "2"],
    }
    with Loader(Mix(sources, [3, 2, 1], steps_per_epoch=6, collate_fn=" ".join), num_workers=workers) as loader:
        assert loader.origins() == []
        for batch in loader:
            origins = loader.origins()
            assert [source for source, _, _ in origins] == ["cut"] * 3 + ["indexed"] * 2 + ["list"]
            assert " ".join(str(key).upper() for _, _, key in origins) == batch
            assert [url for _, url, _ in origins] == [f"{folder}/{key[2:5]}.tar" for *_, key in origins[:5]] + [None]


def test_a_packed_row_has_the_origin_of_its_first_document(folder):
    source = Shards(folder, shuffle=False).map(lambda one: {"ids": [1, 2, 3]}).pack_tokens(4, field="ids")
    loader = Loader(Mix([source], [4], steps_per_epoch=1))
    take(loader, 1)
    assert [key[-1] for *_, key in loader.origins()] == ["0", "1", "2", "4"]


@pytest.mark.parametrize(("whole", "workers"), [(False, 0), (True, 0), pytest.param(True, 2, marks=pytest.mark.slow)])
def test_origins_name_every_document_of_a_row_in_the_order_of_its_document_ids(folder, whole, workers):
    keys = [sample["__key__"] for sample in Shards(folder)]
    documents = Shards(folder).map(lambda one: {"ids": [keys.index(one["__key__"])] * 3})
    rows = documents.pack_tokens(7, field="ids", whole=whole).select(lambda row: row["ids"][0] != 4)
    mix = Mix({"rows": rows, "list": [7]}, [3, 1], steps_per_epoch=4, by_source=True)
    with Loader(mix, num_workers=workers) as loader:
        for batch in loader:
            *in_rows, alone = loader.origins(documents=True)
            assert alone == loader.origins()[-1:]
            for origins, ids, numbers in zip(in_rows, batch["rows"]["ids"], batch["rows"]["document_ids"], strict=True):
                expected = [keys[ids[numbers == number][0]] for number in range(numbers.max() + 1)]
                assert origins == [("rows", f"{folder}/{key[2:5]}.tar", key) for key in expected]


@pytest.mark.parametrize("workers", [0, 2])
def test_skips_and_rejections_are_those_of_the_batches_received(folder, workers):
    source = Shards(folder).select(lambda one: one["__key__"][-1] != "0")
    source = source.map(lambda one: 1 / (one["__key__"] != "a-001-00002"), on_error="skip", threads=2)
    with Loader(Mix({"a": source}, [2], until="once", pad=False), num_workers=workers) as loader:
        assert sum(map(len, loader)) == 7
    [skip] = loader.skips()
    assert (skip.source, skip.url, skip.key) == ("a", f"{folder}/001.tar", "a-001-00002")
    assert "ZeroDivisionError" in skip.why
    assert [loader.stats()[f"a/{figure}"] for figure in ("samples", "rejected", "skipped")] == [7, 2, 1]


def test_damage_is_a_skip_with_its_shard(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{n}.txt", bytes(2000)) for n in range(4)], mtime=0)[:9000])
    loader = Loader(Mix([Shards(tmp_path / "a.tar", on_error="skip", index=False)], [2], until="once", pad=False))
    assert sum(len(batch["txt"]) for batch in loader) < 4
    assert [skip.url for skip in loader.skips()] == [str(tmp_path / "a.tar")]


def test_only_the_latest_thousand_skips_are_kept(folder):
    source = Shards(folder, limits=Limits(skip_share=1)).flat_map(lambda _: range(100))
    loader = Loader(Mix([source.map(lambda n: 1 / (n == 99), on_error="skip")], [4], steps_per_epoch=3))
    take(loader, 3)
    assert (len(loader.skips()), loader.stats()["0/skipped"]) == (1000, 12 * 99)


def test_each_stage_has_its_own_seconds(folder):
    def slowly(sample):
        for _ in range(2):
            time.sleep(0.002)
            yield sample

    source = Shards(folder, fields="cls").map(dict).flat_map(slowly).map(lambda one: time.sleep(0.003) or one)
    with Loader(Mix({"a": source}, [4], steps_per_epoch=4), num_workers=2) as loader:
        take(loader, 4)
    seconds = {key.rpartition("/")[2]: value for key, value in loader.stats().items() if "/seconds/" in key}
    assert list(seconds) == ["read", "fields", "map", "flat_map", "map_2"]
    assert seconds["flat_map"] >= 16 * 0.002
    assert seconds["map_2"] >= 16 * 0.003
    assert min(seconds.values()) > 0


def test_the_search_for_a_usable_sample_is_rare_and_counted(tmp_path):
    write_source(tmp_path / "a", [400], payload=(3000, 3000))
    size = (tmp_path / "a/000.tar").stat().st_size

    def fetched(keep):
        mix = Mix([Shards(tmp_path / "a").select(keep)], [1], steps_per_epoch=9, rank=5, world_size=512)
        with Loader(mix) as loader:
            take(loader, 3)
        return loader.stats()["0/bytes"]

    assert fetched(lambda one: int(one["__key__"][-1]) % 2) < size / 10
    seen = []
    total = fetched(lambda one: seen.append(1) or len(seen) > 450)
    assert total > size


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_collate_fn_names_the_sample_and_the_state_stays_good(folder, workers):
    def collate(samples):
        return [1 / (sample["__key__"] != "a-000-00004") for sample in samples]

    with Loader(Mix({"a": Shards(folder, shuffle=False)}, [3], collate_fn=collate), num_workers=workers) as loader:
        with pytest.raises(SampleError, match=r"a: collate_fn failed on sample a-000-00004 of .*ZeroDivision") as error:
            take(loader, 2)
        assert loader.state_dict()["step"] == 1
    assert (error.value.source, error.value.url, error.value.key) == ("a", f"{folder}/000.tar", "a-000-00004")


def test_an_error_that_no_one_sample_causes_names_the_batch(folder):
    mix = Mix([Shards(folder, shuffle=False)], [3], collate_fn=lambda samples: 1 / (3 - len(samples)))
    with pytest.raises(SampleError, match=r"the batch of sample a-000-00000 of .* and a-000-00001, a-000-00002"):
        next(iter(mix))


def test_a_repr_tells_the_sources_their_stages_and_counts(folder):
    sources = {"a": Shards(folder).decode().select(bool), "i": IndexedShards(folder), "s": Stream([1], split=True)}
    mix = Mix(sources | {"r": range(9)}, Schedule({0: [4, 3, 2, 1], 5: [1, 1, 1, 1]}), steps_per_epoch=9)
    shards = f"Shards(2 shard(s) in {folder}"
    assert repr(Loader(mix, num_workers=2)).replace("/)", ")") == (
        f"Loader(Mix(a: 4 of {shards}).decode(...).select(...), i: 3 of Indexed{shards}), "
        "s: 2 of Stream(list, split=True), r: 1 of a range of 9, by a schedule), num_workers=2)"
    )
