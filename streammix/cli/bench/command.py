"""`streammix bench`: how fast a mix runs here, and which part holds it back."""

import os
import sys
from itertools import pairwise
from typing import Annotated

import typer

from streammix.cli.arguments import AsJson, MixWords, StorageOptions, read_mix, storage_options_of
from streammix.cli.output import Report, figure, finish, many, say, table
from streammix.cli.python_mix import python_mix
from streammix.errors import ConfigError, StreamMixError

_PARTS = {
    "storage": "read and batch",
    "decoding": "and decode",
    "stages": "read, run stages and batch",
    "hand-over": "and collate, hand over",
}
_ADVICE = {
    "storage": "Try more workers. For a bucket, try a larger buffer, or a cache on a local disk.",
    "decoding": "Try more workers, up to the number of cores; or store smaller images, or decode on the GPU.",
    "stages": "Try more workers, up to the number of cores; or threads= on a stage that waits or frees the GIL.",
    "hand-over": "Make the batches smaller: resize in the workers (try --resize 224), and keep images as uint8.",
}


def bench(
    words: MixWords,
    workers: Annotated[int, typer.Option(min=0, max=1024, help="num_workers.")] = min(8, os.cpu_count() or 1),
    seconds: Annotated[float, typer.Option(min=0.01, max=86_400, help="The length of each measurement.")] = 5,
    decode: Annotated[
        str | None, typer.Option(help="A spec of decode, such as torchrgb, pil or audio; or none. [default: rgb8]")
    ] = None,
    resize: Annotated[
        int | None, typer.Option(min=1, max=16_384, metavar="N", help="Instead, fit images to N x N uint8 RGB.")
    ] = None,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Measure samples and MB a second and each stage's seconds, and name the limit.

    It runs a mix file three times: reading only, then decoding too, then collating and handing over too. A mix that has
    stages or is built in Python runs with its own stages, and then with collation and the hand-over too.
    """
    options = storage_options_of(storage_option)
    mix = python_mix(words, options)
    mix_file = None
    if mix is None:
        mix_file = read_mix(words, options)
    has_own_stages = mix_file is None or bool(mix_file.stages or mix_file.token_sources)
    if has_own_stages and (decode or resize):
        raise ConfigError("This mix runs its own stages, or has token files. Leave --decode and --resize out.")
    if decode and resize:
        print("--resize decodes to uint8 RGB, so --decode has no effect.", file=sys.stderr)
    if has_own_stages:
        decode = None
    elif resize or not decode:
        decode = "rgb8"

    from streammix.cli.bench.runs import measure, runs_of_file, runs_of_mix

    if mix_file is not None:
        runs = runs_of_file(mix_file, decode, resize)
    elif mix is not None:
        runs = runs_of_mix(mix)

    parts = {}
    for name, run in runs:
        print(f"Measuring {name} for {seconds:g} s ...", file=sys.stderr)
        try:
            parts[name] = measure(run, workers, seconds, batches_are_sizes=name == "storage")
        except RuntimeError as error:  # how torch tells that a worker died, or that shared memory ran out
            cause = str(error).strip().rpartition("\n")[2]
            raise StreamMixError(f"The {name} run failed ({cause}). Try fewer --workers, or --resize.") from None
    finish({"workers": workers, "decode": decode, "resize": resize} | _verdict(parts), as_json, _show)


def _verdict(parts: dict[str, Report]) -> Report:
    _add_payload_rates(parts)
    _add_shares_of_time(parts)
    whole = parts["hand-over"]
    limit = max(parts, key=lambda name: parts[name]["share_of_time"])
    if limit == "stages" and _mostly_reads(whole["stage_seconds"]):
        limit = "storage"
    figures = {key: whole[key] for key in ("samples_per_second", "mb_per_second", "stage_seconds")}
    return figures | {"limit": limit, "parts": parts}


def _add_payload_rates(parts: dict[str, Report]) -> None:
    """The payload is measured only where the fields are still bytes. A mix with stages of its own has no such run."""
    if "storage" not in parts:
        for part in parts.values():
            part.update(bytes=None, mb_per_second=None)
        return
    sample_bytes = parts["storage"]["bytes"] / parts["storage"]["samples"]
    for part in parts.values():
        part["bytes"] = round(part["samples"] * sample_bytes)
        part["mb_per_second"] = part["samples_per_second"] * sample_bytes / 1e6


def _add_shares_of_time(parts: dict[str, Report]) -> None:
    """If a sample takes 1 ms in the first run, 4 in the second and 5 in the third, their shares are 20, 60 and 20%."""
    seconds_for_a_sample = [0, *(1 / part["samples_per_second"] for part in parts.values())]
    added = [max(0, after - before) for before, after in pairwise(seconds_for_a_sample)]
    for part, seconds in zip(parts.values(), added, strict=True):
        part["share_of_time"] = seconds / sum(added)


def _mostly_reads(stage_seconds: dict[str, dict[str, float]]) -> bool:
    reading = sum(stages.get("read", 0) for stages in stage_seconds.values())
    total = sum(sum(stages.values()) for stages in stage_seconds.values())
    return reading > total / 2


def _show(report: Report) -> None:
    rows = [
        (
            f"{name} ({_PARTS[name]})",
            figure(part["samples_per_second"]),
            "-" if part["mb_per_second"] is None else figure(part["mb_per_second"]),
            figure(part["fetched_mb_per_second"]),
            f"{part['start_seconds']:.1f} s",
            f"{part['share_of_time']:.0%}",
        )
        for name, part in report["parts"].items()
    ]
    table(("up to", "samples/s", "MB/s", "fetched MB/s", "start", "share of time"), rows)
    say()
    spent = [(name, *pair) for name, stages in report["stage_seconds"].items() for pair in stages.items()]
    total = sum(amount for *_, amount in spent) or 1
    shares = [(name, stage, f"{amount:.3f}", f"{amount / total:.0%}") for name, stage, amount in spent]
    table(("source", "stage", "seconds", "share"), shares, left=2)
    say()
    payload = "" if report["mb_per_second"] is None else f" and {figure(report['mb_per_second'])} MB/s"
    say(
        f"{figure(report['samples_per_second'])} samples/s{payload} with {many(report['workers'], 'worker')}. "
        f"The limit is {report['limit']}. {_ADVICE[report['limit']]}"
    )
    storage = report["parts"].get("storage")
    if storage and storage["fetched_mb_per_second"] < storage["mb_per_second"] / 4:
        say("Most samples came from the buffers or the cache, so this says little of the storage itself.")
