"""One digest for all that decides a mix's batches, so that a replica of another mix is noticed.

Stored cursors hold it, so it must stay the same in later releases. It is therefore made of values, public names and the
keys that are spelled out here, and never of the names of our own modules, classes or fields. An option that is added
later must count only where it is used.
"""

from streammix.plan.blueprint import Blueprint
from streammix.run.lane import LocalSupply
from streammix.service.traits import digest_of

_ID_LENGTH = 16


def identity_of(supply: LocalSupply, tag: str = "") -> str:
    sources = list(supply.sources.values())
    return digest_of([_plan_of(supply.blueprint), sources, tag])[:_ID_LENGTH]


def _plan_of(blueprint: Blueprint) -> dict[str, object]:
    """What it leaves out follows from the data or from the stages."""
    recipe = blueprint.recipe
    sources = [(name, facts.kind, facts.fingerprint, facts.samples) for name, facts in blueprint.sources.items()]
    return {
        "sources": sources,
        "steps": recipe.steps,
        "shares": recipe.shares,
        "ramp": recipe.ramp,
        "seed": blueprint.seed,
        "buffer": blueprint.buffer,
        "lanes": blueprint.lanes,
        "steps_per_epoch": blueprint.steps_per_epoch,
        "until": blueprint.until,
        "pad": None if blueprint.default_pad else blueprint.pad,
        "batches": blueprint.batches,
        "batch_length": blueprint.batch_length,
        "batch_sizes": blueprint.sizes,
    }
