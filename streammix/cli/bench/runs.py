"""The runs that `bench` compares, each of which does more of the work than the one before."""

import dataclasses
import time
from collections import defaultdict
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

Runs = Iterator[tuple[str, BatchStream]]  # each with its name

_ENDLESS: dict[str, Any] = {"until": "longest", "pad": True, "steps_per_epoch": 10**12, "lanes": None}


def runs_of_file(mix_file: MixFile, decode: str | None, resize: int | None) -> Runs:
    """`decode` is None for a file that has stages of its own."""
    endless = partial(open_mix, mix_file, **ALONE, **_ENDLESS)
    if decode is None:
        yield "stages", endless(collate_fn=len)
        all_are_tokens = mix_file.token_sources == set(mix_file.sources)  # the default collation takes them at once
        yield "hand-over", endless(collate_fn=None if all_are_tokens else _collate)
        return
    try:
        Decode([] if decode == "none" else [decode], None, False, DEFAULT_LIMITS)
    except ConfigError as error:
        raise ConfigError(f"--decode takes none or a spec: {error}") from None
    handler = partial(_resized, resize) if resize else decode
    stages = None
    if handler != "none":
        stages = dict.fromkeys(mix_file.sources, lambda source: source.decode(handler))
    endless = partial(endless, by_source=False)
    yield "storage", endless(collate_fn=_payload_bytes)
    if stages:
        yield "decoding", endless(stages=stages, collate_fn=len)
    yield "hand-over", endless(stages=stages, collate_fn=_collate)


def runs_of_mix(mix: Mix) -> Runs:
    endless_plan = replace(lane_factory_of(mix).plan, pads_until_all_end=False, **_ENDLESS)
    lane_factory = dataclasses.replace(lane_factory_of(mix), plan=endless_plan)
    job = dataclasses.replace(job_of(mix), lane_factory=lane_factory, ranks=Ranks(0, 1))
    yield "stages", BatchStream(dataclasses.replace(job, collator=Collator(len, True, lane_factory.sources)))
    yield "hand-over", BatchStream(job)


def measure(mix: BatchStream, workers: int, seconds: float, batches_are_sizes: bool) -> Report:
    """`batches_are_sizes` says that each batch has been collated into the number of its bytes."""
    turn = max(1, workers)  # one batch from each worker
    with Loader(mix, num_workers=workers) as loader:
        batches = iter(loader)
        started = time.perf_counter()
        for _ in range(turn):
            next(batches)
        warmed_up = time.perf_counter()
        before = loader.stats()
        steps = 0
        payload_bytes = 0
        # Both ends of the measurement follow a whole turn of the workers, so full buffers do not flatter it.
        while not steps or steps % turn or time.perf_counter() < warmed_up + seconds:
            batch = next(batches)
            steps += 1
            if batches_are_sizes:
                payload_bytes += batch
            del batch
        elapsed = time.perf_counter() - warmed_up
        after = loader.stats()

    totals: dict[str, float] = defaultdict(int)  # over all sources
    stage_seconds: dict[str, dict[str, float]] = {name: {} for name in job_of(mix).lane_factory.plan.sources}
    for key, value in after.items():
        growth = value - before.get(key, 0)
        name, _, stage = key.rpartition("/seconds/")
        if name in stage_seconds:
            stage_seconds[name][stage] = growth
        else:
            totals[key.rpartition("/")[2]] += growth
    return {
        "samples": totals["samples"],
        "bytes": payload_bytes,
        "seconds": elapsed,
        "samples_per_second": totals["samples"] / elapsed,
        "fetched_mb_per_second": totals["bytes"] / elapsed / 1e6,
        "start_seconds": warmed_up - started,
        "stage_seconds": stage_seconds,
    }


def _resized(side: int, field: str, data: bytes) -> Any:
    if not is_image(field):
        return None
    image = read_image(data, "RGB", DEFAULT_LIMITS.image_pixels, extension(field))
    return np.array(ImageOps.fit(image, (side, side)))


def _payload_bytes(samples: list[Any]) -> int:
    total = 0
    for sample in samples:
        for field, value in sample.items():
            if type(value) is bytes:
                total += len(value)
            elif field[:2] != "__":
                total += _bytes_of_a_column(field, value)
    return total


def _bytes_of_a_column(field: str, value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    return len(payloads({field: value}).get(field, b""))


def _collate(samples: list[Any]) -> list[Any]:
    """Samples with other fields are collated apart, and none is padded: that is the trainer's business."""
    alike = defaultdict(list)
    for sample in samples:
        alike[frozenset(sample)].append(sample)
    return [collate(group) for group in alike.values()]
