"""An uncounted folder of many tiny Parquet files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streammix import Loader, Mix, Shards
from streammix.formats.parquet import footer
from tests.support.runs import take

FILES = 700


@pytest.mark.slow
def test_a_window_opens_only_some_of_the_files_and_a_pass_serves_them_all(tmp_path, monkeypatch):
    for number in range(FILES):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{number:03}.parquet")
    mix = Mix({"rows": Shards(tmp_path, index=False)}, {"rows": 50}, steps_per_epoch=FILES // 50)

    opened = []
    fetch = footer._fetch
    monkeypatch.setattr(footer, "_fetch", lambda store, file: opened.append(file) or fetch(store, file))
    with Loader(mix) as loader:
        [first] = take(loader, 1)
        assert len(opened) < 600  # the first window, and perhaps the next
        rest = take(loader, FILES // 50 - 1)

    assert len({number // 100 for number in first["id"].tolist()}) > 3
    assert sorted(number for batch in [first, *rest] for number in batch["id"].tolist()) == list(range(FILES))
