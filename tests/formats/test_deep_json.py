"""Values that are nested too deep for Python to copy, collate or pickle, and do not come from a line of JSON."""

import json

import pytest

from streammix import Loader, Mix, Shards
from streammix.errors import SampleError
from tests.support.shards import tar_bytes

DEEP = b'{"a":' * 600 + b"0" + b"}" * 600


@pytest.fixture
def source(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("deep.json", DEEP), ("flat.json", b"{}")]))
    return Shards(tmp_path)


def test_decode_names_the_sample_or_skips_it(source):
    with pytest.raises(SampleError, match=r"sample deep of .*nested more than 128 deep"):
        list(source.decode())
    assert [sample["__key__"] for sample in source.decode(on_error="skip")] == ["flat"]


@pytest.mark.parametrize(("collate_fn", "workers"), [(None, 0), (list, 1)])
def test_what_a_users_stage_makes_is_refused_in_collation_or_on_its_way_from_a_worker(source, collate_fn, workers):
    mix = Mix([source.map_dict(json=json.loads)], [1], collate_fn=collate_fn)
    with Loader(mix, num_workers=workers) as loader, pytest.raises(SampleError, match=r"nested .*deep"):
        list(loader)
