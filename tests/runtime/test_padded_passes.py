"""until="once" with pad=True where the steps are not known beforehand, and the order that set_epoch chooses."""

import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError, StateError
from streammix.internals.pytorch import default_store
from tests.service.serving import serving
from tests.support.ranks import on_ranks
from tests.support.runs import assert_resumes_at_every_step, stored, take
from tests.support.shards import write_source

CHATS = range(1, 61)


def as_lists(rows):
    return [(row["ids"].tolist(), row["__pad__"]) for row in rows]


def chats_in(batches):
    """A chat is its number, one to seven times."""
    rows = [ids for batch in batches for ids, is_repeat in batch if not is_repeat]
    return [chat for ids in rows for chat in dict.fromkeys(ids) if chat]


@pytest.fixture
def make_mix(tmp_path):
    keys = write_source(tmp_path, [40, 2, 18], payload=(20, 20))
    ids = {key: [chat] * (1 + chat * chat // 520) for chat, key in zip(CHATS, keys, strict=True)}
    chats = Shards(tmp_path).map(lambda one: {"ids": ids[one["__key__"]]})
    rows = chats.pack_tokens(8, field="ids", whole=True, pad_token=0)
    return partial(Mix, [rows], [2], until="once", pad=True, collate_fn=as_lists)


@pytest.mark.parametrize("global_batch_size", [None, 10])
def test_on_one_rank_every_batch_is_full_and_only_a_last_step_is_filled_with_padding(make_mix, global_batch_size):
    loader = Loader(make_mix(lanes=5, global_batch_size=global_batch_size))
    batches = list(loader)
    assert sorted(chats_in(batches)) == list(CHATS)
    assert {len(batch) for batch in batches} == {2}
    with_data = sum(bool(chats_in([batch])) for batch in batches)
    assert all(chats_in([batch]) for batch in batches[:with_data])
    assert len(batches) == with_data + -with_data % loader.accumulation_steps
    with pytest.raises(TypeError, match="no len"):
        len(loader)


@pytest.mark.slow
def test_it_resumes_at_every_step(make_mix):
    make_loader = partial(Loader, make_mix(lanes=3, global_batch_size=8))
    assert_resumes_at_every_step(make_loader, steps=len(list(make_loader())) + 1, ahead=2, same_states=False)


def test_a_source_that_has_ended_still_gives_its_count():
    mix = Mix([Stream(range(9), split=True), [100]], [2, 2], until="once", pad=True, collate_fn=list, lanes=2)
    batches = list(Loader(mix))
    assert batches == list(mix)
    assert {tuple(number >= 100 for number, _ in batch) for batch in batches} == {(False, False, True, True)}
    assert sorted(number for batch in batches for number, is_repeat in batch if not is_repeat) == [*range(9), 100]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "global_batch_size"), [(0, None), (2, 12)])
def test_three_epochs_on_three_ranks_have_equal_steps_and_each_chat_once(make_mix, workers, global_batch_size):
    def work(rank):
        epochs = []
        with Loader(make_mix(global_batch_size=global_batch_size), num_workers=workers, wait_seconds=20) as loader:
            for epoch in range(3):
                loader.set_epoch(epoch)
                epochs.append([])
                for batch in loader:
                    dist.all_reduce(torch.ones(1))
                    epochs[-1].append(batch)
        return epochs

    orders = set()
    for ranks in zip(*on_ranks(3, work), strict=True):
        batches = [batch for step in zip(*ranks, strict=True) for batch in step]
        assert len(batches) * 2 % (global_batch_size or 1) == 0
        assert {len(batch) for batch in batches} == {2}
        assert sorted(chats_in(batches)) == list(CHATS)
        orders.add(tuple(chats_in(batches)))
    assert len(orders) == 3


def lopsided():
    """Of two ranks, the first has 10 samples and the second has 2."""
    kept = Stream(range(20), split=True).select(lambda number: number % 2 == 0 or number < 4)
    return Mix([kept], [2], until="once", pad=True, collate_fn=list)


def real(batches):
    return sorted(number for batch in batches for number, is_repeat in batch if not is_repeat)


@pytest.mark.slow
def test_a_rank_that_has_ended_pads_and_any_ranks_state_resumes_the_pass_on_any_ranks():
    def work(rank):
        loader = Loader(lopsided(), wait_seconds=20)
        batches, states = zip(*[(batch, stored(loader.state_dict())) for batch in loader], strict=True)
        for served, state in enumerate([*states, stored(loader.state_dict())], 1):
            resumed = Loader(lopsided(), wait_seconds=20)
            resumed.load_state_dict(state)
            assert list(resumed) == list(batches[served:])
        return batches, states

    (first, states), (second, same_states) = on_ranks(2, work)
    assert [[len(real([batch])) for batch in batches] for batches in (first, second)] == [[2] * 5, [2, 0, 0, 0, 0]]
    assert states == same_states
    alone = Loader(lopsided())
    alone.load_state_dict(states[1])
    assert real([*first[:2], *second[:2], *alone]) == real([*first, *second])


@pytest.mark.slow
@pytest.mark.parametrize("host", [0, 1])
def test_a_rank_with_padding_does_not_wait_for_ever_for_one_that_has_left(host):
    def work(rank):
        loader = Loader(lopsided(), wait_seconds=1)
        if rank == 0:
            take(loader, 2)
        dist.barrier()
        if rank == 0:
            os._exit(0)
        if host:
            default_store().set_timeout(timedelta(seconds=2))
        try:
            return real(loader)
        except ConfigError as error:
            return str(error)

    outcome = on_ranks(2, work, host=host)[1]
    if host == 0:  # the store has gone with it
        assert outcome == [1, 3]
    else:
        assert "rank 0 has not reached that step within 2 s" in outcome


@pytest.mark.slow
def test_a_rank_with_padding_outwaits_a_long_checkpoint_but_not_ranks_that_never_began():
    def work(rank):
        batches = []
        for batch in Loader(lopsided(), wait_seconds=0.3):
            dist.barrier()
            batches.append(batch)
            if rank == 0 and len(batches) == 3:
                time.sleep(1)
        if rank == 1:
            with pytest.raises(ConfigError, match=r"within 0\.3 s. Iterate to the end on every rank"):
                list(Loader(lopsided(), wait_seconds=0.3))
        return batches

    first, second = on_ranks(2, work)
    assert real(first + second) == [0, 1, 2, 3, *range(4, 20, 2)]


@pytest.mark.slow
def test_in_a_process_group_a_filtered_pass_ends_with_its_data_and_not_with_its_stored_samples(tmp_path):
    keys = write_source(tmp_path, [200], payload=(2, 2))
    sources = [Shards(tmp_path).select(lambda one: one["__key__"] in keys[:20]), Shards(tmp_path).split(0, 0.1)]
    make = partial(Mix, [*sources, [{"__key__": "only"}]], [2, 2, 1], until="once", pad=True, collate_fn=list)

    def work(rank):
        loader = Loader(make(), wait_seconds=20)
        return list(zip(*[(batch, stored(loader.state_dict())) for batch in loader], strict=True))

    def real_keys(batches):
        return sorted(one["__key__"] for batch in batches for one in batch if not one["__pad__"])

    (first, states), (second, _) = on_ranks(2, work)
    assert len(first) == len(second) < 15
    assert real_keys([first[-1], second[-1]])
    assert real_keys(first + second) == real_keys(make())
    alone = Loader(make())
    alone.load_state_dict(states[1])
    assert real_keys([*first[:2], *second[:2], *alone]) == real_keys(make())


def test_what_cannot_agree_on_the_last_step_is_refused(make_mix, tmp_path):
    with pytest.raises(ConfigError, match=r"init_process_group first, or pass pad=False"):
        list(Loader(make_mix(rank=0, world_size=2)))
    with pytest.raises(ConfigError, match=r"Use streammix\.Loader"):
        list(DataLoader(make_mix(rank=0, world_size=2), batch_size=None))
    with pytest.raises(ConfigError, match="Serve it with pad=False"), serving(make_mix()):
        pass
    with pytest.raises(ConfigError, match="Pass pad=True"):
        make_mix(pad=None, global_batch_size=4)
    with pytest.raises(StateError, match="saved with pad=False"):
        Loader(make_mix()).load_state_dict(Loader(make_mix(pad=False)).state_dict())
    with pytest.raises(ConfigError, match="becomes each tuple's last item"):
        Mix([Shards(tmp_path, index=False).to_tuple("cls", "__pad__")], [2], until="once", pad=True)
    with pytest.raises(SampleError, match="none to pad with"):
        list(Mix([Shards(tmp_path, index=False).select(lambda _: False)], [2], until="once", pad=True))


@pytest.mark.parametrize(("pad", "filtered"), [(None, False), (True, False), (True, True), (False, True)])
def test_set_epoch_chooses_the_order_of_a_pass(tmp_path, pad, filtered):
    keys = write_source(tmp_path, [30, 2, 18], payload=(20, 20))
    source = Shards(tmp_path).select(bool) if filtered else Shards(tmp_path)
    make = partial(Mix, [source], [8], until="once", pad=pad, collate_fn=list)
    loader = Loader(make())
    unnamed = list(loader)
    passes = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        passes.append(list(loader))
        assert sorted(one["__key__"] for batch in passes[-1] for one in batch if not one.get("__pad__")) == keys
    assert unnamed == passes[0] != passes[1] != passes[2] == list(loader)

    plain = make()
    plain.set_epoch(2)
    assert list(plain) == list(Loader(plain)) == passes[2]

    take(loader, 2)
    resumed = Loader(make())
    resumed.load_state_dict(stored(loader.state_dict()))
    assert list(resumed) == passes[2][2:]
    if not filtered:
        resumed.seek(3)
        resumed.set_epoch(1)
        assert list(resumed) == passes[1][3:]
