from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, default_collate

from streammix import Collate, Loader, Mix, Stream
from streammix.batching.collate import collate
from streammix.errors import ConfigError, SampleError


def test_what_torch_can_stack_is_stacked_alike():
    samples = [
        {
            "i": n,
            "f": n / 2,
            "b": bool(n),
            "t": torch.ones(2) * n,
            "a": np.uint8([n]),
            "s": np.float32(n),
            "j": {"k": (n, 1)},
        }
        for n in range(3)
    ]
    torch.testing.assert_close(collate(samples), default_collate(samples))


@pytest.mark.parametrize(
    "values",
    [
        [Image.new("L", (1, 1)), Image.new("L", (1, 1))],
        [1, None],
        [{"a": 1}, {"b": 1}],
        [[1], [1, 2]],
        [torch.ones(1), torch.ones(2)],
        [2**70, 1],
        [2**63 + 1, -1],
        ["a", "b"],
    ],
)
def test_what_cannot_be_stacked_stays_a_list(values):
    column = collate([{"x": value} for value in values])["x"]
    assert type(column) is list
    assert all(got is value for got, value in zip(column, values, strict=True))


def test_mixed_number_types_are_promoted_not_cut():
    batch = collate([{"n": 1, "t": torch.tensor([1])}, {"n": 0.5, "t": np.float32([0.5, 9])[:1][::-1]}])
    assert batch["n"].tolist() == batch["t"].flatten().tolist() == [1, 0.5]


def test_samples_with_other_fields_are_refused():
    with pytest.raises(SampleError, match=r"'a' has \['jpg'\].*'b' has \['jpg', 'txt'\].*by_source"):
        next(iter(Mix({"a": [{"jpg": 1}], "b": [{"jpg": 1, "txt": 2}]}, [1, 1])))


def test_only_some_sources_need_have_keys():
    assert collate([{"__key__": "k", "x": "a"}, {"x": "b"}]) == {"__key__": ["k", None], "x": ["a", "b"]}


def test_by_source_collates_apart_and_leaves_out_a_count_of_zero():
    sources = {"a": [{"x": 1}], "b": [(2, 3)], "c": [4]}
    batch = next(iter(Mix(sources, [2, 1, 0], by_source=True, collate_fn={"b": list})))
    assert (list(batch), batch["a"]["x"].tolist(), batch["b"]) == (["a", "b"], [1, 1], [(2, 3)])


@pytest.mark.parametrize("function", [collate, Collate()])
@pytest.mark.parametrize(
    "values",
    [
        [np.arange(3, dtype=">i4")] * 2,
        [np.zeros(2, [("a", "u1"), ("b", "f4")])["b"]] * 2,
        [2**63 + 1, 2**63],
        [np.longdouble(1), np.longdouble(2)],
        [torch.ones(2, dtype=torch.uint16), torch.ones(2, dtype=torch.int8)],
        [torch.ones(2, requires_grad=True) * 2] * 2,
        [torch.ones(1, requires_grad=True) * 2, torch.ones(2)],
    ],
)
def test_sound_values_that_torch_does_not_take_as_they_are_give_a_batch(values, function):
    mix = Mix([[{"x": value}] for value in values], [1, 1], collate_fn=None if function is collate else function)
    for workers in (0, 1) if isinstance(values[0], torch.Tensor) else (0,):
        with Loader(mix, num_workers=workers) as loader:
            assert list(map(plain, next(iter(loader))["x"])) == list(map(plain, values))


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


numbers = st.integers() | st.floats(allow_nan=False) | st.booleans()
arrays = st.builds(
    lambda make, items, dtype: make(np.array(items).astype(dtype)),
    st.sampled_from([np.asarray, torch.from_numpy]),
    st.lists(st.sampled_from([0, 1, 100, 2049]), max_size=2),
    st.sampled_from(["u1", "i8", "f2", "f8"]),
)
nested = st.recursive(
    numbers | st.none() | st.text(max_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
columns = st.sampled_from([numbers, arrays, nested, st.lists(numbers, min_size=2, max_size=2), arrays | nested])


@pytest.mark.slow
@given(columns.flatmap(lambda values: st.lists(values, min_size=1, max_size=3)))
def test_under_collate_entry_i_is_always_sample_i(values):
    for column in Collate()([{"x": value} for value in values])["x"], Collate()([(0, value) for value in values])[1]:
        assert list(map(plain, column)) == list(map(plain, values))


def test_collate_pads_along_the_last_axis():
    samples = [{"ids": [], "mel": np.ones((2, 1), "u1")}, {"ids": [5, 6], "mel": np.ones((2, 2), "u1")}]
    batch = Collate(pad={"IDS": 0, "mel": -100})(samples)
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[0, 0], [5, 6]], torch.int64)
    assert batch["mel"].tolist() == [[[1, -100]] * 2, [[1, 1]] * 2]
    assert (batch["ids_length"].tolist(), batch["mel_length"].tolist()) == ([0, 2], [1, 2])


@pytest.mark.parametrize(
    "samples",
    [[{"x": [1]}], [{"ids": b"1"}], [{"ids": 1}], [([1],)], [{"ids": [1], "ids_length": 1}], [{"ids": [[1], [1, 2]]}]],
)
def test_a_field_that_cannot_be_padded_is_named(samples):
    with pytest.raises(SampleError, match="cannot pad 'ids'"):
        Collate(pad={"ids": 0})(samples)


def test_entry_i_is_sample_is_list_whatever_the_lengths():
    lists = [["0a", "0b"], ["1a", "1b"], [2, 3], [4, 5], [6], [7, 8]]
    samples = [{"field": one, "json": {"inner": one}, "pair": (0, one)} for one in lists]
    batches = list(Loader(Mix([Stream(samples, split=True)], [2], steps_per_epoch=3)))
    for column in lambda batch: batch["field"], lambda batch: batch["json"]["inner"], lambda batch: batch["pair"][1]:
        assert [one for batch in batches for one in column(batch)] == lists
    assert collate(lists[:2]) == lists[:2]


@pytest.mark.slow
@pytest.mark.parametrize("loader", [Loader, partial(DataLoader, batch_size=None)])
@pytest.mark.parametrize("odd", [{"captions": ("a",)}, {"other": 1}])
def test_a_layout_that_changes_is_an_error_also_between_workers(loader, odd):
    mix = Mix([[{"json": {"captions": ("a", "b")}}] * 3 + [{"json": odd}]], [2])
    with pytest.raises(SampleError, match=r"batch\['json'\].*Collate\(\)"):
        list(loader(mix, num_workers=2))


def test_where_any_sample_names_its_source_all_do():
    def anew(sample):
        return {"x": sample["x"]}

    made = Stream(lambda: [{"x": 1}], split=True).map(anew)
    assert next(iter(Mix({"a": made, "b": [{"x": 2}]}, [1, 1], steps_per_epoch=1)))["__source__"] == ["a", "b"]
    assert list(next(iter(Mix({"a": made}, [2], steps_per_epoch=1)))) == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize("collate_fn", [None, Collate()])
def test_a_group_that_is_a_tuple_stays_whole(collate_fn):
    keys = [(3, 4), ("en", "text"), (), None]
    source = Stream([{"n": n} for n in range(8)], split=True).group_by(lambda sample: keys[sample["n"] % 4])
    batches = list(Mix([source], weights=[1], batch_size=2, steps_per_epoch=4, collate_fn=collate_fn))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(8))
    assert all(batch["__group__"] == [keys[n % 4] for n in batch["n"]] for batch in batches)


@pytest.mark.parametrize(
    ("known", "name"),
    [({}, "a sample"), ({"__key__": "k"}, "'k'"), ({"__key__": "k", "__source__": "s"}, "'k' of 's'")],
)
def test_an_error_names_a_sample_by_what_it_holds(known, name):
    with pytest.raises(SampleError, match=f"in the batch of {name}: only the last axis"):
        Collate(pad={"b": 0})([known | {"b": torch.zeros(rows, 4)} for rows in (1, 2)])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_cu_seqlens_bound_each_document_and_each_row_s_padding(workers):
    rows = Stream([{"ids": [1] * size} for size in (3, 6, 1)], split=True).pack_tokens(4, field="ids")
    mix = Mix([rows], [3], until="once", pad=False, collate_fn=Collate(cu_seqlens=True))
    with Loader(mix, num_workers=workers, device="meta") as loader:
        [moved] = loader
    [batch] = mix
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 8, 9, 10, 12]
    assert (moved["cu_seqlens"].is_meta, moved["cu_seqlens"].dtype, moved["max_seqlen"]) == (True, torch.int32, 4)


def test_cu_seqlens_need_document_ids_of_one_length():
    samples = [{"document_ids": [0, 0, 1]}, {"document_ids": [0]}]
    with pytest.raises(SampleError, match="give Tokens a separator"):
        Collate(cu_seqlens=True)([{"ids": np.ones(3)}])
    with pytest.raises(SampleError, match="or pad them"):
        Collate(cu_seqlens=True)(samples)
    assert Collate({"document_ids": -1}, cu_seqlens=True)(samples)["cu_seqlens"].tolist() == [0, 2, 3, 4, 6]


def test_lists_are_never_stacked_and_may_be_absent():
    image = torch.ones(3, 2, 2)
    assert Collate(lists="image")([{"image": image}, {"image": image}]) == {"image": [image, image]}
    batch = Collate(lists=["image"])([{"n": 1}, {"n": 2, "image": [image]}, {"n": 3, "image": None}])
    assert (batch["n"].tolist(), batch["image"]) == ([1, 2, 3], [[], [image], []])


@pytest.mark.parametrize("options", [{"cu_seqlens": "yes"}, {"lists": 3}, {"lists": ["a"], "pad": {"a": 0}}])
def test_wrong_options_of_collate_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Collate(**options)
