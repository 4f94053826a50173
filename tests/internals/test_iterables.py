"""Each private name of Hugging Face's datasets and of webdataset still tells what we ask it."""

import datasets
import pytest
import webdataset
from datasets.distributed import split_dataset_by_node

from streammix.internals.iterables import has_shuffle_buffer, is_split_by_node, is_webdataset_shuffle


@pytest.fixture
def rows():
    return datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(2)


def test_a_shuffle_buffer_is_found_below_other_steps(rows):
    assert not has_shuffle_buffer(datasets.interleave_datasets([rows, rows]).map(dict))
    assert has_shuffle_buffer(rows.shuffle(seed=0).map(dict))
    assert has_shuffle_buffer(datasets.interleave_datasets([rows, rows.shuffle(seed=0)]))


def test_a_split_by_node_is_seen(rows):
    assert not is_split_by_node(rows)
    assert is_split_by_node(split_dataset_by_node(rows, 0, 2).map(dict))


def test_webdatasets_shuffle_is_told_from_its_other_filters():
    assert is_webdataset_shuffle(webdataset.shuffle(10))
    assert not is_webdataset_shuffle(webdataset.map(dict))
