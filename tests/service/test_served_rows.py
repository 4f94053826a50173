"""Rows and joins through the service."""

from streammix import Mix, RemoteMix, Shards
from tests.service.serving import serving
from tests.support.runs import take
from tests.support.shards import write_rows


def test_joined_rows_arrive_as_the_mix_gives_them(tmp_path):
    write_rows(
        tmp_path / "a", [[{"id": n, "text": f"é{n}", "ids": [n, 2], "none": None} for n in range(20)]], ".parquet"
    )
    write_rows(tmp_path / "b", [[{"id": n, "meta": {"score": n / 2}, "a.b": True} for n in range(20)]], ".json.gz")
    sidecars = Shards(tmp_path / "b")
    mix = Mix([Shards(tmp_path / "a").join(sidecars, on="id"), sidecars], [3, 2], steps_per_epoch=9, collate_fn=list)
    with serving(mix) as url:
        assert repr(take(RemoteMix(url, collate_fn=list), 9)) == repr(take(mix, 9))
