import subprocess
import sys
from pathlib import Path

import pytest

from streammix import Mix, Shards
from streammix.catalog import index_builder
from tests.support.shards import write_source


def progress(report):
    [source] = report["sources"].values()
    return source["scanned"], source["complete"], source["samples"]


def test_a_mix_uses_the_index_and_scans_nothing(report, monkeypatch):
    write_source("a", [10, 20], compress=[None, "gz"])
    write_source("b", [6])
    assert [source["samples"] for source in report("index", "a", "b")["sources"].values()] == [30, 6]
    monkeypatch.setattr(index_builder, "scan", None)
    assert len(Mix([Shards("a"), Shards("b")], [3, 3])) == 10


def test_only_changed_shards_are_scanned_again(report):
    write_source("a", [5, 5, 5])
    assert progress(report("index", "a")) == (3, True, 15)
    assert progress(report("index", "a")) == (0, True, 15)
    write_source("a", [9], name="new")
    assert progress(report("index", "a")) == (1, True, 19)


def test_it_goes_on_after_an_interruption(run, report, monkeypatch):
    write_source("a", [5] * 4)
    scan = index_builder.scan

    def interrupted(store, format, file, *more):
        if file.url >= str(Path("a/002.tar").resolve()):
            raise KeyboardInterrupt
        return scan(store, format, file, *more)

    with monkeypatch.context() as patch:
        patch.setattr(index_builder, "scan", interrupted)
        assert run("index", "a").status == 130
    assert progress(report("index", "a")) == (2, True, 20)


def test_ranks_share_the_work_and_the_last_completes_it(report, monkeypatch):
    write_source("a", [5] * 5)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert progress(report("index", "a")) == (2, False, None)
    monkeypatch.setenv("RANK", "0")
    assert progress(report("index", "a")) == (3, True, 25)


@pytest.mark.slow
def test_it_runs_under_torchrun(report):
    write_source("a", [5] * 6)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    ran = subprocess.run([*torchrun, "-m", "streammix", "index", "a"], capture_output=True, text=True, check=True)
    assert all(f"Rank {rank} scanned 3 of 6" in ran.stdout for rank in (0, 1))
    assert progress(report("index", "a")) == (0, True, 30)


def test_the_index_goes_where_the_option_or_the_mix_file_says(report):
    write_source("a", [5])
    Path("m.toml").write_text('[sources.a]\nurls = "a"\ncount = 1\nindex = "named"')
    report("index", "m.toml")
    report("index", "a", "--to", "given")
    assert sorted(str(path.parent) for path in Path().glob("**/manifest.json")) == ["given", "named"]


def test_damage_is_told_and_fails_the_command(run):
    write_source("a", [5])
    Path("a/001.tar").write_bytes(b"<html>")
    ran = run("index", "a")
    assert ran.status == 1
    assert "error: 001.tar looks like an HTML page" in ran.out
