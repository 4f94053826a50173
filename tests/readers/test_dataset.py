"""Map-style datasets as sources of a mix."""

import random

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from streammix import Loader, Mix
from streammix.errors import SampleError, StateError
from tests.support.runs import assert_fair_at_every_step, assert_resumes_at_every_step, run_ranks, take


def records(size):
    return [{"__key__": str(number)} for number in range(size)]


class Augmented:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index, random.random(), torch.rand(()).item()


def test_datasets_stay_fair_at_every_step_through_changes_of_ranks():
    def make(**ranks):
        return Mix({"large": records(101), "tiny": records(2)}, [5, 3], collate_fn=list, **ranks)

    batches, states = [], None
    for world_size in (3, 1, 2):
        more, states = run_ranks(make, world_size, 9, state=states and states[0])
        batches += [
            [sample for batch in more[at : at + world_size] for sample in batch]
            for at in range(0, len(more), world_size)
        ]

    assert_fair_at_every_step(batches, "large", [str(number) for number in range(101)])
    assert_fair_at_every_step(batches, "tiny", ["0", "1"])


def test_a_dataset_larger_than_a_window_is_served_once_a_pass_in_a_new_order():
    loader = Loader(Mix([range(10_000)], [500], lanes=2, collate_fn=list))
    first, second = ([number for batch in loader for number in batch] for _ in range(2))

    assert sorted(first) == sorted(second) == list(range(10_000))
    assert first != second


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_dataset_and_its_random_draws_resume_at_every_step(lanes):
    assert_resumes_at_every_step(lambda: Loader(Mix([Augmented()], [4], lanes=lanes, collate_fn=list)), 8)


def test_torchs_datasets_of_tuples_are_stacked():
    pairs = TensorDataset(torch.arange(20.0).reshape(10, 2), torch.arange(10))
    [[inputs, labels]] = Mix(
        [Subset(pairs, [0, 1, 2]), ConcatDataset([Subset(pairs, [8]), Subset(pairs, [9])])], [3, 2]
    )

    assert [sorted(labels[:3].tolist()), sorted(labels[3:].tolist())] == [[0, 1, 2], [8, 9]]
    assert inputs[:, 0].tolist() == (2 * labels).tolist()


def test_groups_go_to_getitems_and_the_datasets_dicts_are_left_alone():
    class Grouped(list):
        def __getitems__(self, indices):
            sizes.append(len(indices))
            return [self[index] for index in indices]

    sizes, dataset = [], Grouped(records(12))

    assert {sample["__source__"] for batch in Mix({"a": dataset}, [4], collate_fn=list) for sample in batch} == {"a"}
    assert sizes == [4, 4, 4]
    assert dataset == records(12)


@pytest.mark.parametrize(
    ("getitems", "words"),
    [
        (lambda self, indices: {"x": indices, "y": indices}, "a: .*must return a list.*gave a dict of 2"),
        (lambda self, indices: indices[:1], "each of 2 indices, but gave a list of 1"),
        (lambda self, indices: 1 / 0, r"a: the dataset failed on one of the indices \[\d, \d\].*ZeroDivisionError"),
    ],
)
def test_a_dataset_that_fails_is_named(getitems, words):
    dataset = type("Faulty", (list,), {"__getitems__": getitems})(range(4))

    with pytest.raises(SampleError, match=words):
        take(Loader(Mix({"a": dataset}, [2])), 1)


def test_an_empty_dataset_and_one_of_another_length_are_refused():
    with pytest.raises(SampleError, match="a: The dataset is empty"):
        Mix({"a": []}, [1])
    with pytest.raises(StateError, match="it was a dataset of 5 samples, and is a dataset of 6"):
        Loader(Mix([range(6)], [1])).load_state_dict(Loader(Mix([range(5)], [1])).state_dict())
