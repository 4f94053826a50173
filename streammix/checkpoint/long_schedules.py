"""Keep a `Schedule` of many entries out of the stored state, and take it from the mix again at a resume."""

from msgspec.structs import replace

from streammix.checkpoint.packed import pack
from streammix.checkpoint.remaining import drawn_by_lane
from streammix.checkpoint.state import SourceState, State
from streammix.hashing import digest
from streammix.mixing.quota import even_spans, spans_before, spans_from
from streammix.order.assignment import Assignment, Counts
from streammix.plan import MixPlan

MOST_STORED_SPANS = 64


def without_long_schedule(assignment: Assignment, batch: int) -> Assignment:
    """It keeps the counts in force, what each lane has drawn, and a digest of the counts that are over."""
    counts = assignment.counts
    shares_rest_on_schedule = counts.planned != even_spans(assignment.first_batch)
    if len(counts.spans) <= MOST_STORED_SPANS or shares_rest_on_schedule:
        return assignment
    short = Counts(
        spans=spans_from(counts.spans, batch)[:1],
        planned=counts.planned,
        drawn_before=pack(drawn_by_lane(assignment, batch).tolist()),
        past_digest=digest(spans_before(counts.spans, batch)),
    )
    return replace(assignment, counts=short)


def with_long_schedule(plan: MixPlan, saved: State, name: str) -> SourceState:
    source = saved.sources[name]
    assignment = source.assignment
    counts = assignment.counts
    if not counts.past_digest or name not in plan.sources:
        return source

    spans = plan.spans(name, saved.clock, assignment.first_batch)
    if digest(spans_before(spans, saved.batch)) == counts.past_digest:
        counts = Counts(spans, counts.planned)
    else:  # the schedule's past was edited, so what the lanes have drawn stands in for it
        spans = plan.spans(name, saved.clock, saved.batch)
        counts = Counts(spans, counts.planned, counts.drawn_before)
    return replace(source, assignment=replace(assignment, counts=counts))
