"""Token files from the real writers, against those writers' own readers."""

import warnings

import numpy as np
import pytest
import torch

from streammix import Tokens
from tests.support.tokens import some_tokens

pytestmark = pytest.mark.slow

LENGTH = 16


def documents(seed, vocabulary):
    """4,000 tokens, in documents that each end with 0."""
    tokens = np.append(some_tokens(3999, seed, vocabulary), 0)
    return np.split(tokens, np.flatnonzero(tokens[:-1] == 0) + 1)


def import_quietly(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the GPU libraries that it does without
        return pytest.importorskip(module)


@pytest.mark.parametrize(("dtype", "vocabulary"), [(np.uint16, 50_257), (np.int32, 128_256)])
def test_megatrons_files_give_its_tokens_and_its_positions(tmp_path, dtype, vocabulary):
    indexed = import_quietly("megatron.core.datasets.indexed_dataset")
    stored = []
    for number in range(2):
        builder = indexed.IndexedDatasetBuilder(f"{tmp_path}/{number}_text_document.bin", dtype)
        for document in documents(number, vocabulary):
            builder.add_item(torch.from_numpy(document))
            builder.end_document()
        builder.finalize(f"{tmp_path}/{number}_text_document.idx")
        dataset = indexed.IndexedDataset(f"{tmp_path}/{number}_text_document")
        stored += [sequence.copy() for sequence in dataset[:]]  # its own are views of a map that it closes

    rows = list(Tokens(tmp_path / "*", LENGTH, separator=0, shuffle=False))
    assert torch.cat([row["input_ids"] for row in rows]).tolist() == np.concatenate(stored).tolist()
    starts = torch.cat([row["position_ids"] for row in rows]).eq(0).nonzero().flatten().tolist()
    document_starts = np.cumsum([0, *map(len, stored[:-1])]).tolist()
    assert set(starts) == {*document_starts, *range(0, 8000, LENGTH)}


@pytest.mark.parametrize(("token_size", "vocabulary"), [(2, 50_257), (4, 128_256)])
def test_datatroves_files_give_its_rows(tmp_path, token_size, vocabulary):
    writing = import_quietly("datatrove.pipeline.tokens.tokenizer")
    reading = import_quietly("datatrove.utils.dataset")
    expected = []
    for number in range(2):
        options = {"save_loss_metadata": True, "save_final_metadata": True, "token_size": token_size}
        file = writing.TokenizedFile(str(tmp_path), f"{number}.ds", tokenizer_name_or_path="gpt2", **options)
        for document in documents(number, vocabulary):
            file.write(document.tolist(), np.ones(len(document), bool))
        file.close()
        dataset = reading.DatatroveFileDataset(f"{tmp_path}/{number}.ds", LENGTH - 1, token_size)  # it adds one token
        expected += [dataset[row]["input_ids"].tolist() for row in range(len(dataset))]

    assert len(expected) == 8000 // LENGTH
    assert [row["input_ids"].tolist() for row in Tokens(tmp_path, LENGTH, shuffle=False)] == expected
