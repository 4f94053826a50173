import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from streammix import Mix
from streammix.errors import SampleError
from streammix.run.collate import collate


def test_what_torch_can_stack_is_stacked_alike():
    samples = [
        {
            "i": n,
            "f": n / 2,
            "b": bool(n),
            "t": torch.ones(2) * n,
            "a": np.uint8([n]),
            "s": np.float32(n),
            "j": {"k": [n, 1]},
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
