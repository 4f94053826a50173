"""Open decompressors count against the buffer."""

import pytest

from streammix import Loader, Mix, Shards
from tests.support.runs import keys_of, take
from tests.support.shards import write_source
from tests.support.states import closed, opened


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("compress", ["zst", "gz"])
def test_a_small_buffer_opens_fewer_shards_but_not_under_a_state_that_had_them_all_open(tmp_path, index, compress):
    keys = write_source(tmp_path, [40] * 16, payload=(5000, 6000), compress=compress)

    def served(state=None, buffer="600kB"):
        loader = Loader(Mix([Shards(tmp_path, index=index)], [40], steps_per_epoch=99, buffer=buffer, collate_fn=list))
        with loader:
            if state:
                loader.load_state_dict(state)
            return opened(loader.state_dict()), keys_of(take(loader, 16))

    state, limited = served()
    del state["sources"]["0"]["layout"]["limits_open_shards"]
    _, older = served(closed(state))
    assert sorted(limited) == sorted(older) == keys
    assert len({key[:-6] for key in limited[:40]}) <= 6 < len({key[:-6] for key in older[:40]})
    assert "limits_open_shards" not in served(buffer="256MB")[0]["sources"]["0"]["layout"]
