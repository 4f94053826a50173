"""What a forecast starts from, whether the mix is written in a file or built in Python."""

from typing import TYPE_CHECKING, NamedTuple

from streammix.cli.common.python_mix import joined_sources, shard_sources
from streammix.cli.planning.survey import Survey, survey
from streammix.errors import ConfigError
from streammix.mixfile import MixFile
from streammix.plan.blueprint import Blueprint
from streammix.plan.layout import DEFAULT_BUFFER
from streammix.settings import byte_size

if TYPE_CHECKING:
    from streammix.mix import Mix


class Outline(NamedTuple):
    blueprint: Blueprint  # its sources are not used
    surveys: dict[str, Survey]
    indexes: dict[str, object]  # each Shards' `index=`
    recounted: tuple[str, ...] = ()  # the sources whose stages change the number of samples
    joined: tuple[str, ...] = ()


def outline_of_file(mix_file: MixFile) -> Outline:
    options = mix_file.options
    blueprint = Blueprint(
        sources={},
        recipe=mix_file.recipe()[0],
        seed=options.get("seed", 0),
        buffer=byte_size("buffer", options.get("buffer", DEFAULT_BUFFER)),
        lanes=options.get("lanes"),
        steps_per_epoch=options.get("steps_per_epoch"),
        until=options.get("until", "longest"),
        pad=options.get("pad", True),
    )
    return Outline(blueprint, survey(mix_file), {name: one.get("index") for name, one in mix_file.sources.items()})


def outline_of(mix: "Mix") -> Outline:
    from streammix.mix import supply_of

    blueprint, shards, sources = supply_of(mix).blueprint, shard_sources(mix), supply_of(mix).sources
    options = {"steps_per_epoch": blueprint.steps_per_epoch, "pad": blueprint.pad, "until": blueprint.until}
    surveyed = survey(MixFile(shards, options))
    surveys = {name: surveyed.get(name, Survey(facts, False, 0, False)) for name, facts in blueprint.sources.items()}
    if not blueprint.pad and (unknown := [name for name, one in surveys.items() if not one.facts.samples]):
        raise ConfigError(f"A pass over {unknown[0]!r} cannot be planned: a Stream does not tell its length.")
    recounted = tuple(name for name, one in sources.items() if one.pipeline.recuts or one.pipeline.has("filter"))
    indexes = {name: one["index"] for name, one in shards.items()}
    return Outline(blueprint, surveys, indexes, recounted, joined_sources(mix))
