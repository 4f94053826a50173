from collections import Counter
from pathlib import Path

import pytest

from streammix import Loader, Mix
from streammix.catalog import lengths, unevenness
from streammix.cli.plan import survey, warnings
from streammix.cli.plan.outline import outline_of_file
from streammix.mix import lane_factory_of
from streammix.spec.mixfile import read_mix_file
from tests.support.bucket import Bucket
from tests.support.runs import run_ranks, take
from tests.support.shards import write_source

MIX = Path(__file__).parents[2] / "shards/mix.toml"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    write_source(folder / "plain", [150] * 4, payload=(4000, 20_000))
    write_source(folder / "gzip", [300] * 2, payload=(4000, 20_000), compress="gz")
    with Bucket(folder) as bucket:
        yield bucket


def remote_mix(bucket, kind, top="", source=""):
    urls = f"{bucket.url}/{kind}/{{000..00{3 if kind == 'plain' else 1}}}.tar"
    Path("m.toml").write_text(f'{top}\n[sources.a]\nurls = "{urls}"\ncount = 20\n{source}')
    return "m.toml"


def test_it_tells_the_epoch_and_warns_of_heavy_repeats(run, report):
    planned = report("plan", MIX, "--ranks", 2, "--workers", 4, "--steps", 12)
    assert (planned["epoch_steps"], planned["epoch_estimated"], planned["lanes"]) == (4, False, 8)
    assert [source["passes"] for source in planned["sources"].values()] == [3, 5.04]
    [warning] = planned["warnings"]
    assert "printed is served about 5.04 times" in warning
    assert "~" not in run("plan", MIX).out


def test_the_served_samples_are_those_of_a_real_run(report):
    write_source("a", [30])
    write_source("b", [7])
    sources = '[sources.a]\nurls="a"\nweight=0.7\n[sources.b]\nurls="b"\nweight=0.1\n'
    Path("m.toml").write_text(f"batch_size=5\n{sources}[[schedule]]\nstep=4\nweights={{a=1,b=2}}")
    batches, _ = run_ranks(lambda **ranks: Mix.from_file("m.toml", **ranks), 3, 9)
    planned = report("plan", "m.toml", "--ranks", 3, "--steps", 9)
    served = Counter(name for batch in batches for name in batch["__source__"])
    assert {name: source["served"] for name, source in planned["sources"].items()} == served
    assert planned["epoch_steps"] == len(Mix.from_file("m.toml", rank=0, world_size=3))


@pytest.mark.parametrize("top", ["", "steps_per_epoch = 5"])
def test_it_sees_the_sources_as_the_mix_does(run, monkeypatch, top):
    for module in (lengths, survey):
        monkeypatch.setattr(module, "COUNTED_FREELY", 200_000)
    write_source("small", [9])
    write_source("large", [40, 40])
    write_source("packed", [9], compress="gz")
    tables = [f'[sources.{name}]\nurls = "{name}"\ncount = 1' for name in ("large", "small", "packed")]
    if top:
        tables[0] += "\nindex = false"
    Path("m.toml").write_text("\n".join([top, *tables]))
    run("index", "m.toml")
    real = lane_factory_of(Mix.from_file("m.toml")).plan.sources
    for name, known in outline_of_file(read_mix_file("m.toml")).surveys.items():
        for fact in ("kind", "shards", "size", "typical", "whole"):
            assert getattr(known.info, fact) == getattr(real[name], fact)
    assert real["large"].kind == ("uncounted" if top else "counted")


@pytest.mark.parametrize(("kind", "index"), [("plain", "false"), ("plain", "true"), ("gzip", "false")])
def test_bytes_and_requests_are_near_those_of_a_real_run(report, bucket, kind, index):
    path = remote_mix(bucket, kind, 'steps_per_epoch = 60\nbuffer = "3MB"', f"index = {index}")
    planned, mix = report("plan", path, "--steps-per-second", 60), Mix.from_file(path)
    bucket.reset()
    with Loader(mix) as loader:
        take(loader, 60)
    assert planned["fetched_bytes"] == pytest.approx(bucket.bytes_sent, rel=0.25)
    assert planned["requests"] == pytest.approx(bucket.requests, rel=0.35)
    assert planned["requests_per_second"] == pytest.approx(bucket.requests, rel=0.4)
    assert planned["lane_memory"] == 3_000_000


@pytest.mark.parametrize("kind", ["plain", "gzip"])
def test_a_large_source_is_sampled_and_marked_as_estimated(run, report, bucket, monkeypatch, kind):
    monkeypatch.setattr(survey, "COUNTED_FREELY", 0)
    monkeypatch.setattr(unevenness, "_PLACES", 4)
    bucket.reset()
    planned = report("plan", path := remote_mix(bucket, kind))
    source = planned["sources"]["a"]
    assert source["estimated"]
    assert source["samples"] == pytest.approx(600, rel=0.15)
    assert kind == "gzip" or bucket.bytes_sent < source["bytes"] / 4
    assert "each machine will scan" in planned["warnings"][0]
    monkeypatch.setattr(warnings, "LARGEST_SCAN", 1000)
    told = run("plan", path).out
    assert "An epoch is ~" in told
    assert "will refuse to start" in told


def test_a_run_that_cannot_start_is_refused(refusal):
    write_source("a", [5])
    Path("m.toml").write_text('lanes = 4\n[sources.a]\nurls = "a"\ncount = 1')
    assert "lanes=4 cannot be shared by 3 rank(s)" in refusal("plan", "m.toml", "--ranks", 3)
    Path("a/001.tar").write_bytes(b"")
    assert f"a: {Path.cwd()}/a/001.tar is an empty file" in refusal("plan", "m.toml")


def test_a_pass_without_padding_serves_each_sample_once(run, report, refusal):
    write_source("a", [30])
    write_source("b", [7])
    sources = '[sources.a]\nurls="a"\ncount=4\nindex=false\n[sources.b]\nurls="b"\ncount=4\n'
    Path("m.toml").write_text(f'until="once"\npad=false\n{sources}')
    planned = report("plan", "m.toml")
    assert planned["epoch_steps"] == sum(1 for _ in Loader(Mix.from_file("m.toml")))
    assert [source["served"] for source in planned["sources"].values()] == [30, 7]
    assert planned["warnings"] == []
    assert [source["served"] for source in report("plan", "m.toml", "--steps", 17)["sources"].values()] == [64, 18]
    Path("m.toml").write_text(f'until="once"\n{sources}')
    assert report("plan", "m.toml") == planned
    assert "Pass pad=False" in refusal("plan", "m.toml", "--ranks", 2)
    Path("m.toml").write_text(f'until="once"\n{sources}'.replace("index=false", ""))
    assert [source["served"] for source in report("plan", "m.toml", "--ranks", 3)["sources"].values()] == [30, 7]
    Path("m.toml").write_text(f'until="once"\npad=true\n{sources}')
    assert [source["served"] for source in report("plan", "m.toml", "--ranks", 2)["sources"].values()] == [30, 7]
    Path("m.toml").write_text(f"pad=false\n{sources}")
    assert 'together with until="once"' in refusal("plan", "m.toml")


def test_a_python_mix_is_planned_as_its_file_is(report, python_mix):
    name, _ = python_mix(f"Mix.from_file({str(MIX)!r})")
    assert report("plan", name, "--ranks", 2) == report("plan", MIX, "--ranks", 2)


def test_it_says_what_it_cannot_know_of_a_python_mix(run, report, python_mix):
    write_source("a", [30])
    sources = '{"a": Shards("a").select(bool), "d": range(8), "s": Stream(range(5), split=True)}'
    name, _ = python_mix(f"Mix({sources}, [3, 2, 1], steps_per_epoch=10)")
    planned = report("plan", name)
    told = [(source["kind"], source["served"], source["passes"]) for source in planned["sources"].values()]
    assert told == [("counted", 30, 1), ("dataset", 20, 2.5), ("stream", 10, None)]
    assert "s is not a Shards" in run("plan", name).out


def test_under_global_batch_size_a_step_is_the_optimizers(run, report, refusal):
    write_source("a", [48])
    Path("m.toml").write_text('global_batch_size=12\n[sources.a]\nurls="a"\ncount=2\n')
    for ranks, accumulation_steps in (1, 6), (3, 2):
        planned = report("plan", "m.toml", "--ranks", ranks, "--steps", 10)
        assert (planned["accumulation_steps"], planned["epoch_steps"]) == (accumulation_steps, 4)
        assert planned["sources"]["a"]["served"] == 120
    assert "2 batches on each rank" in run("plan", "m.toml", "--ranks", 3).out
    assert "each of 4 ranks" in refusal("plan", "m.toml", "--ranks", 4)
