import struct
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from xxhash import xxh3_64_digest

from streammix import Collate, Loader, Mix, RemoteMix
from streammix.batching.collate import collate
from streammix.errors import SampleError, StorageError
from streammix.service import compact
from streammix.shared_memory.tensors import stack
from tests.fuzz.batches import Received, drawn_of, received, sent, spelled_out
from tests.service.serving import ask, serving

shapes = arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=2)
dtypes = st.sampled_from(["u1", "<i8", ">i2", "f2", "?", "c8", "U2", "M8[s]"])
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.text(st.characters())),
    arrays.arrays(dtypes, shapes),
    arrays.arrays(st.sampled_from(["f4", "?"]), ()).map(lambda one: one[()]),
    st.builds(
        lambda shape, dtype: torch.arange(int(np.prod(shape))).reshape(shape).to(dtype).t(),
        shapes,
        st.sampled_from([torch.int64, torch.bfloat16, torch.bool]),
    ),
)
values = st.recursive(
    leaves,
    lambda one: st.lists(one, max_size=3) | st.tuples(one, one) | st.dictionaries(st.sampled_from("ab\udcff"), one),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(values, min_size=1, max_size=5), st.integers(1, 2))
def test_any_samples_come_back_the_same(samples, times):
    drawn = drawn_of(a=samples * times, b=[(), {}, [], bytes(100_000)])
    got = received(sent(drawn))
    assert spelled_out(got.samples) == spelled_out(drawn.samples)
    assert got._replace(samples={}) == drawn._replace(samples={})


def test_deep_json_a_dicts_subclass_and_keys_of_any_type_are_carried():
    deep = {"a": [[[[[[[[{"b": [1, None]}]]]]]]]]}
    drawn = drawn_of(a=[deep, OrderedDict(z=1)])._replace(names={"a": ([None, None], [Path("p"), 4])})
    got = received(sent(drawn))
    assert (got.samples["a"], got.names["a"][1]) == ([deep, {"z": 1}], ["p", 4])


def cycle():
    both = []
    both += both, both
    return both


@pytest.mark.parametrize("make", [object, cycle, lambda: np.array([None]), lambda: torch.eye(2).to_sparse()])
def test_the_sample_that_cannot_be_sent_is_named(make):
    with pytest.raises(SampleError, match="b: sample 1 cannot be sent") as caught:
        sent(drawn_of(a=[{"x": 1}], b=[{"x": 2}, {"x": make()}]))
    assert (caught.value.source, caught.value.key) == ("b", 1)


@pytest.mark.parametrize("function", [collate, Collate()])
@pytest.mark.parametrize("make", [torch.full, np.full])
def test_a_field_has_one_header_and_is_collated_where_it_arrived(function, make):
    def batch(size):
        return drawn_of(a=[{"x": make((2, 3), 1)}] * size, b=[{"x": make((2, 3), 2)}] * size)

    assert sent(batch(50)).count(b"arrays") == 1
    a, b = received(sent(batch(4))).samples.values()
    stacked = function(a + b)["x"]
    assert stacked.tolist() == [[[1] * 3] * 2] * 4 + [[[2] * 3] * 2] * 4
    assert stacked.data_ptr() == torch.as_tensor(a[0]["x"]).data_ptr()
    assert function(a + b)["x"].data_ptr() != stacked.data_ptr()  # or two fields could share their memory


@pytest.mark.parametrize("change", [lambda rows: rows[:1] + rows[:0:-1], lambda rows: [row.t() for row in rows]])
def test_rows_that_a_transform_has_moved_are_stacked_anew(change):
    rows = list(torch.arange(12).view(3, 2, 2))
    assert stack(change(received(sent(drawn_of(a=rows))).samples["a"])).equal(torch.stack(change(rows)))


def test_large_tensors_arrive_in_the_memory_that_a_worker_hands_over():
    def in_place(samples):
        batch = Collate()(samples)
        return batch, batch.data_ptr() == samples[0].data_ptr()

    local = Mix([[torch.full((300_000,), number) for number in range(12)]], [2], lanes=1)
    with serving(local) as url, Loader(RemoteMix(url, collate_fn=in_place), num_workers=1) as loader:
        got = list(loader)  # all are kept, so none may be overwritten
    assert all(batch.equal(wanted) and stayed for (batch, stayed), wanted in zip(got, local, strict=True))


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = sent(drawn_of(a=[{"x": torch.ones(2), "y": "text", "z": [1]}] * 2))
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]:
            with pytest.raises(ConnectionError):
                received(damaged)
    with pytest.raises(ConnectionError, match="batch 7 came instead of batch 8"):
        compact.read_batch(Received(data), 8, 10**8)


def test_an_oversized_frame_is_refused_before_it_is_read():
    prefix = struct.pack("<4sQQ8s", b"1BAT", 10, 2**40, bytes(8))
    with pytest.raises(StorageError, match=r"announces 1,099,511,627,786 bytes.*member_bytes"):
        received(prefix + xxh3_64_digest(prefix))


def test_what_only_the_compact_form_carries_is_refused_to_tar_readers():
    local = Mix([[{"flac": (torch.ones(1, 3), 16_000)}]], [1], collate_fn=list)
    with serving(local) as url:
        assert repr(list(RemoteMix(url, collate_fn=list))) == repr(list(local))
        status, message = ask(url, "/v1/stream")
    assert status == 500
    assert "type tuple" in message
