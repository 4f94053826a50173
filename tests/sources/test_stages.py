import gzip
import io
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from streammix import Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError
from tests.support.runs import take
from tests.support.shards import tar_bytes, write_source


def shard_of(tmp_path, members):
    (tmp_path / "0.tar").write_bytes(tar_bytes(members))
    return Shards(tmp_path, shuffle=False)


def png():
    Image.new("RGB", (3, 2), "red").save(data := io.BytesIO(), "png")
    return data.getvalue()


@pytest.mark.parametrize(
    ("spec", "kind", "shape"),
    [("pil", Image.Image, None), ("rgb8", np.ndarray, (2, 3, 3)), ("torchrgb", torch.Tensor, (3, 2, 3))],
)
def test_decode_takes_webdatasets_image_specs(tmp_path, spec, kind, shape):
    members = [("a.png", png()), ("a.cls", b"3"), ("a.json", b'{"x": null}'), ("a.txt.gz", gzip.compress("é".encode()))]
    [sample] = shard_of(tmp_path, members).decode(spec)
    assert isinstance(sample["png"], kind)
    assert getattr(sample["png"], "shape", None) == shape
    assert (sample["cls"], sample["json"], sample["txt.gz"]) == (3, {"x": None}, "é")


@pytest.mark.parametrize("field", ["pkl", "pickle", "pyd", "pyd.gz"])
def test_decode_unpickles_only_when_asked(tmp_path, field):
    data = pickle.dumps([1])
    source = shard_of(tmp_path, [(f"a.{field}", gzip.compress(data) if "gz" in field else data)])
    assert next(iter(source.decode("pil")))[field] == data
    assert next(iter(source.decode(allow_pickle=True)))[field] == [1]


def test_one_can_filter_on_json_before_decoding_the_image(tmp_path):
    members = [("a.json", b"true"), ("a.png", png()), ("b.json", b"false"), ("b.png", b"never decoded")]
    source = shard_of(tmp_path, members)
    staged = source.decode(only="JSON").select(lambda sample: sample["json"]).decode("pil").to_tuple("jpg;PNG", "json")
    assert [(image.size, keep) for image, keep in staged] == [((3, 2), True)]
    assert [sample["json"] for sample in source] == [b"true", b"false"]


@pytest.mark.parametrize(
    "stage",
    [lambda s: s.decode("pill8"), lambda s: s.map(3), lambda s: s.to_tuple(), lambda s: s.pack_tokens(0, field="x")],
)
def test_a_wrong_stage_fails_at_once(tmp_path, stage):
    with pytest.raises(ConfigError):
        stage(shard_of(tmp_path, [("a.txt", b"")]))


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("compress", [None, "gz", ["bz2", None, "gz"]])
def test_shards_alone_give_one_pass_over_all_ranks_and_workers(tmp_path, index, compress):
    keys = write_source(tmp_path, [50, 3, 40], name="a", compress=compress)
    ranks = [Shards(tmp_path, index=index, rank=rank, world_size=2).to_tuple("__key__") for rank in range(2)]
    assert sorted(key for source in ranks for [key] in DataLoader(source, batch_size=None, num_workers=2)) == keys
    assert [sample["__key__"] for sample in Shards(tmp_path, index=index, shuffle=False)] == keys
    source = Shards(tmp_path, index=index)
    first = list(source)
    source.set_epoch(1)
    assert first != list(source)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("lanes", [1, 4])
def test_a_filter_that_keeps_one_class_in_sixteen_fills_its_count(tmp_path, index, lanes):
    write_source(tmp_path, [6] * 16, name="a", compress="gz")
    source = Shards(tmp_path, index=index).select(lambda sample: sample["cls"] == b"5")
    batches = take(Loader(Mix([source], [10], steps_per_epoch=8, lanes=lanes)), 8)
    assert all(batch["cls"] == [b"5"] * 10 for batch in batches)


def test_a_sample_that_a_map_drops_is_replaced(tmp_path):
    write_source(tmp_path, [5, 5], name="a")
    source = Shards(tmp_path).map(lambda sample: sample if sample["cls"] == b"1" else None)
    assert next(iter(Mix([source], [8])))["cls"] == [b"1"] * 8


def test_packing_keeps_order_boundaries_and_every_token(tmp_path):
    documents = [[1, 2, 3], [], [4], list(range(5, 15))]
    source = shard_of(tmp_path, [(f"{n}.json", json.dumps(tokens).encode()) for n, tokens in enumerate(documents)])
    batch = next(iter(Mix([source.decode().pack_tokens(5, field="json", separator=0)], [4], steps_per_epoch=1)))
    assert batch["json"].tolist() == [[1, 2, 3, 0, 4], [0, 5, 6, 7, 8], [9, 10, 11, 12, 13], [14, 0, 1, 2, 3]]
    assert batch["document_ids"].tolist() == [[0, 0, 0, 0, 1], [0, 1, 1, 1, 1], [0] * 5, [0, 0, 1, 1, 1]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0], [0, 0, 1, 2, 3], [0, 1, 2, 3, 4], [0, 1, 0, 1, 2]]
    assert batch["__key__"] == ["0", "2", "3", "3"]


def test_a_source_shorter_than_a_row_fills_it_over_several_passes(tmp_path):
    source = shard_of(tmp_path, [("a.json", b"[7, 8]")]).decode().pack_tokens(12, field="json")
    assert Counter(next(iter(Mix([source], [1], steps_per_epoch=1)))["json"][0].tolist()) == {7: 6, 8: 6}


@pytest.mark.parametrize(
    ("stage", "message"), [(lambda s: s, "decode it first"), (lambda s: s.decode(), "filtered out")]
)
def test_packing_refuses_what_holds_no_tokens(tmp_path, stage, message):
    source = stage(shard_of(tmp_path, [("a.json", b"[]")])).pack_tokens(4, field="json")
    with pytest.raises(SampleError, match=message):
        next(iter(Mix([source], [1], steps_per_epoch=1)))
