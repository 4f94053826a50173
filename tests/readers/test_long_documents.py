"""A few books among short pages: lanes get equal tokens, and each makes a book's tokens only once in a window."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from streammix import Loader, Mix, Shards
from streammix.order.permutations import block_order, places_in_block_order
from tests.support.bucket import Bucket
from tests.support.shards import sparse_tar, tar_bytes, write_rows

FIRST = 1_000_000  # so that all tokens have as many digits


def write_documents(folder, suffix, lengths):
    edges = FIRST + np.cumsum([0, *lengths])
    documents = [np.arange(start, stop) for start, stop in pairwise(edges)]
    if suffix == ".tar":
        members = [
            (f"{n}.{field}", data)
            for n, ids in enumerate(documents)
            for field, data in [("a", b""), ("bin", ids.tobytes())]
        ]
        (folder / "0.tar").write_bytes(tar_bytes(members))
    else:
        options = {"row_group_size": 50} if suffix == ".parquet" else {}
        write_rows(folder, [[{"ids": ids.tolist()} for ids in documents]], suffix, **options)


def tokens_by_rank(source, ranks, **options):
    for rank in range(ranks):
        with Loader(Mix([source], [4], rank=rank, world_size=ranks, **options)) as loader:
            yield np.concatenate([batch["ids"][batch["document_ids"] >= 0].numpy() for batch in loader]) - FIRST


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", pytest.param(".parquet", marks=pytest.mark.slow)])
def test_a_passs_worth_of_rows_shows_nearly_all_tokens(tmp_path, suffix):
    rng = random.Random(0)
    lengths = [20_000 if rng.random() < 0.004 else 20 for _ in range(1200)]
    write_documents(tmp_path, suffix, lengths)
    source = Shards(tmp_path).pack_tokens(256, field="ids")
    served = np.concatenate(list(tokens_by_rank(source, 4, steps_per_epoch=sum(lengths) // (256 * 4 * 4))))
    assert len(set(served.tolist())) > 0.95 * sum(lengths)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("suffix", [".jsonl", ".tar"])
@pytest.mark.parametrize(("ranks", "buffer"), [(1, "256MB"), (3, "256MB"), (2, "300kB")])
def test_a_lane_takes_its_part_of_a_book_as_one_piece(tmp_path, suffix, index, ranks, buffer):
    lengths = [20] * 100 + [50_000, 30_000] + [20] * 100
    write_documents(tmp_path, suffix, lengths)
    calls = Counter()

    def tokenize(sample):
        ids = sample["ids"] if "ids" in sample else np.frombuffer(sample["bin"], np.int64)
        calls[len(ids)] += 1
        return {"ids": ids}

    source = Shards(tmp_path, index=index).map(tokenize).pack_tokens(512, field="ids")
    served = np.concatenate(list(tokens_by_rank(source, ranks, until="once", pad=False, buffer=buffer)))
    assert sorted(served.tolist()) == list(range(sum(lengths)))
    if buffer == "256MB":  # a lane's share is one window
        assert max(calls[50_000], calls[30_000]) <= ranks


@pytest.mark.slow
def test_uncounted_videos_are_not_fetched_again_for_each_block_of_them(tmp_path):
    sparse_tar(tmp_path / "0.tar", [(f"{n}.mp4", 30_000_000) for n in range(4)])
    with Bucket(tmp_path) as bucket:
        frames = Shards(f"{bucket.url}/0.tar", index=False).flat_map(
            lambda one: [(one["__key__"], n) for n in range(8)]
        )
        mix = Mix([frames], [4], until="once", pad=False, collate_fn=list)
        bucket.reset()
        assert len({frame for batch in mix for frame in batch}) == 32
        assert bucket.bytes_sent < 4 * 120_000_000


@pytest.mark.parametrize(("size", "block"), [(10, 3), (2, 3), (9, 1), (30_001, 1), (30_001, 7)])
def test_the_places_of_a_books_blocks_are_those_of_the_pass(size, block):
    places = places_in_block_order(1, size, size, block, seed=5)
    assert block_order(0, size, size, block, seed=5)[places].tolist() == list(range(1, size))
