"""The runs that `bench` compares, each of which does more of the work than the one before."""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import ImageOps

from streammix.batching.collate import collate
from streammix.batching.collator import Collator
from streammix.cli.arguments import ALONE, open_mix
from streammix.cli.output import Report
from streammix.cli.payloads import DEFAULT_LIMITS, extension, is_image, payloads
from streammix.errors import ConfigError
from streammix.loader import Loader
from streammix.media.decode import Decode
from streammix.media.images.pictures import read_image
from streammix.mix import Mix, lane_factory_of
from streammix.runtime.batch_stream import BatchStream, job_of
from streammix.runtime.ranks import Ranks
from streammix.spec.mixfile import MixFile

Trials = Iterator[tuple[str, BatchStream]]

_ENDLESS: dict[str, Any] = {"until": "longest", "pad": True, "steps_per_epoch": 10**12, "lanes": None}


def trials_of_file(mix_file: MixFile, decode: str | None, resize: int | None) -> Trials:
    """`decode` is None for a file that has stages of its own."""
    endless = partial(open_mix, mix_file, **ALONE, **_ENDLESS)
    if decode is None:
        yield "stages", endless(collate_fn=len)
        yield "hand-over", endless(collate_fn=_collate)
        return
    try:
        Decode([] if decode == "none" else [decode], None, False, DEFAULT_LIMITS)
    except ConfigError as error:
        raise ConfigError(f"--decode takes none or a spec: {error}") from None
    handler = partial(_resized, resize) if resize else decode
    stages = None if handler == "none" else dict.fromkeys(mix_file.sources, lambda source: source.decode(handler))
    endless = partial(endless, by_source=False)
    yield "storage", endless(collate_fn=_weigh)
    if stages:
        yield "decoding", endless(stages=stages, collate_fn=len)
    yield "hand-over", endless(stages=stages, collate_fn=_collate)


def trials_of(mix: Mix) -> Trials:
    lane_factory = dataclasses.replace(lane_factory_of(mix), plan=replace(lane_factory_of(mix).plan, **_ENDLESS))
    job = dataclasses.replace(job_of(mix), lane_factory=lane_factory, ranks=Ranks(0, 1))
    yield "stages", BatchStream(dataclasses.replace(job, collator=Collator(len, True, lane_factory.sources)))
    yield "hand-over", BatchStream(job)


def measure(mix: BatchStream, workers: int, seconds: float, weighs: bool) -> Report:
    """`weighs` says that each batch is the number of its bytes."""
    with Loader(mix, num_workers=workers) as loader:
        batches, started, turn = iter(loader), time.perf_counter(), max(1, workers)
        for _ in range(turn):
            next(batches)
        began, before, steps, payload = time.perf_counter(), loader.stats(), 0, 0
        # Both ends of the measurement follow a whole turn of the workers, so full buffers do not flatter it.
        while not steps or steps % turn or time.perf_counter() < began + seconds:
            batch = next(batches)
            steps, payload = steps + 1, payload + (batch if weighs else 0)
            del batch
        elapsed, after = time.perf_counter() - began, loader.stats()
    totals: Counter[str] = Counter()
    spent: dict[str, dict[str, float]] = {name: {} for name in job_of(mix).lane_factory.plan.sources}
    for key, value in after.items():
        name, _, stage = key.rpartition("/seconds/")
        if name in spent:
            spent[name][stage] = value - before.get(key, 0)
        else:
            totals.update({key.rpartition("/")[2]: value - before.get(key, 0)})
    return {
        "samples": totals["samples"],
        "bytes": payload,
        "seconds": elapsed,
        "samples_per_second": totals["samples"] / elapsed,
        "fetched_mb_per_second": totals["bytes"] / elapsed / 1e6,
        "start_seconds": began - started,
        "stage_seconds": spent,
    }


def _resized(side: int, field: str, data: bytes) -> Any:
    if not is_image(field):
        return None
    image = read_image(data, "RGB", DEFAULT_LIMITS.image_pixels, extension(field))
    return np.array(ImageOps.fit(image, (side, side)))


def _weigh(samples: list[Any]) -> int:
    return sum(
        len(value) if type(value) is bytes else _weigh_other(field, value)
        for one in samples
        for field, value in one.items()
    )


def _weigh_other(field: str, value: Any) -> int:
    if field[:2] == "__":
        return 0
    return value.nbytes if isinstance(value, np.ndarray) else len(payloads({field: value}).get(field, b""))


def _collate(samples: list[Any]) -> list[Any]:
    """Samples with other fields are collated apart, and none is padded: that is the trainer's business."""
    alike = defaultdict(list)
    for sample in samples:
        alike[frozenset(sample)].append(sample)
    return [collate(group) for group in alike.values()]
