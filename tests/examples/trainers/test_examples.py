"""The examples in examples/trainers, unchanged: killed within their second epoch, and run again."""

import difflib
import json
import shutil
import sys
from collections import Counter
from contextlib import suppress

import pytest
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from streammix import Mix, Shards
from tests.examples.trainers.launch import ROOT, run, run_recorded, torchrun
from tests.support.runs import run_ranks

pytestmark = pytest.mark.slow

COUNTS = {"handwritten": 8, "printed": 4}
STEPS, SAVED_AT, KILLED_AT = 60, 30, 33


def example(name):
    return f"examples/trainers/with_{name}.py"


def in_order(records):
    """The batches in step-then-rank order, each a list of [source, key]."""
    return [line["batch"] for step in zip(*records, strict=True) for line in step]


def keys_of(batches, source):
    return [key for batch in batches for name, key in batch if name == source]


def all_keys(source):
    return sorted(sample["__key__"] for sample in Shards(ROOT / "shards" / source))


def unbroken_batches(index):
    """What 2 ranks of 2 workers get with no framework."""
    sources = {
        "handwritten": Shards(ROOT / "shards/handwritten"),
        "printed": Shards(ROOT / "shards/printed", index=index),
    }

    def mix(**ranks):
        return Mix(sources, COUNTS, steps_per_epoch=20, lanes=4, collate_fn=list, **ranks)

    batches, _ = run_ranks(mix, 2, STEPS)
    return [[[sample["__source__"], sample["__key__"]] for sample in batch] for batch in batches]


def assert_exact_counts(batches):
    assert all([name for name, _ in batch] == list(Counter(COUNTS).elements()) for batch in batches)


def assert_resumed_exactly(killed, resumed, output, index=False):
    for before, after in zip(killed, resumed, strict=True):
        # The steps that the kill undid come again, with the same batches and the same weights.
        assert after[: KILLED_AT - SAVED_AT] == before[SAVED_AT:]
    assert resumed[0][-1]["weights"] == resumed[1][-1]["weights"] != resumed[0][0]["weights"]
    assert "replays" not in output

    batches = in_order(killed)[: 2 * SAVED_AT] + in_order(resumed)
    assert_exact_counts(batches)
    handwritten = all_keys("handwritten")
    assert sorted(keys_of(batches, "handwritten")[: len(handwritten)]) == handwritten
    early = keys_of(batches[:20], "printed")  # uncounted lanes begin their second pass at different steps
    assert len(set(early)) == len(early)
    assert batches == unbroken_batches(index)


def test_a_killed_torchrun_job_ends_with_the_same_weights_or_finishes_the_pass_on_three_ranks(tmp_path):
    command = [*torchrun(2), example("torchrun")]
    killed, _ = run_recorded([*command, tmp_path / "a"], tmp_path / "killed", 2, kill_after=KILLED_AT)
    shutil.copytree(tmp_path / "a", tmp_path / "three")
    resumed, output = run_recorded([*command, tmp_path / "a"], tmp_path / "resumed", 2)
    unbroken, _ = run_recorded([*command, tmp_path / "b"], tmp_path / "unbroken", 2)
    assert_resumed_exactly(killed, resumed, output, index=None)
    assert resumed == [record[SAVED_AT:] for record in unbroken]

    resumed, _ = run_recorded([*torchrun(3), example("torchrun"), tmp_path / "three"], tmp_path / "on three", 3)
    assert [len(record) for record in resumed] == [STEPS - SAVED_AT] * 3
    batches = in_order(killed)[: 2 * SAVED_AT] + in_order(resumed)
    assert_exact_counts(batches)
    for source, whole_passes in {"handwritten": 1, "printed": 3}.items():
        keys, served = all_keys(source), keys_of(batches, source)
        passes = [sorted(served[start : start + len(keys)]) for start in range(0, len(served), len(keys))]
        assert passes[:whole_passes] == [keys] * whole_passes


def test_a_port_from_webdataset_changes_few_lines_and_is_mixed_and_resumable(tmp_path):
    before, after = (ROOT / "examples/trainers/porting" / name for name in ("before.py", "after.py"))
    changes = difflib.ndiff(before.read_text().splitlines(), after.read_text().splitlines())
    assert sum(line[0] in "+-" for line in changes) <= 15
    assert "step 60: loss" in run([*torchrun(2), before, tmp_path / "before.pt"], tmp_path / "before.txt")
    command = [*torchrun(2), after, tmp_path / "after.pt"]
    killed, _ = run_recorded(command, tmp_path / "killed", 2, kill_after=KILLED_AT)
    assert_resumed_exactly(killed, *run_recorded(command, tmp_path / "resumed", 2), index=None)


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_a_framework_gets_disjoint_exact_batches_and_resumes_without_replay(name, tmp_path):
    launcher = [sys.executable] if name == "lightning" else torchrun(2)
    command = [*launcher, example(name), tmp_path / "checkpoints"]
    killed, _ = run_recorded(command, tmp_path / "killed", 2, kill_after=KILLED_AT)
    assert_resumed_exactly(killed, *run_recorded(command, tmp_path / "resumed", 2))


def test_a_killed_mix_trainer_resumes_exactly_or_goes_on_alone_and_evaluates_as_a_plain_loop(tmp_path):
    command = [*torchrun(2), example("transformers")]
    killed, _ = run_recorded([*command, tmp_path / "a"], tmp_path / "killed", 2, kill_after=KILLED_AT)
    shutil.copytree(tmp_path / "a", tmp_path / "alone")
    resumed, output = run_recorded([*command, tmp_path / "a"], tmp_path / "resumed", 2)
    assert_resumed_exactly(killed, resumed, output)

    [alone], _ = run_recorded([sys.executable, example("transformers"), tmp_path / "alone"], tmp_path / "one", 1)
    batches = in_order(killed)[: 2 * SAVED_AT] + in_order([alone])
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
