"""The commands on mixes with ramps, pools, packing, joins and batches by source or length."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest

from streammix import Loader, Mix
from streammix.catalog import lengths
from streammix.cli.plan import survey
from tests.support.bucket import Bucket
from tests.support.runs import keys_of, run_ranks, take
from tests.support.shards import write_rows, write_source
from tests.support.staged import write_staged

RAMP = "ramp = true\n[[schedule]]\nstep = 40\nweights = { a = 1, b = 9 }\n"
BALANCE = "balance = { sizes = { a = 300, b = 100 }, total = 600, temperature = inf, max_passes = 2 }\n"


def write_mix(top, a="", b=""):
    """Documents of `b` are twice as long."""
    rng = random.Random(0)
    for name, count, scale in ("a", 300, 5), ("b", 100, 10):
        rows = [{"ids": [7] * (1 + round(scale * rng.lognormvariate(0, 0.4))), "kind": n % 3} for n in range(count)]
        write_rows(name, [rows], ".jsonl")
    Path("m.toml").write_text(f'{top}\n[sources.a]\nurls = "a"\n{a}\n[sources.b]\nurls = "b"\n{b}')


def both(stage):
    return f"weight = 3\n{stage}", f"weight = 1\n{stage}"


KINDS = {
    "ramp": (f"batch_size = 8\n{RAMP}", both(""), 0.02),
    "balance": (f"batch_size = 8\n{BALANCE}", ("", ""), 0),
    "one_source": (f"one_source = true\n{RAMP}", ("weight = 3\ncount = 4", "weight = 1\ncount = 10"), 0.1),
    "batch_length": ("batch_length = 100", both('sort_by = "ids"'), 0.15),
    "capped": ("batch_length = 100\nbatch_size = 5\none_source = true", both('sort_by = "ids"'), 0.1),
    "group_by": ("batch_size = 8", both('group_by = { field = "kind", pool = 40 }'), 0.1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_plan_tells_the_passes_of_a_real_run(report, kind):
    top, sources, tolerance = KINDS[kind]
    write_mix(f"steps_per_epoch = 60\n{top}", *sources)
    batches, _ = run_ranks(lambda **ranks: Mix.from_file("m.toml", collate_fn=list, **ranks), 2, 60)
    served = Counter(sample["__source__"] for batch in batches for sample in batch)
    planned = report("plan", "m.toml", "--ranks", 2)
    passes = {name: source["passes"] for name, source in planned["sources"].items()}
    assert passes == pytest.approx({"a": served["a"] / 300, "b": served["b"] / 100}, rel=tolerance)
    assert planned["batch_size"] == pytest.approx(served.total() / 120, rel=tolerance + 0.05)


@pytest.mark.parametrize(
    ("top", "sources"),
    [
        (f"batch_size = 8\n{RAMP}", both("")),
        ("one_source = true", ("weight = 3\ncount = 4", "weight = 1\ncount = 10")),
        ("batch_length = 100", both('sort_by = "ids"')),
        ("batch_size = 4", both('pack_tokens = { length = 16, field = "ids" }\nshuffle = { pool = 9 }')),
    ],
)
def test_plan_tells_the_steps_of_a_pass_without_padding(report, top, sources):
    write_mix(f'until = "once"\npad = false\n{top}', *sources)
    planned = report("plan", "m.toml")
    assert planned["epoch_steps"] == pytest.approx(sum(1 for _ in Mix.from_file("m.toml", collate_fn=list)), rel=0.1)
    assert [source["passes"] for source in planned["sources"].values()] == pytest.approx([1, 1], rel=0.01)


def test_plan_counts_the_passes_over_packed_documents_and_knows_that_they_need_a_length(run, report):
    write_mix("batch_size = 4", *both('pack_tokens = { length = 16, field = "ids", separator = 0 }'))
    tokens = len(re.findall(r"7[,\]]", Path("a/000.jsonl").read_text())) + 300
    assert report("plan", "m.toml", "--steps", 100)["sources"]["a"]["passes"] == pytest.approx(300 * 16 / tokens)
    told = run("plan", "m.toml").out
    assert "the rows of a have no count. Set steps_per_epoch" in told
    assert f"a sample of a gave {tokens / 300 / 16:.3g} item(s) of length 16" in told


def test_plan_tries_a_python_mixs_filters_and_says_what_it_leaves_out(run, report, python_mix):
    write_source("a", [20, 20, 20, 20])

    def planned(stages):
        return report("plan", python_mix(f'Mix([Shards("a").decode(){stages}], [4], steps_per_epoch=10)')[0])

    assert planned('.select(lambda s: s["cls"] == 1)')["sources"]["0"]["passes"] == 2
    assert planned(".flat_map(lambda s: [s] * 5)")["sources"]["0"]["passes"] == 0.1
    assert "kept none of the samples" in planned(".select(lambda s: False)")["warnings"][0]
    assert "filters after packing or pooling" in planned(".shuffle(5).select(bool)")["warnings"][0]


def test_plan_counts_a_pools_memory(report):
    write_source("a", [200], payload=(10_000, 10_000))

    def memory(pool):
        stages = f'decode = true\nsort_by = {{ field = "txt", pool = {pool} }}'
        Path("m.toml").write_text(f'buffer = "200kB"\n[sources.a]\nurls = "a"\ncount = 2\n{stages}')
        return report("plan", "m.toml")["lane_memory"]

    assert memory(110) - memory(10) == pytest.approx(100 * 10_000, rel=0.2)


@pytest.mark.slow
def test_plan_warns_of_uncounted_shards_whose_samples_differ_in_size(run, report, monkeypatch):
    for module in (lengths, survey):
        monkeypatch.setattr(module, "COUNTED_FREELY", 0)
    write_source("a", [400] * 2, payload=(20, 20))
    write_source("b", [100], payload=(60_000, 60_000))

    def unseen(lines):
        Path("m.toml").write_text(f"steps_per_epoch = 7\n[sources.a]\ncount = 8\n{lines}")
        batches, _ = run_ranks(lambda **ranks: Mix.from_file("m.toml", collate_fn=list, **ranks), 16, 7)
        warnings = report("plan", "m.toml", "--ranks", 16)["warnings"]
        told = [int(match[1]) / 100 for text in warnings if (match := re.search(r"(\d+)% of its samples", text))]
        return 1 - len(set(keys_of(batches))) / (16 * 7 * 8), told

    assert unseen('urls = ["a", "b"]') == (0, [])
    real, [told] = unseen('urls = ["a", "b"]\nindex = false')
    assert 0.05 < real / 2 < told < real * 2
    assert not report("plan", "m.toml")["warnings"]

    Path("m.toml").write_text('steps_per_epoch = 7\n[sources.a]\ncount = 8\nurls = ["a", "b"]')
    monkeypatch.setattr(lengths, "LARGEST_SCAN", 1000)
    assert "will refuse to start" in report("plan", "m.toml", "--ranks", 16)["warnings"][0]
    run("index", "m.toml")
    assert unseen('urls = ["a", "b"]') == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("index", [pytest.param("true", marks=pytest.mark.slow), "false"])
def test_plan_counts_the_asked_columns_and_the_sidecars(report, index):
    rng = random.Random(0)

    def rows(count, **sizes):
        return [{"key": n} | {name: rng.randbytes(size) for name, size in sizes.items()} for n in range(count)]

    write_rows("a", [rows(200, text=2000, blob=6000) for _ in range(8)], ".parquet", row_group_size=50)
    write_rows("sidecars", [rows(200, caption=1000) for _ in range(8)], ".parquet")
    with Bucket(Path.cwd()) as bucket:
        a, sidecars = (f'urls = "{bucket.url}/{name}/{{000..007}}.parquet"' for name in ("a", "sidecars"))
        table = f'{a}\ncount = 40\nindex = {index}\ncolumns = ["key", "text"]\njoin = {{ {sidecars}, on = "key" }}'
        Path("m.toml").write_text(f'steps_per_epoch = 120\nbuffer = "3MB"\n[sources.a]\n{table}')
        planned, mix = report("plan", "m.toml"), Mix.from_file("m.toml")
        bucket.reset()
        with Loader(mix) as loader:
            take(loader, 120)
        assert planned["fetched_bytes"] == pytest.approx(bucket.bytes_sent, rel=0.3)
        assert planned["warnings"] == []
        assert "row group(s), for 64 lanes" in report("plan", "m.toml", "--ranks", 64, "--steps", 1)["warnings"][0]


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    return write_staged(tmp_path_factory.mktemp("staged"))


@pytest.mark.parametrize("which", [0, 1])
def test_every_command_takes_the_stored_files(run, report, refusal, staged, which):
    path = staged[which]
    with Loader(Mix.from_file(path, collate_fn=list)) as loader:
        keys = [[sample["__key__"] for sample in batch] for batch in take(loader, 20)]
    peeked = report("peek", path, "--step", 3, "--batches", 17, "--image", "sheet.png")["batches"]
    assert [[key for part in batch["sources"].values() for key in part["keys"]] for batch in peeked] == keys[3:]
    assert list(report("bench", path, "--workers", 0, "--seconds", 0.05)["parts"]) == ["stages", "hand-over"]
    assert "runs its own stages" in refusal("bench", path, "--decode", "pil")
    assert "on average" in run("plan", path).out
    assert report("check", path)["errors"] == 0


def test_peek_shows_lengths_and_groups(run, report):
    write_mix("batch_length = 100\nsteps_per_epoch = 9", *both('sort_by = "ids"'))
    batch = take(Loader(Mix.from_file("m.toml", collate_fn=list)), 3)[2]
    [peeked] = report("peek", "m.toml", "--step", 2, "--batches", 1)["batches"]
    assert sum(part["length"] for part in peeked["sources"].values()) == sum(len(sample["ids"]) for sample in batch)
    write_mix("batch_size = 4", *both('group_by = "kind"'))
    assert re.search(r"from 1 shard, group [012]", run("peek", "m.toml").out)


def test_check_holds_the_shards_against_their_sidecars(report, python_mix):
    keys = write_source("a", [3, 3])
    write_rows("sidecars", [[{"key": key} for key in part] for part in (keys[:2], [*keys[3:], keys[3]])], ".jsonl")

    def found(mix, status=1):
        findings = report("check", mix, status=status)["sources"]["a"]["findings"]
        return {one["kind"]: one["examples"] for one in findings}

    Path("m.toml").write_text('[sources.a]\nurls = "a"\ncount = 1\njoin = { urls = "sidecars", on = "key" }')
    checked = found("m.toml")
    assert f"has the key {keys[3]!r} twice" in checked["damage"][0]
    assert f"000.tar: {keys[2]!r} is not in" in checked["no-sidecar"][0]
    name, _ = python_mix('Mix({"a": Shards("a").join(Shards("sidecars"), on="key", missing="drop")}, [1])')
    assert found(name) == {"damage": checked["damage"], "unjoined": checked["no-sidecar"]}
