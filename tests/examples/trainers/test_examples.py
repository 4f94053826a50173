"""The examples in examples/trainers, unchanged: killed within their second epoch, and run again."""

import difflib
import json
import shutil
import sys
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from streammix import Loader, Mix, Shards
from tests.examples.trainers import hard_mix
from tests.examples.trainers.launch import ROOT, records_in, run, run_recorded, torchrun
from tests.support.runs import run_ranks

pytestmark = pytest.mark.slow

COUNTS = {"handwritten": 8, "printed": 4}
STEPS, SAVED_AT, KILLED_AT = 60, 30, 33
SAVED_AGAIN_AT, KILLED_AGAIN_AT = 45, 48
HARD = {"HARD_MIX": "1"}


def example(name):
    return f"examples/trainers/with_{name}.py"


def digits(index=None):
    """The examples' sources. Some leave `printed` uncounted."""
    return {
        "handwritten": Shards(ROOT / "shards/handwritten").decode("torchl"),
        "printed": Shards(ROOT / "shards/printed", index=index).decode("torchl"),
    }


def in_order(records, field="batch", steps=None):
    """The batches in step-then-rank order. Each is a list of [source, key], or of the hard mix's "numbers"."""
    return [line[field] for step in list(zip(*records, strict=True))[:steps] for line in step]


def keys_of(batches, source):
    return [key for batch in batches for name, key in batch if name == source]


def all_keys(source):
    return sorted(sample["__key__"] for sample in Shards(ROOT / "shards" / source))


def plain_batches(index, steps=STEPS, state=None):
    """What 2 ranks of 2 workers get with no framework."""

    def mix(**ranks):
        return Mix(digits(index), COUNTS, steps_per_epoch=20, lanes=4, collate_fn=list, **ranks)

    batches, _ = run_ranks(mix, 2, steps, state=state)
    return [[[sample["__source__"], sample["__key__"]] for sample in batch] for batch in batches]


def assert_exact_counts(batches):
    assert all([name for name, _ in batch] == list(Counter(COUNTS).elements()) for batch in batches)


def assert_undone_steps_come_again(killed, resumed):
    """With the same batches, and the same weights of the model after each."""
    for before, after in zip(killed, resumed, strict=True):
        assert len(before) == KILLED_AT
        assert after[: KILLED_AT - SAVED_AT] == before[SAVED_AT:]
        assert after[-1]["weights"] != after[0]["weights"]


def assert_resumed_exactly(killed, resumed, output):
    assert_undone_steps_come_again(killed, resumed)
    assert resumed[0][-1]["weights"] == resumed[1][-1]["weights"]
    assert "replays" not in output

    batches = in_order(killed, steps=SAVED_AT) + in_order(resumed)
    assert_exact_counts(batches)
    handwritten = all_keys("handwritten")
    assert sorted(keys_of(batches, "handwritten")[: len(handwritten)]) == handwritten
    early = keys_of(batches[:20], "printed")  # uncounted lanes begin their second pass at different steps
    assert len(set(early)) == len(early)
    assert batches == plain_batches(index=False)


def assert_hard_mix_resumed_exactly(killed, resumed, sources, last_step=STEPS):
    """Returns the numbers of the batches up to `last_step`."""
    assert_undone_steps_come_again(killed, resumed)
    batches = in_order(killed, "numbers", SAVED_AT) + in_order(resumed, "numbers")
    assert batches == hard_mix.on_two_ranks(sources, COUNTS, last_step)

    # The weights that were set before the save took hold only after it.
    written = [len(keys_of([line["batch"]], "handwritten")) for line in resumed[0]]
    assert written[:4] == [6, 6, 7, 7]
    return batches


def test_rank_0_saves_alone_and_the_job_resumes_after_a_restart_by_torchrun_and_on_three_ranks(tmp_path):
    script = [example("torchrun"), tmp_path]
    restarted, _ = run_recorded(
        [*torchrun(2, restarts=1), *script],
        tmp_path / "on two",
        2,
        HARD,
        crash_after=KILLED_AT,
        kill_after=KILLED_AGAIN_AT - SAVED_AT,
    )
    crashed = records_in(tmp_path / "on two", 2)
    batches = assert_hard_mix_resumed_exactly(crashed, restarted, digits(), KILLED_AGAIN_AT)

    # From the state that the restarted job saved.
    on_three, _ = run_recorded([*torchrun(3), *script], tmp_path / "on three", 3, HARD)
    assert [len(record) for record in on_three] == [STEPS - SAVED_AGAIN_AT] * 3
    batches = batches[: 2 * SAVED_AGAIN_AT] + in_order(on_three, "numbers")
    state = torch.load(tmp_path / "latest.pt", weights_only=True)["loader"]
    hard_mix.assert_nothing_repeated_or_skipped(digits(), COUNTS, batches, state, ranks=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_mesh_of_2_by_2_resumes_from_both_saves_of_dcp_and_on_one_replica(tmp_path):
    import torch.distributed.checkpoint as dcp

    def state_at(step):
        checkpoint = {"loader": Loader(Mix(digits(), COUNTS)).state_dict()}
        dcp.load(checkpoint, checkpoint_id=tmp_path / f"step-{step}", no_dist=True)
        return checkpoint["loader"]

    def replicas_of(records):
        for first, second in zip(records[::2], records[1::2], strict=True):
            assert in_order([first], "numbers") == in_order([second], "numbers")
            assert first[-1]["weights"] != second[-1]["weights"]  # each holds its own part of the model
        return records[::2]

    script = [example("dcp"), tmp_path]
    is_saved = (tmp_path / f"step-{SAVED_AT}/.metadata").exists
    command = [*torchrun(4), *script]
    killed, _ = run_recorded([*command, "--async-save"], tmp_path / "killed", 4, HARD, KILLED_AT, is_saved)
    resumed, _ = run_recorded(command, tmp_path / "resumed", 4, HARD, KILLED_AGAIN_AT - SAVED_AT)
    assert_undone_steps_come_again(killed, resumed)
    batches = assert_hard_mix_resumed_exactly(replicas_of(killed), replicas_of(resumed), digits(), KILLED_AGAIN_AT)

    # The second job's state is from dcp.save.
    undone = batches[2 * SAVED_AGAIN_AT :]
    assert hard_mix.on_two_ranks(digits(), COUNTS, KILLED_AGAIN_AT, state_at(SAVED_AGAIN_AT)) == undone

    alone, _ = run_recorded([*torchrun(2), *script], tmp_path / "alone", 2, HARD)
    assert [len(record) for record in alone] == [STEPS - SAVED_AGAIN_AT] * 2
    batches = batches[: 2 * SAVED_AGAIN_AT] + in_order(replicas_of(alone), "numbers")
    hard_mix.assert_nothing_repeated_or_skipped(digits(), COUNTS, batches, state_at(STEPS), ranks=3)


def test_lightning_resumes_exactly_and_its_checkpoint_goes_on_with_three_ranks(tmp_path):
    command = [sys.executable, example("lightning"), tmp_path]
    killed, _ = run_recorded(command, tmp_path / "killed", 2, HARD, kill_after=KILLED_AT)
    checkpoint = torch.load(tmp_path / "last.ckpt", weights_only=True)
    resumed, _ = run_recorded(command, tmp_path / "resumed", 2, HARD)
    batches = assert_hard_mix_resumed_exactly(killed, resumed, digits(index=False))

    [state] = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    hard_mix.assert_nothing_repeated_or_skipped(digits(index=False), COUNTS, batches[: 2 * SAVED_AT], state, ranks=3)


def test_accelerate_resumes_exactly_and_its_checkpoint_goes_on_with_three_ranks(tmp_path):
    command = [*torchrun(2), example("accelerate"), tmp_path]
    killed, _ = run_recorded(command, tmp_path / "killed", 2, HARD, kill_after=KILLED_AT)
    resumed, _ = run_recorded(command, tmp_path / "resumed", 2, HARD)
    batches = assert_hard_mix_resumed_exactly(killed, resumed, digits(index=False))

    state = torch.load(tmp_path / f"step-{SAVED_AT}/custom_checkpoint_0.pkl", weights_only=True)
    hard_mix.assert_nothing_repeated_or_skipped(digits(index=False), COUNTS, batches[: 2 * SAVED_AT], state, ranks=3)


def test_a_port_from_webdataset_changes_few_lines_and_is_mixed_and_resumable(tmp_path):
    before, after = (ROOT / "examples/trainers/porting" / name for name in ("before.py", "after.py"))
    changes = difflib.ndiff(before.read_text().splitlines(), after.read_text().splitlines())
    assert sum(line[0] in "+-" for line in changes) <= 15
    assert "step 60: loss" in run([*torchrun(2), before, tmp_path / "before.pt"], tmp_path / "before.txt")

    killed, _ = run_recorded([*torchrun(2), after, tmp_path / "after.pt"], tmp_path / "killed", 2, kill_after=KILLED_AT)
    unbroken = plain_batches(index=None)
    assert in_order(killed) == unbroken[: 2 * KILLED_AT]
    state = torch.load(tmp_path / "after.pt", weights_only=True)["loader"]
    assert plain_batches(index=None, steps=STEPS - SAVED_AT, state=state) == unbroken[2 * SAVED_AT :]


def test_a_killed_mix_trainer_resumes_exactly_or_goes_on_alone_and_evaluates_as_a_plain_loop(tmp_path):
    command = [*torchrun(2), example("transformers")]
    killed, _ = run_recorded([*command, tmp_path / "a"], tmp_path / "killed", 2, kill_after=KILLED_AT)
    shutil.copytree(tmp_path / "a", tmp_path / "alone")
    resumed, output = run_recorded([*command, tmp_path / "a"], tmp_path / "resumed", 2)
    assert_resumed_exactly(killed, resumed, output)

    [alone], _ = run_recorded([sys.executable, example("transformers"), tmp_path / "alone"], tmp_path / "one", 1)
    batches = in_order(killed, steps=SAVED_AT) + in_order([alone])
    assert_exact_counts(batches)
    keys = all_keys("handwritten")
    assert sorted(keys_of(batches, "handwritten")[: len(keys)]) == keys

    from safetensors.torch import load_file

    weights, held_out = load_file(tmp_path / "a/checkpoint-60/model.safetensors"), Shards(ROOT / "shards/held-out")
    images, labels = default_collate(list(held_out.decode("torchl").to_tuple("png", "cls")))
    logits = images.flatten(1) @ weights["linear.weight"].T + weights["linear.bias"]
    history = json.loads((tmp_path / "a/checkpoint-60/trainer_state.json").read_text())["log_history"]
    assert history[-1]["eval_loss"] == pytest.approx(cross_entropy(logits, labels).item(), rel=1e-5)
    assert history[-1]["eval_accuracy"] == (logits.argmax(1) == labels).double().mean().item()
    assert history[-2]["data/printed/samples"] == 2 * (STEPS - SAVED_AT) * COUNTS["printed"]


def test_ray_train_gets_disjoint_exact_batches_and_resumes_without_replay(loopback_only, ray_env, tmp_path):
    command = [*loopback_only, sys.executable, example("ray"), tmp_path / "checkpoints"]
    snapshot = tmp_path / "checkpoints/digits/checkpoint_manager_snapshot.json"

    def saved():  # Ray's controller registers a checkpoint some time after it was reported
        with suppress(FileNotFoundError, ValueError):
            return len(json.loads(snapshot.read_text())["checkpoint_results"]) == 2

    killed, _ = run_recorded(command, tmp_path / "killed", 2, ray_env, kill_after=KILLED_AT, saved=saved)
    assert_resumed_exactly(killed, *run_recorded(command, tmp_path / "resumed", 2, ray_env))
