"""One digest for all that decides a mix's batches, so that a replica of another mix is noticed.

Stored cursors hold it, so it must stay the same in later releases. It is therefore made of values, public names and the
keys that are spelled out here, and never of the names of our own modules, classes or fields. An option that is added
later must count only where it is used.
"""

from streammix.plan import MixPlan
from streammix.runtime.function_digest import digest_of
from streammix.runtime.local_lane import LocalLaneFactory

_ID_LENGTH = 16


def identity_of(lane_factory: LocalLaneFactory, tag: str = "") -> str:
    sources = list(lane_factory.sources.values())
    return digest_of([_plan_of(lane_factory.plan), sources, tag])[:_ID_LENGTH]


def _plan_of(plan: MixPlan) -> dict[str, object]:
    """What it leaves out follows from the data or from the stages."""
    schedule = plan.weight_schedule
    infos = plan.sources | plan.uncounted  # so that publishing an index does not strand the cursors
    sources = [(name, info.kind, info.fingerprint, info.samples) for name, info in infos.items()]
    decisive: dict[str, object] = {
        "sources": sources,
        "steps": schedule.steps,
        "shares": schedule.shares,
        "ramp": schedule.ramp,
        "seed": plan.seed,
        "buffer": plan.buffer,
        "lanes": plan.lanes,
        "steps_per_epoch": plan.steps_per_epoch,
        "until": plan.until,
        "pad": None if plan.default_pad else plan.pad,
        "batches": plan.batches,
        "batch_length": plan.batch_length,
        "batch_sizes": plan.sizes,
    }
    if plan.global_batches:
        decisive["global_batch_size"] = plan.global_batches * plan.batch_size
    return decisive
