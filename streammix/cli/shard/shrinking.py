"""`--max-side`: smaller copies of the samples' images, made on all cores."""

import io
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from streammix.cli.payloads import extension, is_image
from streammix.cli.shard.imported import Advance, Imported, Samples
from streammix.media.images.jpeg import START
from streammix.media.images.pictures import image_extension_of, loaded, open_picture
from streammix.media.images.pixels import converted, in_sixteen_bits

_QUALITY = 90
_MOST_PIXELS = 250_000_000  # more than a reader takes, since such pictures need shrinking most
_NOTES = {
    "damaged": "{:,} image(s) cannot be decoded, and were copied as they are, such as {}",
    "animated": "{:,} image(s) have several frames, and were copied as they are, such as {}.",
    "rare": "{:,} image(s) are of a kind that is not written again, and were copied as they are, such as {}.",
    "mask": "{:,} image(s), such as {}, were taken for masks, and shrunk without blending their values.",
}


class _Shrunk(NamedTuple):
    key: str
    fields: dict[str, bytes]
    outcomes: list[tuple[str, str]]  # for each large image: "shrunk" or a key of `_NOTES`, and the image's name


def shrunk(source: Imported, side: int) -> Imported:
    def read(advance: Advance) -> Samples:
        counts: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for key, fields, outcomes in _in_parallel(source.read(advance), side):
            for kind, example in outcomes:
                counts[kind] += 1
                examples.setdefault(kind, example)
            yield key, fields
        for kind, note in _NOTES.items():
            if counts[kind]:
                source.warnings.append(note.format(counts[kind], examples[kind]))
        if not counts:
            source.warnings.append(f"--max-side had no effect: no field such as jpg or png has a side over {side:,}.")

    return replace(source, read=read)


def _in_parallel(samples: Samples, side: int) -> Iterator[_Shrunk]:
    """On processes, since Pillow's encoders hold the interpreter's lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending: deque[Future[_Shrunk]] = deque()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        for key, fields in samples:
            pending.append(pool.submit(_shrink, key, fields, side))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does."""

    def end_with_it() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()


def _shrink(key: str, fields: dict[str, bytes], side: int) -> _Shrunk:
    images = [field for field in fields if is_image(field)]
    outcomes = []
    for field in images:
        try:
            if fields[field].startswith(START):
                kind, fields[field] = _jpeg(fields[field], side)
            else:
                kind, fields[field] = _other(fields[field], extension(field), side, has_sibling=len(images) > 1)
        except (ValueError, OSError, SyntaxError) as error:
            outcomes.append(("damaged", f"{key}.{field}: {error}. `streammix check` lists the damaged ones."))
            continue
        if kind:
            outcomes.append((kind, f"{key}.{field}"))
    return _Shrunk(key, fields, outcomes)


def _jpeg(data: bytes, side: int) -> tuple[str | None, bytes]:
    """It stays turned as it is stored, and keeps its EXIF, so that every reader sees it as it saw the original."""
    picture = open_picture(data, _MOST_PIXELS)
    height, width = picture.orientation.turn(picture.size)
    size = _fitted(width, height, side)
    if size is None:
        return None, data
    # The decoder shrinks for free, but coarsely, so it leaves at least twice the size that is wanted.
    shrink = max(shrink for shrink in picture.shrinks if shrink == 1 or max(height, width) >= 2 * side * shrink)
    image = Image.fromarray(picture.whole(shrink))
    image = image.resize(size, Image.Resampling.LANCZOS, (0, 0, width / shrink, height / shrink))
    original = JpegImageFile(io.BytesIO(data))
    if original.mode == "CMYK":
        original.info.pop("icc_profile", None)
    if original.mode == "L":
        image = image.convert("L")
    return "shrunk", _encoded(image, "JPEG", original.info)


def _other(data: bytes, suffix: str, side: int, has_sibling: bool) -> tuple[str | None, bytes]:
    image = loaded(data, _MOST_PIXELS, suffix)
    size = _fitted(*image.size, side)
    if size is None:
        return None, data
    if getattr(image, "is_animated", False):
        return "animated", data
    if image_extension_of(data) is None:
        return "rare", data
    is_mask = image.mode in ("1", "P") or (has_sibling and len(image.getbands()) == 1)
    smaller = _resized(image, size, is_mask)
    kind = "mask" if is_mask else "shrunk"
    return kind, _encoded(smaller, image.format, smaller.info)


def _resized(image: Image.Image, size: tuple[int, int], is_mask: bool) -> Image.Image:
    """It keeps its depth and its transparency, in a form that Pillow writes and that decodes to the same picture."""
    method = Image.Resampling.NEAREST if is_mask else Image.Resampling.LANCZOS
    if "transparency" in image.info and not is_mask:  # one colour stands for it, which blending would lose
        return converted(image, "RGBA").resize(size, method)
    levels = None
    with suppress(ValueError):  # 32 bits, which are resized as they are
        levels = in_sixteen_bits(image)
    if levels is None:
        return image.resize(size, method)
    wide = Image.fromarray(levels.astype(np.int32)).resize(size, method)
    smaller = Image.fromarray(np.asarray(wide).clip(0, 0xFFFF).astype(np.uint16))
    smaller.info = image.info
    return smaller


def _fitted(width: int, height: int, side: int) -> tuple[int, int] | None:
    """None if it is small enough already."""
    longer = max(width, height)
    if longer <= side:
        return None
    return max(1, round(width * side / longer)), max(1, round(height * side / longer))


def _encoded(image: Image.Image, format: str | None, info: dict[Any, Any]) -> bytes:
    options = {name: info[name] for name in ("exif", "icc_profile", "transparency") if name in info}
    if format in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = _QUALITY
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
