"""Make a source's assignment: at the start of a run, or from what is left when the lanes or the counts change."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from streammix.checkpoint.begun_windows import fills_to_keep
from streammix.checkpoint.long_schedules import MOST_STORED_SPANS
from streammix.checkpoint.packed import pack
from streammix.checkpoint.remaining import backlog_of, final_cursors, remaining
from streammix.checkpoint.state import SourceState, State, Tracking
from streammix.mixing.quota import CountSpan, even_spans, spans_from
from streammix.order.assignment import Assignment, Backlog, Counts, Memory, Passes, PastAssignment
from streammix.order.cursor import Cursor
from streammix.order.layout import Layout
from streammix.order.sizing import limited_by_files, window_for
from streammix.order.work import round_sizes
from streammix.plan import MixPlan


def new_source(plan: MixPlan, name: str, budget: int, state: State, first_pass: int = 0) -> SourceState:
    """A source that begins with `first_pass` at the state's batch. `budget` is the bytes of one window."""
    info = plan.sources[name]
    layout = plan.layout_of(name, budget, state.lanes)
    passes = Passes(
        first=first_pass,
        rounds=None if plan.pad else 1,
        pads_with_one_sample=plan.until == "once" and plan.pad and not info.computable,
        left_out=first_pass,
    )
    assignment = Assignment(state.lanes, _memory(plan, name, layout, budget), _counts(plan, name, state), passes)
    return SourceState(info.fingerprint, layout, assignment, {}, Tracking.of(info), info.mark)


def assign(
    plan: MixPlan, name: str, budget: int, old: SourceState, cursors: Mapping[int, Cursor] | None, state: State
) -> SourceState:
    """The source on the state's lanes, which first serve what the old ones have left.

    Args:
        cursors: of all the old lanes, or None if they follow from the step.
    """
    layout = old.layout
    history = (*old.assignment.backlog.history, _ended(old, state.batch, cursors))
    work, next_pass = remaining(layout, history)

    sizes = round_sizes(layout, work.rounds)
    list_is_smaller = len(msgspec.json.encode(work.rounds)) <= len(msgspec.json.encode(history))
    if list_is_smaller and not work.pool_remainders:
        backlog = Backlog(sizes, listed=work.rounds)
    else:
        backlog = Backlog(sizes, history=history)

    passes = replace(old.assignment.passes, first=next_pass)
    if passes.rounds is not None:
        passes = replace(passes, rounds=len(work.rounds))
    memory = _memory(plan, name, layout, budget)
    assignment = Assignment(state.lanes, memory, _counts(plan, name, state), passes, backlog)
    tracking = Tracking.of(plan.sources[name])
    may_have_holes = any(one.table for one in work.ranges())
    if old.tracking == Tracking.BY_CURSOR and may_have_holes:
        tracking = Tracking.BY_CURSOR
    fills = fills_to_keep(old, (cursors or {}).values(), work)
    return SourceState(old.fingerprint, layout, assignment, {}, tracking, old.mark, old.root, fills)


def coming_spans(plan: MixPlan, name: str, state: State, world_size: int) -> tuple[CountSpan, ...]:
    """The counts that the plan has for a source, from the state's batch on."""
    clock = replace(state, world_size=world_size).clock
    if state.spread:
        return spans_from(plan.spread_pass(clock.batches, state.lanes).spans[name], state.batch)
    return plan.spans(name, clock, state.batch)


def memory_for(plan: MixPlan, name: str, layout: Layout) -> Memory:
    return _memory(plan, name, layout, plan.window_budgets()[name])


def _memory(plan: MixPlan, name: str, layout: Layout, budget: int) -> Memory:
    info = plan.sources[name]
    window_bytes = limited_by_files(info, budget, layout.block)
    pool_bytes = plan.pool_bytes(name, budget)
    return Memory(window_bytes, window_for(info, layout, window_bytes), pool_bytes, weighs_all=bool(pool_bytes))


def _counts(plan: MixPlan, name: str, state: State) -> Counts:
    if state.next_batch_is_by_totals:
        return Counts(even_spans(state.batch))
    spans = coming_spans(plan, name, state, state.world_size)
    if len(spans) > MOST_STORED_SPANS and not state.spread:
        # Shares that do not rest on a long schedule let the stored state leave it out.
        return Counts(spans, planned=even_spans(state.batch))
    return Counts(spans)


def _ended(source: SourceState, batch: int, cursors: Mapping[int, Cursor] | None) -> PastAssignment:
    """The least that tells where the source's lanes stood."""
    assignment = source.assignment
    counts = assignment.counts
    past = PastAssignment(assignment.without_history(), batch)
    has_long_counts = bool(counts.drawn_before) or len(counts.of_shares) < len(counts.spans)
    if cursors is None and not has_long_counts:
        return past

    if cursors is None:
        by_lane = final_cursors(source.layout, past, backlog_of(source.layout, assignment))
    else:
        by_lane = [_bare(cursors[lane]) for lane in sorted(cursors)]
    # With the cursors at hand, the counts matter only for cutting a counted source's shares again.
    spans = counts.of_shares if source.layout.is_counted else even_spans(0)
    return PastAssignment(replace(past.assignment, counts=Counts(spans)), batch, pack(by_lane))


def _bare(cursor: Cursor) -> Cursor:
    """With only what tells the work that it leaves."""
    pool = cursor.pool
    if pool and pool.end:
        pool = replace(pool, end=replace(pool.end, fills=()))
    return replace(cursor, dropped=False, stream_state=None, deficit=0, pool=pool, fills=())
