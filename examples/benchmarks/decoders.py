"""streammix and its peers, each from JPEG shards to endless batches of random, flipped, antialiased 224 x 224 crops.

A batch is its uint8 pixels and its labels. The peers keep the colours last, which is the least work for them. DALI and
mlx-data are optional, and run on threads where the others have worker processes:

    pip install nvidia-dali-cuda120 mlx-data

Imports stand inside the functions, so that a measurement loads only the library that it times.
"""

import math
import random
import tarfile
from collections.abc import Iterator
from itertools import islice

from .corpus import BATCH, COUNTS
from .loaders import SHUFFLE_BUFFER, Job, in_workers, webdataset_source

SIDE, SCALE, RATIO = 224, (0.08, 1.0), (3 / 4, 4 / 3)


def streammix(job: Job) -> Iterator[tuple]:
    from streammix import Loader, Mix, Shards

    sources = {
        name: Shards(shards).decode_image("jpg", SIDE, crop="random", flip=True).decode(only="cls")
        for name, shards in job.urls.items()
    }
    for batch in Loader(Mix(sources, COUNTS, steps_per_epoch=10**9), num_workers=job.workers):
        yield batch["image"], batch["cls"]


def cropped(image, side=SIDE, scale=SCALE):
    """The work of torchvision's RandomResizedCrop and RandomHorizontalFlip on a Pillow image."""
    import numpy as np
    from PIL import Image

    for _ in range(10):
        area = image.width * image.height * random.uniform(*scale)
        ratio = math.exp(random.uniform(*map(math.log, RATIO)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= image.width and height <= image.height:
            left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
            image = image.crop((left, top, left + width, top + height))
            break
    image = image.resize((side, side), Image.BILINEAR)
    return np.asarray(image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def webdataset(job: Job) -> Iterator[tuple]:
    import numpy as np
    import torch

    bytes(31 << 20)  # as streammix does: glibc then keeps freed memory, which spares Pillow many page faults
    sources = [
        webdataset_source(shards).decode("pil").to_tuple("jpg", "cls").map_tuple(cropped, None)
        for shards in job.urls.values()
    ]

    def batches() -> Iterator[tuple]:
        streams = list(zip(map(iter, sources), COUNTS.values(), strict=True))
        while True:
            images, labels = zip(*(one for stream, wanted in streams for one in islice(stream, wanted)), strict=True)
            yield torch.from_numpy(np.stack(images)), torch.tensor(labels)

    return iter(in_workers(batches, job.workers))


def dali(job: Job) -> Iterator[tuple]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=max(1, job.workers), device_id=None)
    def crops():
        jpegs, labels = fn.readers.webdataset(
            paths=_shards(job), ext=["jpg", "cls"], random_shuffle=True, initial_fill=SHUFFLE_BUFFER
        )
        images = fn.decoders.image_random_crop(jpegs, random_area=SCALE, random_aspect_ratio=RATIO, num_attempts=10)
        images = fn.resize(images, size=(SIDE, SIDE), interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    bytes(31 << 20)
    pipeline = crops()
    pipeline.build()
    while True:
        images, labels = pipeline.run()
        yield images.as_array(), labels


def mlx(job: Job) -> Iterator[tuple]:
    import mlx.data as dx

    members = []
    for shard in _shards(job):
        with tarfile.open(shard) as tar:
            keys = [name.removesuffix(".jpg") for name in tar.getnames() if name.endswith(".jpg")]
        members += [{"tar": shard.encode(), "jpg": f"{key}.jpg".encode(), "cls": f"{key}.cls".encode()} for key in keys]
    bytes(31 << 20)
    stream = (
        dx.buffer_from_vector(members)
        .shuffle()
        .to_stream()
        .repeat(-1)
        .read_from_tar("tar", "jpg", "image", from_key=True)
        .read_from_tar("tar", "cls", "label", from_key=True)
        .load_image("image", from_memory=True)
        .image_random_area_crop("image", SCALE, RATIO)
        .image_resize("image", SIDE, SIDE)
        .image_random_h_flip("image", 0.5)
        .batch(BATCH)
    )
    for batch in stream.prefetch(2 * job.workers, job.workers) if job.workers else stream:
        yield batch["image"], batch["label"]


def _shards(job: Job) -> list[str]:
    return [shard for shards in job.urls.values() for shard in shards]
