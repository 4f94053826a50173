import pytest
import torch

from streammix import TupleIndexDataset


class Grouped(list):
    def __getitems__(self, indices):
        self.calls = [*getattr(self, "calls", []), indices]
        return [self[index] for index in indices]


def test_a_tuple_reads_from_any_of_the_datasets():
    dataset = TupleIndexDataset([["a", "b"], range(10, 13), {"key": "value", 7: "seven"}])

    assert len(dataset) == 7
    assert [dataset[pair] for pair in [(0, 1), (1, torch.tensor(2)), (1, -3), (2, "key"), (2, 7)]] == [
        *("b", 12, 10, "value", "seven")
    ]


def test_whole_groups_are_passed_on_and_the_order_is_kept():
    grouped = Grouped("abcd")

    assert TupleIndexDataset([grouped, [5, 6]]).__getitems__([(0, 3), (1, 1), (0, 0), (1, 0)]) == ["d", 6, "a", 5]
    assert grouped.calls == [[3, 0]]


@pytest.mark.parametrize(
    ("index", "error", "words"),
    [
        (0, TypeError, "batch_sampler=FixedCountSampler"),
        ((0, 1, 2), TypeError, r"takes \(which, index\)"),
        (("first", 1), TypeError, r"takes \(which, index\)"),
        ((2, 0), IndexError, "no dataset 2"),
        ((-1, 0), IndexError, "no dataset -1"),
        ((1, 1), IndexError, "Dataset 1 has 1 samples, so it has no index 1"),
    ],
)
def test_a_bad_index_gets_a_clear_error(index, error, words):
    with pytest.raises(error, match=words):
        TupleIndexDataset([[1, 2], [3]])[index]
