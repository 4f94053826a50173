"""The commands take a mix file with `lazy` and `split`."""

import pytest

from tests.support.bucket import Bucket
from tests.support.shards import sparse_tar, write_rows


def test_plan_counts_on_a_splits_fraction(report, tmp_path):
    write_rows(tmp_path / "rows", [[{"text": "a"}] * 200], ".jsonl")
    (tmp_path / "mix.toml").write_text('[sources.a]\nurls = "rows"\ncount = 2\nsplit = { start = 0.9, stop = 1 }\n')
    [source] = report("plan", "mix.toml")["sources"].values()
    assert source["served"] == 20
    assert source["passes"] == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("stages", ["", "shuffle = { pool = 4 }\n"])
def test_plan_fetches_no_lazy_file(report, tmp_path, stages):
    for shard in range(2):
        sparse_tar(tmp_path / "films" / f"{shard}.tar", [(f"{shard}{number}.mp4", 10**8) for number in range(10)])
    with Bucket(tmp_path / "films") as bucket:
        source = f'[sources.a]\nurls = "{bucket.url}/{{0..1}}.tar"\ncount = 2\nlazy = "mp4"\n'
        (tmp_path / "mix.toml").write_text(source + stages)
        [planned] = report("plan", "mix.toml")["sources"].values()
        assert planned["samples"] == 20
        assert bucket.bytes_sent < 2_000_000
