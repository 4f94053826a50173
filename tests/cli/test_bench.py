import re
import time
from pathlib import Path

import pytest

from streammix.cli.bench import runs
from streammix.media.decode import Decode
from streammix.storage import backends
from tests.support.pictures import picture
from tests.support.shards import tar_bytes, write_source


def test_it_measures_every_part_through_workers(run, report):
    write_source("a", [40], payload=(100, 100))
    Path("b.tar").write_bytes(tar_bytes([("x.bin", bytes(101))]))  # other fields than the first source
    measured = report("bench", "a:3", "b.tar:1", "--workers", 1, "--seconds", 0.05)
    assert list(measured["parts"]) == ["storage", "decoding", "hand-over"]
    for part in measured["parts"].values():
        assert part["samples"] % 4 == 0
        assert part["bytes"] == 101 * part["samples"] > 0
    assert measured["mb_per_second"] == pytest.approx(measured["samples_per_second"] * 101 / 1e6)
    told = run("bench", "a:3", "--workers", 0, "--seconds", 0.01, "--decode", "none").out
    assert "The limit is" in told
    assert "decoding" not in told


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "owner", "name"),
    [("storage", backends, "read_local"), ("decoding", Decode, "__call__"), ("hand-over", runs, "collate")],
)
def test_it_names_the_part_that_takes_the_time(report, monkeypatch, limit, owner, name):
    """On a clock that only the slow part moves."""
    write_source("a", [60])
    Path("m.toml").write_text('buffer = "40kB"\n[sources.a]\nurls = "a"\ncount = 30')
    now, real = [0.0], getattr(owner, name)

    def slow(*arguments):
        now[0] += 1
        return real(*arguments)

    def clock():
        now[0] += 0.01
        return now[0]

    monkeypatch.setattr(owner, name, slow)
    monkeypatch.setattr(time, "perf_counter", clock)
    assert report("bench", "m.toml", "--workers", 0, "--seconds", 1)["limit"] == limit


def test_resizing_lets_images_of_any_size_stack(report, monkeypatch):
    Path("a.tar").write_bytes(tar_bytes([(f"{side}.png", picture(size=(side, 9))) for side in (5, 50)]))
    batches, real = [], runs.collate
    monkeypatch.setattr(runs, "collate", lambda samples: batches.append(real(samples)))
    report("bench", "a.tar:2", "--workers", 0, "--seconds", 0.01, "--resize", 16)
    assert batches[0]["png"].shape == (2, 16, 16, 3)


def test_an_unknown_image_spec_is_refused(refusal):
    assert "torchrgb" in refusal("bench", "a:1", "--decode", "jpeg")


def test_a_python_mix_runs_its_own_stages_and_shows_their_seconds(run, report, refusal, python_mix):
    write_source("a", [40])
    source = 'Shards("a").decode().map(lambda s: time.sleep(0.002) or s).select(lambda s: len(s["txt"]) % 4)'
    name, _ = python_mix(f'Mix({{"a/b": {source}, "n": range(9)}}, [3, 1], until="once", pad=False, by_source=True)')
    measured = report("bench", name, "--workers", 1, "--seconds", 0.05)
    assert list(measured["parts"]) == ["stages", "hand-over"]
    assert list(spent := measured["stage_seconds"]["a/b"]) == ["read", "decode", "map", "select"]
    assert spent["map"] >= 0.002 * 3 / 4 * measured["parts"]["hand-over"]["samples"] > 0
    assert re.search(r"a/b +map +\d\.\d+ +\d+%", run("bench", name, "--workers", 0, "--seconds", 0.01).out)
    assert "runs its own stages" in refusal("bench", name, "--resize", 8)


def test_a_mix_file_for_evaluation_is_measured_without_end(report):
    write_source("a", [4])
    Path("m.toml").write_text('until = "once"\npad = false\nlanes = 3\n[sources.a]\nurls = "a"\ncount = 30')
    measured = report("bench", "m.toml", "--workers", 0, "--seconds", 0.01)
    assert list(measured["stage_seconds"]["a"]) == ["read", "decode"]
    assert measured["parts"]["storage"]["samples"] % 30 == 0
