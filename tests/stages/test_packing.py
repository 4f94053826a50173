"""Aligned fields, whole documents, and fair shares of long ones."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from streammix import Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError
from tests.support.runs import run_ranks, take
from tests.support.shards import tar_bytes, write_rows


def chats(sizes):
    """Tokens count up from 1 through all documents, and a label is its token's negative."""
    documents = np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])
    samples = [{"__key__": f"k{number}", "ids": ids, "labels": -ids} for number, ids in enumerate(documents)]
    return Stream(samples, split=True)


@pytest.mark.slow
def test_whole_documents_fill_the_rows_and_keep_their_labels():
    sizes = np.random.default_rng(0).lognormal(5.35, 0.6, 3000).astype(int).clip(1, 2048)
    source = chats(sizes).pack_tokens(2048, field="ids", also={"labels": -100}, whole=True, pad_token=-7)
    with Loader(Mix([source], [8], until="once", pad=False)) as loader:
        batches, stats = list(loader), loader.stats()
    ids, labels, documents, positions = (
        torch.cat([batch[field] for batch in batches]) for field in ("ids", "labels", "document_ids", "position_ids")
    )
    real = documents >= 0
    assert real.float().mean() >= 0.97
    assert sorted(ids[real].tolist()) == list(range(1, sizes.sum() + 1))
    assert (labels[real] == -ids[real]).all()
    assert (set(ids[~real].tolist()), set(labels[~real].tolist())) == ({-7}, {-100})
    assert (positions[real] == 0).sum() == len(sizes)  # none was split
    assert stats["0/length"] == sizes.sum()


def test_a_document_longer_than_a_row_is_split_and_loses_no_token():
    rows = [row["ids"].tolist() for row in chats([3, 21, 4]).pack_tokens(8, field="ids", whole=True)]
    assert sorted(token for row in rows for token in row if token) == list(range(1, 29))
    assert list(range(4, 12)) in rows


def test_the_separator_gets_each_field_s_filler():
    source = chats([2, 2]).map(lambda one: one | {"weight": [0.5, 2]})
    [row] = source.pack_tokens(6, field="ids", separator=9, also={"labels": -100, "weight": 0.0})
    assert row["ids"].tolist() == [1, 2, 9, 3, 4, 9]
    assert row["labels"].tolist() == [-1, -2, -100, -3, -4, -100]
    assert row["weight"].tolist() == [0.5, 2, 0, 0.5, 2, 0]


@pytest.mark.parametrize("whole", [False, True])
def test_aligned_fields_of_different_lengths_name_the_sample_and_obey_on_error(tmp_path, whole):
    rows = [{"ids": [number] * 4, "labels": [1] * (1 if number == 3 else 4)} for number in range(200)]
    write_rows(tmp_path, [rows], ".parquet")

    def loader(on_error):
        source = Shards(tmp_path, on_error=on_error).pack_tokens(8, field="ids", also={"labels": 0}, whole=whole)
        return Loader(Mix([source], [100], steps_per_epoch=1))

    with pytest.raises(SampleError, match="'labels' has 1 entries, but 'ids' has 4") as caught:
        take(loader("raise"), 1)
    assert caught.value.key == "000.parquet:3"
    [batch] = take(skipping := loader("skip"), 1)
    assert set(batch["ids"].flatten().tolist()) == set(range(200)) - {3}
    assert skipping.skips()[0].key == "000.parquet:3"


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("separator", [None, 999])
def test_a_target_is_the_document_s_next_token_also_in_the_next_row(whole, separator):
    sizes = [3, 21, 1, 8, 4]
    source = chats(sizes).pack_tokens(8, field="ids", targets="next", separator=separator, whole=whole)
    [batch] = Mix([source], [20], until="once", pad=False)
    expected = {token: token + 1 for token in range(1, sum(sizes))} | {0: -100, 999: -100}
    expected |= dict.fromkeys(np.cumsum(sizes).tolist(), separator or -100)
    assert batch["next"].tolist() == [[expected[token] for token in row] for row in batch["ids"].tolist()]


def test_targets_that_name_an_aligned_field_shift_it():
    source = chats([5, 2]).pack_tokens(4, field="ids", also={"labels": 0}, targets="labels")
    [batch] = Mix([source], [2], until="once", pad=False)
    assert batch["labels"].tolist() == [[-2, -3, -4, -5], [-100, -7, -100, -100]]


def test_targets_do_not_replace_the_samples_own_labels():
    with pytest.raises(SampleError, match="'labels' of its own"):
        list(chats([4]).pack_tokens(4, field="ids", targets="labels"))


def test_a_bad_document_that_was_read_ahead_fails_only_its_own_batch(tmp_path):
    write_rows(tmp_path, [[{"ids": [0.5] if number == 50 else [number] * 2} for number in range(99)]], ".jsonl")
    rows = Shards(tmp_path, shuffle=False).pack_tokens(10, field="ids")
    with Loader(Mix([rows], [1], steps_per_epoch=20, buffer="1MB")) as loader:
        assert take(loader, 10)[-1]["ids"][0, -1] == 49
        with pytest.raises(SampleError, match="integers"):
            take(loader, 1)


@pytest.mark.parametrize("whole", [False, True])
def test_a_generator_may_refill_the_list_that_it_yielded(tmp_path, whole):
    def pairs(sample):
        ids = []
        for start in range(0, 40, 2):
            ids[:] = start, start + 1
            yield {"ids": ids}

    write_rows(tmp_path, [[{"text": ""}]], ".jsonl")
    rows = Shards(tmp_path).flat_map(pairs).pack_tokens(8, field="ids", whole=whole)
    [batch] = Mix([rows], [5], until="once", pad=False)
    assert sorted(batch["ids"].flatten().tolist()) == list(range(40))


def test_an_aligned_field_may_have_leading_axes():
    source = chats([3, 2]).map(lambda one: one | {"rope": np.stack([one["ids"], -one["ids"]])})
    [batch] = Mix([source.pack_tokens(5, field="ids", also={"rope": 0}, separator=9)], [2], until="once", pad=False)
    assert batch["rope"].tolist() == [[[1, 2, 3, 0, 4], [-1, -2, -3, 0, -4]], [[5, 0, 0, 0, 0], [-5, 0, 0, 0, 0]]]


def test_unlike_leading_axes_name_both_samples():
    source = chats([3, 2]).map(lambda one: one | {"rope": [one["ids"]] * len(one["ids"])})
    with pytest.raises(SampleError, match=r"\(3, 3\) in sample k0 and \(2, 2\) in sample k1"):
        list(source.pack_tokens(5, field="ids", also={"rope": 0}))


@pytest.mark.parametrize(
    "options",
    [
        {"also": ["labels"]},
        {"also": {"ids": 0}},
        {"also": {"labels": None}},
        {"whole": 1},
        {"pad_token": 0.5},
        {"targets": True},
        {"targets": "ids"},
        {"targets": "weights", "also": {"weights": 0.0}},
        {"keep": ["images"]},
        {"keep": [3], "whole": True},
        {"keep": ["labels"], "also": {"labels": 0}, "whole": True},
    ],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        chats([1]).pack_tokens(4, field="ids", **options)


def library(folder, sizes, format, index):
    """Books of these sizes, whose tokens are all different and all take as many bytes."""
    books = np.split(np.arange(10**6, 10**6 + sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    if format == ".tar":
        members = []
        for number, book in enumerate(books):
            np.save(file := io.BytesIO(), book)
            members += [(f"{number}.cls", b"1")] * (number % 3 == 0) + [(f"{number}.npy", file.getvalue())]
        (folder / "0.tar").write_bytes(tar_bytes(members))
    else:
        write_rows(folder, [[{"npy": book.tolist()} for book in books]], format, row_group_size=5)
    return Shards(folder, index=index).decode().pack_tokens(64, field="npy")


LIBRARIES = [(".tar", True), (".tar", False), (".jsonl", False), (".jsonl.gz", True), (".parquet", True)]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "index"), LIBRARIES[:2])
def test_40_books_give_128_ranks_128_different_rows_a_step(tmp_path, format, index):
    books = library(tmp_path, [20_000] * 40, format, index)
    batches, _ = run_ranks(lambda **ranks: Mix([books], [1], steps_per_epoch=3, **ranks), 128, 3)
    tokens = torch.cat([batch["npy"] for batch in batches]).flatten()
    assert len(tokens.unique()) == len(tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "index"), LIBRARIES)
def test_few_uneven_books_are_nearly_all_seen_after_a_pass_s_worth_of_rows(tmp_path, format, index):
    sizes = np.random.default_rng(1).lognormal(9.3, 1, 24).astype(int)
    books, ranks = library(tmp_path, sizes, format, index), 8
    count = -(-int(sizes.sum()) // (64 * ranks))
    batches, _ = run_ranks(lambda **where: Mix([books], [count], steps_per_epoch=1, **where), ranks, 1)
    assert len(torch.cat([batch["npy"] for batch in batches]).unique()) >= 0.97 * sizes.sum()


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([1, 300, 900, 9000]), min_size=1, max_size=9),
    st.sampled_from(LIBRARIES),
    st.integers(2, 9),
)
def test_ranks_that_share_books_serve_each_token_once(tmp_path_factory, sizes, kind, ranks):
    books = library(tmp_path_factory.mktemp("books"), sizes, *kind)
    mixes = [Mix([books], [50], until="once", pad=False, rank=rank, world_size=ranks) for rank in range(ranks)]
    served = torch.cat([batch["npy"][batch["document_ids"] >= 0] for mix in mixes for batch in mix])
    assert sorted(served.tolist()) == list(range(10**6, 10**6 + sum(sizes)))
