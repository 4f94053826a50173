"""`streammix plan`: what a run would serve and cost, before it is started."""

from typing import Annotated

import typer

from streammix.cli.arguments import AsJson, MixWords, StorageOptions, read_mix, storage_options_of
from streammix.cli.output import Report, figure, finish, many, say, size, table
from streammix.cli.python_mix import python_mix
from streammix.errors import ConfigError


def plan(
    words: MixWords,
    ranks: Annotated[int, typer.Option(min=1, help="The world size.")] = 1,
    workers: Annotated[int, typer.Option(min=0, help="num_workers on each rank.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, max=10**12, help="The run's length. [default: an epoch]")] = None,
    steps_per_second: Annotated[float, typer.Option(help="The trainer's speed, for the rates.")] = 1.0,
    storage_option: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Tell a run's epoch length, repeats, memory, bytes and requests.

    A large source without an index is sampled, not scanned, and stages that filter, cut, pack or pool are tried on a
    few samples. Figures that rest on either are marked with ~.
    """
    from streammix.cli.plan.forecast import forecast
    from streammix.cli.plan.outline import outline_of_file, outline_of_mix

    if not 0 < steps_per_second < 1e9:
        raise ConfigError(f"--steps-per-second must be a number above 0, but is {steps_per_second}.")
    options = storage_options_of(storage_option)
    mix = python_mix(words, options)
    outline = outline_of_file(read_mix(words, options)) if mix is None else outline_of_mix(mix)
    finish(forecast(outline, ranks, workers, steps, steps_per_second), as_json, _show)


def _show(report: Report) -> None:
    _show_run(report)
    say()
    rows = [_source_row(name, source, report) for name, source in report["sources"].items()]
    table(("source", "read as", "shards", "size", "samples", "a batch", "served", "passes"), rows, left=2)
    say()
    for name, source in report["sources"].items():
        if _was_tried(source):
            _show_trial(name, source)
    _show_costs(report)
    if any(source["estimated"] for source in report["sources"].values()):
        say("A count with ~ is an estimate from a few places in the shards. `streammix index` makes it exact.")
    for warning in report["warnings"]:
        say(f"warning: {warning}")


def _show_run(report: Report) -> None:
    batch = f"{report['batch_size']:,} samples in a rank's batch"
    if report["batch_size_varies"]:
        batch += ", on average"
    say(
        f"{many(report['ranks'], 'rank')} with {many(report['workers'], 'worker')} each: "
        f"{many(report['lanes'], 'lane')}, {batch}."
    )
    if report["accumulation_steps"] > 1:
        say(f"A step is the optimizer's: {report['accumulation_steps']:,} batches on each rank.")
    about = _tilde(report["epoch_estimated"])
    say(
        f"An epoch is {about}{many(report['epoch_steps'], 'step')}. "
        f"This plan covers {many(report['steps'], 'step')}, or {about}{figure(report['epochs'])} epoch(s)."
    )


def _source_row(name: str, source: Report, report: Report) -> tuple[str, ...]:
    read_as = source["kind"]
    if source["sequential"]:
        read_as += ", front to back"
    samples = passes = "?"
    if source["samples"]:
        samples = f"{_tilde(source['estimated'])}{source['samples']:,}"
        passes = _tilde(source["estimated"] or _was_tried(source)) + figure(source["passes"])
    in_a_batch = figure(source["served"] / report["steps"] / report["ranks"] / report["accumulation_steps"])
    shards = f"{source['shards']:,}"
    return name, read_as, shards, size(source["bytes"]), samples, in_a_batch, f"{source['served']:,}", passes


def _show_trial(name: str, source: Report) -> None:
    items = f"{figure(source['items_per_sample'])} item(s)"
    if source["item_length"]:
        items += f" of length {figure(source['item_length'])}"
    say(f"In a trial of its stages, a sample of {name} gave {items}.")


def _show_costs(report: Report) -> None:
    say(
        f"Memory: about {size(report['lane_memory'])} a lane and {size(report['rank_memory'])} a rank, before decoding."
    )
    say(f"Storage, over all ranks: about {size(report['fetched_bytes'])} in {many(report['requests'], 'request')}.")
    if not report["pad"]:
        say("Each rank ends when its data does, so some may take a few steps more or fewer.")
    if report["bytes_per_second"]:
        say(
            f"At {report['steps_per_second']:g} step(s) a second: about {size(report['bytes_per_second'])}/s and "
            f"{figure(report['requests_per_second'])} requests/s."
        )
    else:
        say("Every source fits its buffer, so each lane fetches a sample only once.")


def _tilde(is_estimate: bool) -> str:
    return "~" if is_estimate else ""


def _was_tried(source: Report) -> bool:
    return bool(source["item_length"] or source["items_per_sample"] != 1)
