"""A resume after shards were added, removed or replaced. tests/composition has the random chains."""

import json
import os
import shutil
import signal
from collections import Counter
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch.distributed as dist

from streammix import Loader, Mix, RemoteMix, Shards, Tokens
from streammix.checkpoint.stored import load
from streammix.errors import ConfigError, ShardError, StateError
from tests.service.serving import serving
from tests.support.ranks import on_ranks
from tests.support.recorded import PLAIN, RECORDS, mixes
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import write_rows, write_source


def mix_of(source, count=5, **options):
    options = {"steps_per_epoch": 100, "buffer": "100kB", "collate_fn": list, "on_change": "continue"} | options
    return Mix({"web": source}, [count], **options)


def run(source, steps, state=None, ranks=1, **options):
    batches, states = run_ranks(partial(mix_of, source, **options), ranks, steps, state=state)
    return keys_of(batches), states


def lines(folder, name, rows):
    """Returns the keys, if the file lies in the folder that the run began with."""
    folder.mkdir(parents=True, exist_ok=True)
    line = json.dumps({"text": "x" * (10 + ord(name[0]) % 10)}) + "\n"
    (folder / name).write_text(line * rows)
    return [f"{name}:{row * len(line)}" for row in range(rows)]


@pytest.fixture
def shards(tmp_path):
    """Three files of 40 rows, and their keys."""
    return [lines(tmp_path / "a", f"{number}.jsonl", 40) for number in range(3)]


def test_by_default_the_error_names_the_shards_added_removed_and_replaced(tmp_path, shards):
    _, states = run(Shards(tmp_path / "a"), 2)
    (tmp_path / "a" / "0.jsonl").unlink()
    lines(tmp_path / "a", "1.jsonl", 41)
    lines(tmp_path / "a", "new.jsonl", 9)

    named = r"1 added \(new.jsonl\); 1 removed \(0.jsonl\); 1 replaced \(1.jsonl\).*on_change"
    with pytest.raises(StateError, match=named):
        run(Shards(tmp_path / "a"), 1, states, on_change="raise")


@pytest.mark.parametrize("index", [True, False])
def test_the_open_pass_gains_the_added_shards_and_loses_the_removed(tmp_path, shards, caplog, index):
    before, states = run(Shards(tmp_path / "a", index=index), 5, ranks=2)
    (tmp_path / "a" / "1.jsonl").unlink()
    added = lines(tmp_path / "a", "3.jsonl", 30)
    listed = shards[0] + shards[2] + added

    after, _ = run(Shards(tmp_path / "a", index=index), 60, states)

    left = set(listed) - set(before)
    assert sorted(after[: len(left)]) == sorted(left)
    assert sorted(after[len(left) :][: len(listed)]) == sorted(listed)
    assert "1 added (3.jsonl); 1 removed (1.jsonl)" in caplog.text


def test_shards_that_are_added_at_the_end_of_a_pass_come_once_in_the_next(tmp_path, shards):
    _, states = run(Shards(tmp_path / "a"), 24)
    added = lines(tmp_path / "a", "3.jsonl", 30)

    assert sorted(run(Shards(tmp_path / "a"), 30, states)[0]) == sorted(sum(shards, added))


def test_a_shard_that_comes_back_is_not_repeated_in_its_pass(tmp_path, shards):
    first, states = run(Shards(tmp_path / "a"), 8)
    (tmp_path / "a" / "1.jsonl").rename(tmp_path / "away")
    second, states = run(Shards(tmp_path / "a"), 2, states)
    (tmp_path / "away").rename(tmp_path / "a" / "1.jsonl")
    left = set(shards[0] + shards[2]) - set(first + second)

    after, _ = run(Shards(tmp_path / "a"), 40, states)

    assert set(after[: len(left)]) == left
    assert sorted(after[len(left) :][:120]) == sorted(chain(*shards))


def test_a_namesake_of_a_removed_shard_in_another_folder_is_new(tmp_path):
    listed = partial(Shards, tmp_path / "*" / "*.jsonl", index=False)
    keys = {day: [f"{day}/{key}" for key in lines(tmp_path / day, "0.jsonl", 40)] for day in "ab"}
    first, states = run(listed(), 2)
    shutil.rmtree(tmp_path / "a")
    second, states = run(listed(), 2, states)
    lines(tmp_path / "a", "0.jsonl", 40)
    added = [f"c/{key}" for key in lines(tmp_path / "c", "0.jsonl", 40)]

    left = set(keys["b"] + added) - set(first + second)
    assert set(run(listed(), len(left), states, count=1)[0]) == left


@pytest.mark.parametrize("index", [True, False])
def test_keys_stay_relative_to_the_folder_that_the_run_began_with(tmp_path, shards, index):
    before, states = run(Shards(tmp_path / "a", index=index), 4)
    added = [f"../b/{key}" for key in lines(tmp_path / "b", "0.jsonl", 40)]
    second, states = run(Shards(tmp_path / "*" / "*.jsonl", index=index), 4, states)
    for folder in "ab":
        shutil.move(tmp_path / folder, tmp_path / "moved" / folder)

    third, _ = run(Shards(tmp_path / "moved" / "*" / "*.jsonl", index=index), 24 + 32, states)

    assert Counter(before + second + third) == Counter(2 * sum(shards, added))


def test_two_folders_that_may_both_be_the_old_one_are_refused(tmp_path, shards):
    _, states = run(Shards(tmp_path / "a"), 4)
    for folder in "xy":
        shutil.copytree(tmp_path / "a", tmp_path / "new" / folder)

    with pytest.raises(StateError, match=r"both .*x and .*y may be the folder"):
        run(Shards(tmp_path / "new" / "*" / "*.jsonl"), 1, states)


def test_other_options_are_refused_even_with_other_shards(tmp_path, shards):
    _, states = run(Shards(tmp_path / "a"), 2)
    lines(tmp_path / "a", "3.jsonl", 30)

    with pytest.raises(StateError, match=r"saved with shuffle=True.*has shuffle=False"):
        run(Shards(tmp_path / "a", shuffle=False), 1, states)


@pytest.mark.parametrize("compress", [None, "gz"])
def test_a_counted_shard_is_removed_on_a_machine_that_never_counted_it(tmp_path, monkeypatch, compress):
    folder = tmp_path / "data"
    keys = write_source(folder, [60] * 4, payload=(20, 6000), compress=compress)
    before, states = run(Shards(folder, index=True), 5, ranks=2)
    (folder / "001.tar").unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    second, states = run(Shards(folder, index=True), 2, states, ranks=3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a third"))

    left = set(keys[:60] + keys[120:]) - set(before)
    third, _ = run(Shards(folder, index=True), len(left) - len(second), states, count=1)
    assert sorted(second + third) == sorted(left)


@pytest.mark.parametrize("text", [10, 1000])
def test_added_shards_with_samples_of_another_size_come_steadily_and_keep_the_pass_fair(tmp_path, text):
    def write(name, text):
        rows = [json.dumps({"id": f"{name}-{row}", "text": "x" * text}) + "\n" for row in range(600)]
        (tmp_path / f"{name}.jsonl").write_text("".join(rows))

    for number in range(4):
        write(number, 100)
    before, states = run(Shards(tmp_path, index=False), 1, ranks=4, count=50)
    write("new", text)
    after, _ = run(Shards(tmp_path, index=False), 14, states, ranks=4, count=50)

    assert len(set(before + after)) > 0.93 * 3000
    assert 100 < sum(key.startswith("new") for key in after[:1400]) < 400


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("pooled", [False, True])
def test_another_row_length_goes_on_exactly_or_is_noticed_by_the_pool(tmp_path, ranks, pooled):
    write_rows(tmp_path, [[{"ids": list(range(start, start + 500))}] for start in range(0, 4000, 500)], ".parquet")

    def tokens(length, ranks, state=None, on_change="raise"):
        source = Shards(tmp_path).pack_tokens(length, field="ids")
        if pooled:
            source = source.shuffle(8)
        make_mix = partial(mix_of, source, 2, on_change=on_change)
        batches, states = run_ranks(make_mix, ranks, 3, state=state)
        return [token for row in chain(*batches) for token in row["ids"].tolist()], states

    before, states = tokens(16, 1)
    if pooled:
        with pytest.raises(StateError, match="stages before shuffle give other items"):
            tokens(17, ranks, states)
    after, _ = tokens(17, ranks, states, "continue" if pooled else "raise")
    assert len(set(before + after)) == len(before + after)


def test_a_removed_shard_of_a_large_counted_source_needs_its_index(tmp_path, shards, monkeypatch):
    monkeypatch.setattr("streammix.catalog.removed._MOST_BOUNDS", 100)
    options = [{"index": True}, {"index": tmp_path / "published"}]
    (_, cached), (before, published) = (run(Shards(tmp_path / "a", **one), 4) for one in options)
    (tmp_path / "a" / "1.jsonl").unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))

    with pytest.raises(StateError, match=r"without 1.jsonl, it needs what the index knew"):
        run(Shards(tmp_path / "a", **options[0]), 0, cached)
    left = set(shards[0] + shards[2]) - set(before)
    assert set(run(Shards(tmp_path / "a", **options[1]), 16, published)[0][: len(left)]) == left


def test_packed_rows_that_wait_in_a_pool_refuse_a_removal_and_take_an_addition(tmp_path, shards):
    def rows():
        source = Shards(tmp_path / "a").map(lambda row: row | {"ids": list(row["text"].encode())})
        return source.pack_tokens(16, field="ids").shuffle(20)

    _, states = run(rows(), 2)
    lines(tmp_path / "a", "3.jsonl", 30)
    assert any(key.startswith("3.jsonl") for key in run(rows(), 36, states)[0])

    (tmp_path / "a" / "1.jsonl").unlink()
    with pytest.raises(StateError, match=r"without the shard\(s\) 1.jsonl.*rows that were packed"):
        run(rows(), 0, states)


def test_a_pass_in_equal_steps_is_refused_midway_and_starts_anew_at_its_end(tmp_path, shards):
    once = {"until": "once", "steps_per_epoch": None}
    midway, at_the_end = (run(Shards(tmp_path / "a"), steps, **once)[1] for steps in (2, 24))
    added = lines(tmp_path / "a", "3.jsonl", 30)

    with pytest.raises(StateError, match="resumes only on the same data"):
        run(Shards(tmp_path / "a"), 0, midway, **once)
    assert sorted(run(Shards(tmp_path / "a"), 30, at_the_end, **once)[0]) == sorted(sum(shards, added))


def test_a_cut_shard_is_repaired_as_its_error_advises(tmp_path):
    rows = [[{"id": f"{shard}-{row}", "text": str(row * 7919) * 20} for row in range(500)] for shard in range(4)]
    victim = write_rows(tmp_path, rows, ".jsonl.gz")[1]
    whole = victim.read_bytes()
    victim.write_bytes(whole[:-300])
    loader = Loader(mix_of(Shards(tmp_path, index=False), 20, on_change="raise", buffer="400kB"))
    before = []
    with pytest.raises(ShardError, match='on_change="continue"'):
        before.extend(row["id"] for batch in loader for row in batch)
    victim.write_bytes(whole)

    resumed = Loader(mix_of(Shards(tmp_path, index=False), 20))
    resumed.load_state_dict(loader.state_dict())

    served = {name for name in before if not name.startswith("1-")}
    left = {row["id"] for of_shard in rows for row in of_shard} - served
    assert served
    assert set([row["id"] for batch in take(resumed, 100) for row in batch][: len(left)]) == left


def test_a_shard_that_is_damaged_after_the_save_is_named_and_can_be_removed(tmp_path):
    import pyarrow.parquet

    rows = [[{"id": f"{shard}-{row}"} for row in range(100)] for shard in range(4)]
    victim = write_rows(tmp_path, rows, ".parquet", row_group_size=10)[2]
    source = partial(Shards, tmp_path, index=False, on_error="skip")
    before, states = run(source(), 20, buffer="10MB")
    with victim.open("r+b") as file:
        file.seek(pyarrow.parquet.read_metadata(victim).row_group(3).column(0).dictionary_page_offset)
        file.write(b"\xff" * 16)

    with pytest.raises(StateError, match=r"002.parquet gave other samples.*remove or rename it"):
        run(source(), 1, states)
    victim.unlink()
    left = {f"{shard:03}.parquet:{row}" for shard in (0, 1, 3) for row in range(100)} - set(before)
    assert set(run(source(), 60, states)[0][: len(left)]) == left


def test_token_files_are_added_and_removed_and_another_length_begins_a_fresh_pass(tmp_path):
    def write(number):
        np.save(tmp_path / f"{number}.npy", np.arange(400, dtype=np.uint16) + 400 * number)

    for number in range(3):
        write(number)
    before, states = run(Tokens(tmp_path, 10), 5, ranks=2, buffer="8kB")
    assert len(set(run(Tokens(tmp_path, 20), 12, states)[0])) == 60
    with pytest.raises(StateError, match=r"length=10.*length=20.*on_change"):
        run(Tokens(tmp_path, 20), 0, states, on_change="raise")

    (tmp_path / "1.npy").unlink()
    write(3)
    batches, _ = run_ranks(partial(mix_of, Tokens(tmp_path, 10)), 1, 24, state=states)

    left = {f"{number}.npy:{row}" for number in (0, 2, 3) for row in range(40)} - set(before)
    assert set(keys_of(batches)[: len(left)]) == left
    for row in (row for batch in batches for row in batch):
        name, number = row["__key__"].split(".npy:")
        assert row["input_ids"][0] == 400 * int(name) + 10 * int(number)


def test_a_state_of_an_earlier_format_is_told_to_be_saved_once_on_the_unchanged_shards():
    states = json.loads(RECORDS[1].read_text())["raw"][0]["states"]
    fewer = {"counted": Shards(PLAIN, index=True), "uncounted": Shards(PLAIN / "00[01].tar", index=False)}
    changed = partial(Mix, fewer, [5, 4], steps_per_epoch=5, collate_fn=list, on_change="continue")

    with pytest.raises(StateError, match=r"no table of the shards.*Load and save it once"):
        run_ranks(changed, 2, 0, state=states)
    saved_again = run_ranks(mixes()["raw"], 2, 1, state=states)[1]
    batches, _ = run_ranks(changed, 2, 5, state=saved_again)
    assert not any(row["__url__"].endswith("002.tar") for batch in batches for row in batch[5:])


def test_the_table_stays_out_of_what_a_lane_is_sent_and_a_cut_one_is_damage(tmp_path, shards):
    _, [state] = run(Shards(tmp_path / "a"), 2)

    assert load(state).tables
    assert not load(state).only([0]).tables
    with pytest.raises(StateError, match="damaged"):
        load(state | {"state": state["state"][:-4]})


@pytest.mark.slow
def test_the_service_refuses_on_change_and_a_pass_over_changed_shards(tmp_path, shards):
    _, states = run(Shards(tmp_path / "a"), 2)
    lines(tmp_path / "a", "3.jsonl", 30)
    _, [midway] = run(Shards(tmp_path / "a"), 2, states)
    _, [later] = run(Shards(tmp_path / "a"), 40, states)

    source = Shards(tmp_path / "a")
    with pytest.raises(ConfigError, match="cannot be served: a cursor holds no table"), serving(mix_of(source)):
        pass
    with serving(mix_of(source, on_change="raise")) as url, Loader(RemoteMix(url, collate_fn=list)) as loader:
        with pytest.raises(StateError, match="Go on with a local Mix until that pass is over"):
            loader.load_state_dict(midway)
        loader.load_state_dict(later)
        assert keys_of(take(loader, 2)) == run(source, 2, later)[0]


def train_until_killed(rank, folder, steps):
    """Rank 0 saves after `steps`. The job trains on for two more, and is killed."""
    checkpoint = folder / "checkpoint.json"
    source = Shards(folder / "data", index=False).select(lambda sample: sample["__key__"][-1] != "7").shuffle(12)
    loader = Loader(mix_of(source, 4))
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    batches = iter(loader)
    with (folder / "served").open("a") as served:
        served.writelines(f"{key}\n" for key in keys_of(islice(batches, steps)))
    if rank == 0:
        checkpoint.write_text(json.dumps(loader.state_dict()))
    list(islice(batches, 2))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_job_goes_on_with_other_shards_on_other_ranks(tmp_path):
    data = tmp_path / "data"
    keys = write_source(data, [60, 60, 60, 60])
    on_ranks(2, train_until_killed, tmp_path, 5)

    (data / "001.tar").unlink()
    new_keys = write_source(tmp_path / "new", [45, 30])
    (tmp_path / "new" / "000.tar").replace(data / "002.tar")
    (tmp_path / "new" / "001.tar").replace(data / "004.tar")
    on_ranks(3, train_until_killed, tmp_path, 2)
    served = (tmp_path / "served").read_text().split()
    assert len(served) == 2 * 5 * 4 + 3 * 2 * 4

    left = {key for key in keys[:60] + keys[180:] + new_keys if key[-1] != "7"} - set(served)
    source = Shards(data, index=False).select(lambda sample: sample["__key__"][-1] != "7").shuffle(12)
    after, _ = run(source, len(left), json.loads((tmp_path / "checkpoint.json").read_text()), count=1)
    assert len(set(served)) == len(served)
    assert set(after) == left
