"""`streammix bench`: how fast a mix runs here, and which part holds it back."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streammix.cli.common.arguments import (
    ALONE,
    AsJson,
    MixWords,
    StorageOptions,
    open_mix,
    read_mix,
    storage_options_of,
)
from streammix.cli.common.output import Report, figure, finish, many, say, table
from streammix.errors import ConfigError, StreamMixError

if TYPE_CHECKING:
    from streammix.mix import Mix

_PARTS = {"storage": "read and batch", "decoding": "and decode", "hand-over": "and collate, hand over"}
_ADVICE = {
    "storage": "Try more workers. For a bucket, try a larger buffer, or a cache on a local disk.",
    "decoding": "Try more workers, up to the number of cores; or store smaller images, or decode on the GPU.",
    "hand-over": "Make the batches smaller: resize in the workers (try --resize 224), and keep images as uint8.",
}


def bench(
    words: MixWords,
    workers: Annotated[int, typer.Option(min=0, max=1024, help="num_workers.")] = min(8, os.cpu_count() or 1),
    seconds: Annotated[float, typer.Option(min=0.01, max=86_400, help="The length of each measurement.")] = 5,
    decode: Annotated[str, typer.Option(help="An image spec such as rgb8, torchrgb or pil; or none.")] = "rgb8",
    resize: Annotated[
        int | None, typer.Option(min=1, max=16_384, metavar="N", help="Instead, fit images to N x N uint8 RGB.")
    ] = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Measure samples and MB a second, and name the limit.

    It runs the mix three times: reading only, then decoding too, then collating and handing over too.
    """
    options = storage_options_of(storage_option)
    names = list(read_mix(words, options).sources)

    from streammix.pipeline.decoding import Decode

    try:
        Decode([] if decode == "none" else [decode], None, False, 1)
    except ConfigError as error:
        raise ConfigError(f"--decode takes none or an image spec: {error}") from None
    endless = ALONE | {"steps_per_epoch": 10**12, "by_source": False}
    handler = partial(_resized, resize) if resize else decode
    stages = None if handler == "none" else dict.fromkeys(names, lambda source: source.decode(handler))

    def measure(part: str, collate_fn: Callable[[list[Any]], Any]) -> Report:
        print(f"Measuring {part} for {seconds:g} s ...", file=sys.stderr)
        staged = None if part == "storage" else stages
        mix = open_mix(words, storage_options=options, stages=staged, collate_fn=collate_fn, **endless)
        try:
            return _measure(mix, workers, seconds)
        except RuntimeError as error:  # how torch tells that a worker died, or that shared memory ran out
            cause = str(error).strip().rpartition("\n")[2]
            raise StreamMixError(f"The {part} run failed ({cause}). Try fewer --workers, or --resize.") from None

    parts = {"storage": measure("storage", _weigh)}
    if stages:
        parts["decoding"] = measure("decoding", _count)
    parts["hand-over"] = measure("hand-over", _collate)
    # Payload is weighed only in the first run, where the fields are still bytes.
    sample_bytes = parts["storage"]["bytes"] / parts["storage"]["samples"]
    for part in parts.values():
        part["bytes"] = round(part["samples"] * sample_bytes)
        part["mb_per_second"] = part["samples_per_second"] * sample_bytes / 1e6
    costs = [0, *(1 / part["samples_per_second"] for part in parts.values())]
    added = [max(0, after - before) for before, after in pairwise(costs)]
    for part, cost in zip(parts.values(), added, strict=True):
        part["share_of_time"] = cost / sum(added)
    report = {
        "workers": workers,
        "decode": "rgb8" if resize else decode,
        "resize": resize,
        **{figure: parts["hand-over"][figure] for figure in ("samples_per_second", "mb_per_second")},
        "limit": max(parts, key=lambda name: parts[name]["share_of_time"]),
        "parts": parts,
    }
    finish(report, as_json, _show)


def _resized(side: int, field: str, data: bytes) -> Any:
    import numpy as np
    from PIL import ImageOps

    from streammix.cli.common.fields import is_image, open_image

    return np.array(ImageOps.fit(open_image(data).convert("RGB"), (side, side))) if is_image(field) else None


def _weigh(samples: list[Any]) -> tuple[int, int, None]:
    return len(samples), sum(len(data) for sample in samples for data in sample.values() if type(data) is bytes), None


def _count(samples: list[Any]) -> tuple[int, int, None]:
    return len(samples), 0, None


def _collate(samples: list[Any]) -> tuple[int, int, list[Any]]:
    """Samples with other fields are collated apart: making them alike is the trainer's business."""
    from streammix.run.collate import collate

    alike = defaultdict(list)
    for sample in samples:
        alike[frozenset(sample)].append(sample)
    return len(samples), 0, [collate(group) for group in alike.values()]


def _measure(mix: "Mix", workers: int, seconds: float) -> Report:
    from streammix.loader import Loader

    def fetched() -> float:
        return sum(value for name, value in loader.stats().items() if name.endswith("/bytes"))

    with Loader(mix, num_workers=workers) as loader:
        batches, started, turn = iter(loader), time.perf_counter(), max(1, workers)
        for _ in range(turn):
            next(batches)
        began, before, samples, payload = time.perf_counter(), fetched(), 0, 0
        # Both ends of the measurement follow a whole turn of the workers, so full buffers do not flatter it.
        while not samples or time.perf_counter() < began + seconds:
            for _ in range(turn):
                count, amount, _ = next(batches)
                samples, payload = samples + count, payload + amount
        elapsed = time.perf_counter() - began
        return {
            "samples": samples,
            "bytes": payload,
            "seconds": elapsed,
            "samples_per_second": samples / elapsed,
            "fetched_mb_per_second": (fetched() - before) / elapsed / 1e6,
            "start_seconds": began - started,
        }


def _show(report: Report) -> None:
    rows = [
        (
            f"{name} ({_PARTS[name]})",
            figure(part["samples_per_second"]),
            figure(part["mb_per_second"]),
            figure(part["fetched_mb_per_second"]),
            f"{part['start_seconds']:.1f} s",
            f"{part['share_of_time']:.0%}",
        )
        for name, part in report["parts"].items()
    ]
    table(("up to", "samples/s", "MB/s", "fetched MB/s", "start", "share of time"), rows)
    say()
    say(
        f"{figure(report['samples_per_second'])} samples/s and {figure(report['mb_per_second'])} MB/s with "
        f"{many(report['workers'], 'worker')}. The limit is {report['limit']}. {_ADVICE[report['limit']]}"
    )
    storage = report["parts"]["storage"]
    if storage["fetched_mb_per_second"] < storage["mb_per_second"] / 4:
        say("Most samples came from the buffers or the cache, so this says little of the storage itself.")
