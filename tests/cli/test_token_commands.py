"""Token files in mix files and in the commands."""

import numpy as np
import pytest

from streammix import Mix, Tokens
from tests.support.shards import write_source
from tests.support.tokens import bare, megatron, some_tokens, write_tokens

MIX_FILE = """
[sources.web]
urls = "web"
count = 4
tokens = { length = 16, separator = 0, targets = "targets" }
"""


@pytest.fixture
def path(tmp_path):
    write_tokens(tmp_path / "web", [160] * 40)
    (tmp_path / "mix.toml").write_text(MIX_FILE)
    return tmp_path / "mix.toml"


def test_a_mix_file_gives_the_batches_of_the_same_mix_in_python(path, report):
    in_python = Mix({"web": Tokens(path.parent / "web", 16, separator=0, targets="targets")}, [4])
    expected = next(iter(in_python))
    assert repr(next(iter(Mix.from_file(path)))) == repr(expected)
    assert report("peek", path)["batches"][0]["sources"]["web"]["keys"] == expected["__key__"]


def test_keys_that_do_not_fit_token_files_are_refused(path, refusal):
    for line, message in [("index = true", "index is for shards"), ("length = 8", "belongs in")]:
        path.write_text(MIX_FILE + line)
        assert message in refusal("plan", path)


@pytest.mark.parametrize("stages", ["", "shuffle = { pool = 20 }"])
def test_plan_counts_the_rows_exactly_beside_shards(path, report, stages):
    write_source(path.parent / "photos", [10])
    path.write_text(f'by_source = true\n{MIX_FILE}{stages}\n[sources.photos]\nurls = "photos"\ncount = 1')
    plan = report("plan", path)
    web = plan["sources"]["web"]
    assert (plan["epoch_steps"], web["samples"], web["shards"], web["estimated"]) == (100, 400, 40, False)
    assert web["fetched_bytes"] == pytest.approx(12_800, rel=0.05)


def test_bench_and_index_take_it(path, report, run):
    assert report("bench", path, "--workers", 0, "--seconds", 0.01)["samples_per_second"] > 0
    assert "web needs no index" in run("index", path).err


def test_check_reads_every_file(path, report, run, python_mix):
    assert "6,400 tokens as bare uint16" in run("check", path).out
    megatron(path.parent / "web/038", some_tokens(160)).write_bytes(bytes(640))
    name, _ = python_mix("Mix({'web': Tokens('web', 16, separator=60000)}, [4])")
    findings = report("check", name, status=1)["sources"]["web"]["findings"]
    assert [finding["kind"] for finding in findings] == ["unreadable", "no-separator"]
    assert "038.bin is longer than its .idx says" in findings[0]["examples"][0]


def test_check_finds_a_hole_and_a_negative_token_far_into_a_file(tmp_path, report, python_mix):
    bare(tmp_path / "0.bin", np.concatenate([some_tokens(10_000), np.zeros(150_000), [-3]]), "int32")
    name, _ = python_mix("Mix([Tokens('0.bin', 16, dtype='int32')], [4])")
    findings = report("check", name, status=1)["sources"]["0"]["findings"]
    examples = [finding["examples"] for finding in findings]
    assert examples == [["0.bin: token 160,000 is -3"], ["0.bin: only 0 from token 65,536"]]
