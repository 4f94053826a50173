"""decode_image in mixes, workers and random access."""

import pytest
import torch

from streammix import IndexedShards, Limits, Loader, Mix, Shards
from streammix.errors import SampleError
from tests.pipeline.test_images import FILES, psnr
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


def test_random_access_draws_by_the_epoch(tmp_path):
    photos = IndexedShards(write(tmp_path)).decode_image("jpg;png", 64, **RANDOM)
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
