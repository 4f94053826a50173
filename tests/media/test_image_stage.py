"""decode_image in mixes, workers and random access."""

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from streammix import IndexedShards, Limits, Loader, Mix, Shards
from streammix.errors import ConfigError, SampleError
from tests.media.test_images import FILES, psnr
from tests.support.runs import run_ranks, take
from tests.support.shards import tar_bytes

KINDS = ["4:2:0", "progressive", "EXIF 6", "alpha", "grey", "WEBP"]
RANDOM = {"crop": "random", "flip": True, "box": "box"}


def file_of(key):
    return FILES[KINDS[int(key) % len(KINDS)]]


def write(folder, count=24, **replaced):
    members = [(f"{n}.{'png' if n % 5 else 'jpg'}", replaced.get(f"_{n}", file_of(n))) for n in range(count)]
    for shard in range(2):
        (folder / f"{shard}.tar").write_bytes(tar_bytes(members[shard::2]))
    return folder


def crops_in(batches):
    return [
        (key, box.tolist(), image.numpy().tobytes())
        for batch in batches
        for key, box, image in zip(batch["__key__"], batch["box"], batch["image"], strict=True)
    ]


@pytest.mark.slow
def test_a_crop_depends_on_the_seed_the_pass_and_the_sample_alone(tmp_path):
    def crops(world_size=1, workers=0, threads=1, seed=0):
        source = Shards(write(tmp_path)).decode_image("jpg;png", (64, 48), threads=threads, **RANDOM)
        batches, _ = run_ranks(
            lambda **at: Mix([source], [4], seed=seed, **at), world_size, 12 // world_size, workers=workers
        )
        return crops_in(batches)

    alone = crops()
    assert len({str(box) for _, box, _ in alone}) == 48
    assert sorted(alone) == sorted(crops(3, threads=2)) == sorted(crops(1, 2))
    assert not set(map(str, alone)) & set(map(str, crops(seed=1)))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_row_of_a_batch_shows_its_own_box(tmp_path, workers):
    source = Shards(write(tmp_path)).decode_image("jpg;png", 200, **RANDOM)
    with Loader(Mix([source, source], [7, 3]), num_workers=workers) as loader:
        batches = take(loader, 6)
    for batch in batches:
        assert (batch["image"].shape, batch["image"].dtype) == ((10, 3, 200, 200), torch.uint8)
        assert batch["image"].is_contiguous()
        for key, box, image in zip(batch["__key__"], batch["box"], batch["image"], strict=True):
            assert psnr({"box": box, "image": image}, file_of(key)) > 40


@pytest.mark.parametrize("workers", [0, 2])
def test_each_batch_is_decoded_to_the_size_of_its_group(tmp_path, workers):
    def bucket(sample):
        return [(240, 200), (200, 240), (200, 200)][int(sample["__key__"]) % 3]  # enough for a file of the hand-over

    source = Shards(write(tmp_path, 48, _3=b"")).group_by(bucket)
    source = source.decode_image("jpg;png", lambda sample: sample["__group__"], on_error="skip", **RANDOM)
    with Loader(Mix([source, source], weights=[2, 1], batch_size=8), num_workers=workers) as loader:
        batches = take(loader, 12)
    assert len({batch["image"].shape[2:] for batch in batches}) == 3
    for batch in batches:
        assert batch["__group__"] == [bucket({"__key__": key}) for key in batch["__key__"]]
        assert batch["image"].shape == (len(batch["__key__"]), 3, *batch["__group__"][0])
        for key, box, image in zip(batch["__key__"], batch["box"], batch["image"], strict=True):
            assert psnr({"box": box, "image": image}, file_of(key)) > 40


def test_random_access_draws_by_the_epoch(tmp_path):
    photos = IndexedShards(write(tmp_path)).decode_image("jpg;png", 64, **RANDOM)
    photos.set_epoch(0)
    first = photos["6"]
    assert psnr(first, file_of(6)) > 40
    assert photos.__getitems__([0, "6"])[1]["image"].equal(first["image"])
    photos.set_epoch(1)
    assert not photos["6"]["box"].equal(first["box"])


def test_bad_images_obey_on_error(tmp_path):
    write(tmp_path, _3=FILES["4:2:0"][:700] + b"\xff\xd9", _4=b"<html>")
    with pytest.raises(SampleError, match=r'decode_image failed on sample [34] of .*on_error="skip" to decode_image'):
        take(Loader(Mix([Shards(tmp_path).decode_image("jpg;png", 8)], [8])), 3)
    loader = Loader(Mix([Shards(tmp_path).decode_image("jpg;png", 8, on_error="skip")], [11]))
    assert len({key for batch in take(loader, 2) for key in batch["__key__"]} - {"3", "4"}) == 22
    with pytest.raises(SampleError, match="203 x 149 pixels, over the limit of 100"):
        next(iter(Shards(tmp_path, shuffle=False, limits=Limits(image_pixels=100)).decode_image("jpg;png", 8)))


@pytest.mark.parametrize("workers", [0, 1])
def test_images_are_decoded_into_their_batch_and_never_copied(tmp_path, monkeypatch, workers):
    stack, stacks = torch.stack, torch.zeros(1).share_memory_()
    monkeypatch.setattr(torch, "stack", lambda ones, *a, **k: (stacks.add_(ones[0].ndim == 3), stack(ones, *a, **k))[1])
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, one: to.add_(one - to) + stacks.add_(one.ndim == 4).int())
    source = Shards(write(tmp_path, _3=b"")).decode_image("jpg;png", 200, on_error="skip", **RANDOM)
    with Loader(Mix([source, source], [7, 3]), num_workers=workers) as loader:
        batches = take(loader, 5)
    assert stacks.item() == 1  # the first batch, which shows what the images are used for
    monkeypatch.undo()
    listed = take(Loader(Mix([source, source], [7, 3], collate_fn=list)), 5)
    assert all(a["image"].equal(torch.stack([one["image"] for one in b])) for a, b in zip(batches, listed, strict=True))


def sometimes(change):
    return lambda source: source.map(lambda one: change(one) if one["__key__"] == "7" else one)


@pytest.mark.parametrize(
    "later",
    [
        sometimes(lambda one: one | {"image": 255 - one["image"]}),
        sometimes(lambda one: one | {"image": one["image"].transpose(1, 2)}),
        sometimes(lambda one: one | {"image": one["image"].zero_()}),
        sometimes(lambda one: one | {"image": one["image"].view(torch.int8)}),
        lambda source: source.select(lambda one: one["__key__"] != "7"),
        lambda source: source.map(lambda one: one | {"again": one["image"]}),
        lambda source: source.flat_map(lambda one: [one] * (1 + (one["__key__"] == "7"))),
    ],
    ids=["replaced", "turned", "changed", "retyped", "dropped", "in two fields", "repeated"],
)
def test_a_batch_holds_whatever_later_stages_made_of_its_images(tmp_path, later):
    source = later(Shards(write(tmp_path)).decode_image("jpg;png", 16, **RANDOM))
    stacked, listed = (take(Loader(Mix([source], [4], steps_per_epoch=20, collate_fn=fn)), 14) for fn in (None, list))
    for batch, samples in zip(stacked, listed, strict=True):
        for field in batch.keys() & {"image", "again"}:
            assert batch[field].tolist() == [sample[field].tolist() for sample in samples]
            batch[field].zero_()


def test_a_mix_file_decodes_as_the_stage_does(tmp_path):
    table = 'field = "jpg;png", size = [24, 32], crop = "random", scale = [0.5, 1], flip = true, box = "box"'
    text = '[sources.a]\nurls = "."\ncount = 4\ndecode_image = { %s }'
    (path := write(tmp_path) / "mix.toml").write_text(text % table)
    source = Shards(tmp_path).decode_image("jpg;png", (24, 32), scale=(0.5, 1), **RANDOM)
    assert crops_in(Loader(Mix.from_file(path))) == crops_in(Loader(Mix({"a": source}, [4])))
    for wrong, message in [
        ("size = 8", "decode_image needs field"),
        ('field = "jpg", size = 8, crop = "centre"', "Did you mean 'center'"),
        ('field = "jpg", size = "8"', "decode_image.size must be a side"),
        ('field = "jpg", size = 8, scale = [0.5, 1]', 'a: .*Add crop="random"'),
    ]:
        path.write_text(text % wrong)
        with pytest.raises(ConfigError, match=message):
            Mix.from_file(path)


def test_the_image_columns_of_the_hub_are_decoded(tmp_path):
    images = [{"bytes": file_of(n), "path": None} for n in range(6)] + [{"bytes": None, "path": "cat.jpg"}]
    parquet.write_table(pa.table({"image": images, "n": range(7)}), tmp_path / "0.parquet")
    samples = iter(Shards(tmp_path, shuffle=False).decode_image("image", 120, **RANDOM))
    with pytest.raises(SampleError, match=r"holds no bytes, only the path 'cat\.jpg'"):
        list(samples)
    samples = list(Shards(tmp_path).decode_image("image", 120, on_error="skip", **RANDOM))
    assert [psnr(sample, file_of(sample["n"])) > 40 for sample in samples] == [True] * 6
