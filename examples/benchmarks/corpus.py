"""The data that the benchmarks read: made once, with webdataset's `TarWriter` defaults, and then reused.

A corpus is a folder with two sources, `a/` and `b/`, whose shards are `00000.tar`, `00001.tar`, ... A "text" sample has
200 to 2,000 bytes in `txt`, an "images" sample a JPEG of about 90 kB in `jpg`, and all have a label in `cls`. "small"
and "large" are for decoding: JPEGs cut from the photographs that scikit-image ships.
"""

import io
import os
import random
import shutil
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

COUNTS = {"a": 84, "b": 42}
BATCH = sum(COUNTS.values())
RAW = ("text", "images")
FIELD = {"text": "txt", "images": "jpg", "small": "jpg", "large": "jpg"}
# Shards of about 50 MB. Both sources are too large to be counted unasked, or to fit in the default buffer.
SHARDS = {"a": 12, "b": 6}
SAMPLES_PER_SHARD = {"text": 10_000, "images": 530, "small": 500, "large": 210}
PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg"]


def made_once(folder: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` fill `folder`, unless an earlier run got to the end of that."""
    done = folder.with_name(f"{folder.name}.done")
    if not (done.exists() and folder.exists()):
        print(f"Making {folder}", file=sys.stderr)
        done.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        done.touch()
    return folder


def corpus(data: Path, kind: str) -> Path:
    """The corpus of that kind, about 900 MB."""

    def make(folder: Path) -> None:
        from webdataset import TarWriter

        payloads = texts() if kind == "text" else jpegs() if kind == "images" else _photos(kind)
        for source, shards in SHARDS.items():
            (folder / source).mkdir()
            for shard in range(shards):
                with TarWriter(str(folder / source / f"{shard:05d}.tar")) as writer:
                    for number in range(SAMPLES_PER_SHARD[kind]):
                        key = f"{source}{shard:05d}{number:06d}"
                        writer.write({"__key__": key, FIELD[kind]: next(payloads), "cls": shard})

    return made_once(data / kind, make)


def linked(data: Path, kind: str, name: str, shards: dict[str, int]) -> Path:
    """A corpus with any sources and shard counts. Hard links make it free on disk and in the page cache."""
    originals = sorted(corpus(data, kind).glob("*/*.tar"))

    def make(folder: Path) -> None:
        paths = [folder / source / f"{shard:05d}.tar" for source, count in shards.items() for shard in range(count)]
        for number, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            os.link(originals[number % len(originals)], path)

    return made_once(data / f"{kind}-{name}", make)


def urls(folder: Path, base: str | None = None) -> dict[str, list[str]]:
    """Each source's shards: paths, or URLs under `base`, where a bucket serves `folder`."""
    return {
        source.name: [f"{base or folder}/{source.name}/{shard.name}" for shard in sorted(source.glob("*.tar"))]
        for source in sorted(folder.iterdir())
    }


def sample_bytes(data: Path, kind: str) -> float:
    """The tar bytes of an average sample, headers included."""
    shards = list(corpus(data, kind).glob("*/*.tar"))
    return sum(shard.stat().st_size for shard in shards) / (len(shards) * SAMPLES_PER_SHARD[kind])


def texts() -> Iterator[bytes]:
    rng = random.Random(0)
    letters = bytes(rng.choices(b"   aaeeeiioonnttsshrdlucmfwypvbgk", k=1_000_000))
    while True:
        start = rng.randrange(len(letters) - 2000)
        yield letters[start : start + rng.randint(200, 2000)]


def jpegs() -> Iterator[bytes]:
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    pool = []
    for _ in range(200):
        # Smooth colour with grain on top compresses about as a photograph of this size does.
        colour = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(colour) + rng.normal(0, rng.uniform(8, 18), (375, 500, 1))
        jpeg = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(jpeg, "JPEG", quality=90)
        pool.append(jpeg.getvalue())
    while True:
        yield pool[rng.integers(len(pool))]


def photographs(kind: str) -> Iterator:
    """Pillow images without end, a quarter of them upright. A large one is four small ones, to be as sharp as they."""
    from PIL import Image, ImageOps

    if not (package := find_spec("skimage")):
        raise SystemExit("The photographs come with scikit-image: pip install scikit-image")
    originals = [Image.open(Path(package.origin).with_name("data") / name).convert("RGB") for name in PHOTOGRAPHS]
    rng = random.Random(0)

    def view(width: int, height: int):
        where = rng.random(), rng.random()
        return ImageOps.fit(rng.choice(originals), (width, height), Image.LANCZOS, rng.uniform(0, 0.05), where)

    while True:
        if kind == "small":
            picture = view(500, 375)
        else:
            picture = Image.new("RGB", (1024, 768))
            for corner in (0, 0), (512, 0), (0, 384), (512, 384):
                picture.paste(view(512, 384), corner)
        yield picture.transpose(Image.ROTATE_90) if rng.random() < 0.25 else picture


def _photos(kind: str) -> Iterator[bytes]:
    rng, pictures, pool = random.Random(1), photographs(kind), []
    for _ in range(300):
        quality, colour = rng.choice(
            [(95, "4:4:4"), (97, "4:2:0")] if kind == "small" else [(91, "4:2:0"), (92, "4:2:0")]
        )
        next(pictures).save(jpeg := io.BytesIO(), "JPEG", quality=quality, subsampling=colour)
        pool.append(jpeg.getvalue())
    while True:
        yield rng.choice(pool)
