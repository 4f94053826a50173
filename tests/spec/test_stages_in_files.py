import math

import numpy as np
import pytest
import torch

from streammix import Loader, Mix, Schedule, Shards, balance
from streammix.errors import ConfigError, SampleError
from streammix.mix import lane_factory_of
from streammix.service.identity import identity_of
from tests.support.shards import tar_bytes, write_rows
from tests.support.staged import write_staged


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_staged(tmp_path_factory.mktemp("staged"))


def plain(value):
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def test_the_stored_stages_give_the_batches_of_the_same_mix_in_python(stored, monkeypatch):
    monkeypatch.chdir(stored[0].parent)
    packing = {"field": "ids", "separator": 1, "also": {"labels": -100}, "whole": True, "pad_token": 2}
    crops = {"to": "pixels", "box": "box", "crop": "random", "scale": (0.5, 1), "ratio": (0.5, 2), "flip": True}
    sources = {
        "speech": Shards("speech").decode("audio").sort_by(lambda sample: sample["wav"][0].shape[1] / 8000, pool=16),
        "chat": Shards("chat", columns=["ids", "labels"]).pack_tokens(16, **packing),
        "web": Shards("chat").pack_tokens(8, field="ids").shuffle(20),
        "photos": Shards("photos")
        .join(Shards("captions", columns="caption"), on="key", missing="drop")
        .decode()
        .group_by(lambda sample: sample["json"]["bucket"])
        .decode_image("png", lambda sample: sample["__group__"], **crops),
        "latents": Shards("latents").decode("pth"),
    }
    sizes = dict(zip(sources, [40, 90, 160, 40, 10], strict=True))
    first, even = (balance(sizes, total=400, temperature=t, max_passes={"latents": 3}) for t in (2, math.inf))
    weights = Schedule({0: first, 30: even, 60: {"speech": 1, "photos": 1}}, ramp=True)
    written = Mix(sources, [4, 2, 3, 5, 1], weights=weights, one_source=True, steps_per_epoch=70, collate_fn=list)
    read = Mix.from_file(stored[0], collate_fn=list)
    assert lane_factory_of(read).plan.weight_schedule == lane_factory_of(written).plan.weight_schedule
    assert plain(batches := list(Loader(read))) == plain(list(Loader(written)))
    assert {batch[0]["__source__"] for batch in batches} == sources.keys()


def test_the_stored_lengths_give_the_batches_of_the_same_mix_in_python(stored, monkeypatch):
    monkeypatch.chdir(stored[1].parent)
    sources = {
        "long": Shards("chat").sort_by(lambda sample: len(sample["ids"])),
        "short": Shards("speech").decode("audio").sort_by(lambda sample: sample["json"]["words"]),
    }
    written = Mix(sources, weights=[3, 1], batch_length=40, batch_size=12, steps_per_epoch=24, collate_fn=list)
    assert plain(list(Loader(Mix.from_file(stored[1], collate_fn=list)))) == plain(list(Loader(written)))


def test_only_the_field_that_a_pool_goes_by_is_decoded_before_it(stored):
    pipeline = lane_factory_of(Mix.from_file(stored[1])).sources["short"].pipeline
    sample = next(iter(Shards(stored[1].parent / "speech")))
    [before] = pipeline.stages[: pipeline.pool_place]
    assert [type(before.function(sample)[field]) for field in ("json", "wav")] == [dict, bytes]


def mix_of(folder, lines):
    (folder / "m.toml").write_text(f'[sources.a]\nurls = "."\ncount = 2\n{lines}')
    return Mix.from_file(folder / "m.toml", collate_fn=list)


@pytest.mark.parametrize("field", ["text", "ids", "words", "meta.seconds", "meta.a.b", "x.y"])
def test_a_length_is_a_number_or_that_of_a_text_list_or_array(tmp_path, field):
    def row(n):
        return {"text": "a" * n, "ids": [1] * n, "words": ["a"] * n, "meta": {"seconds": n, "a": {"b": n}}, "x.y": n}

    write_rows(tmp_path, [list(map(row, [1, 9, 2, 8]))], ".jsonl")
    batches = Loader(mix_of(tmp_path, f'sort_by = "{field}"'))
    assert sorted([sample["x.y"] for sample in batch] for batch in batches) == [[1, 2], [8, 9]]


@pytest.mark.parametrize(
    ("lines", "error", "message"),
    [
        ('sort_by = "left.json.n"\non_error = "skip"', ConfigError, "is still bytes. Give the source decode = true"),
        ('sort_by = "left.json.m"\ndecode = true', SampleError, r"no 'm' for 'left.json.m', only \['n'\]"),
        ('group_by = "right"\ndecode = true', SampleError, r"no field 'right', only \['left.json'\]"),
    ],
)
def test_a_field_that_cannot_be_read_is_named(tmp_path, lines, error, message):
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{n}.left.json", b'{"n": 1}') for n in range(2)]))
    with pytest.raises(error, match=message):
        next(iter(mix_of(tmp_path, lines)))
    assert len(next(iter(mix_of(tmp_path, 'sort_by = "left.json.n"\ndecode = true')))) == 2


def test_a_served_mix_has_another_id_for_another_field(tmp_path):
    write_rows(tmp_path, [[{"a": 1, "b": 2}] * 2], ".jsonl")
    ids = [identity_of(lane_factory_of(mix_of(tmp_path, f'sort_by = "{field}"'))) for field in "aab"]
    assert ids[0] == ids[1] != ids[2]
