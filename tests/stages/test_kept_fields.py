"""Images and other fields that stay with their documents in packed rows."""

import json
from functools import partial

import numpy as np
import pytest

from streammix import Collate, Loader, Mix, Shards, Stream, Tokens, image_shape
from streammix.errors import SampleError
from tests.support.pictures import picture
from tests.support.runs import run_ranks, take


def only_row(samples, **options):
    [row] = Stream(samples, split=True).pack_tokens(len(samples), field="ids", whole=True, **options)
    return row


def test_a_row_has_one_list_of_its_documents_values_in_their_order():
    values = [[b"a", b"b"], None, b"c", [], (b"sound", 8000), np.zeros(0)]
    samples = [{"ids": [number], "media": value} for number, value in enumerate(values)] + [{"ids": [6]}]
    row = only_row(samples, keep=["media"])
    expected = {0: [b"a", b"b"], 2: [b"c"], 4: [(b"sound", 8000)]}
    assert row["media"] == [value for number in row["ids"].tolist() for value in expected.get(number, [])]


def test_a_choice_of_fields_is_kept_under_its_first_name():
    row = only_row([{"ids": [0], "jpg": 0}, {"ids": [1], "png": 1}], keep="jpg;png")
    assert row["jpg"] == row["ids"].tolist()


def test_a_misspelled_field_is_not_taken_for_an_absent_one():
    samples = [{"ids": [0], "images": [b"a"]}]
    with pytest.raises(SampleError, match="no field 'image' to keep, but has 'images'"):
        only_row(samples, keep=["image"])
    assert only_row(samples, keep=["image", "images"])["image"] == []


def test_a_document_that_exceeds_a_row_is_an_error_that_can_be_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"ids": [size] * size, "n": size}) + "\n" for size in (3, 4)))

    def rows(**options):
        source = Shards(tmp_path, **options).pack_tokens(4, field="ids", separator=9, whole=True, keep="n")
        return [row["n"] for row in source]

    with pytest.raises(SampleError, match="5 tokens for a row of 4"):
        rows()
    assert rows(on_error="skip") == [[3]]


def test_a_damaged_image_s_error_names_its_file_and_all_the_documents_of_its_row():
    files = [{"bytes": picture((0, 0, 0)), "path": f"{number}.png"} for number in range(3)]
    files[1]["bytes"] = b"no image"
    samples = [{"__key__": f"k{number}", "ids": [0], "images": [file]} for number, file in enumerate(files)]
    rows = Stream(samples, split=True).pack_tokens(3, field="ids", whole=True, keep="images")
    message = r"the row that joins sample k\d with k\d, k\d in field 'images\[\d\]', file '1.png'"
    with pytest.raises(SampleError, match=message):
        list(rows.decode_image("images"))


def large_images(made):
    def chat(sample):
        made.append(sample["n"])
        return {"ids": [sample["n"]] * (1 + sample["n"] % 7), "image": bytes(10_000)}

    chats = Stream([{"n": n} for n in range(2000)], split=True).map(chat)
    return chats.pack_tokens(20, field="ids", whole=True, keep="image")


@pytest.mark.parametrize(("buffer", "fewest", "most"), [("100kB", 15, 30), ("1MB", 40, 60), ("100MB", 140, 180)])
def test_kept_bytes_count_in_the_pool_s_budget(buffer, fewest, most):
    made = []
    with Loader(Mix([large_images(made)], [1], steps_per_epoch=30, buffer=buffer, collate_fn=list)) as loader:
        served = 0
        waiting = []
        for [row] in loader:
            served += len(row["image"])
            waiting.append(len(made) - served)
    assert fewest <= max(waiting) <= most


def test_a_pool_that_its_budget_limits_resumes_with_the_same_rows():
    mix = partial(Mix, [large_images([])], [2], steps_per_epoch=99, buffer="600kB")
    expected, _ = run_ranks(mix, 1, 12)
    resumed, states = [], None
    for _ in range(6):
        batches, states = run_ranks(mix, 1, 2, state=states)
        resumed += batches
    assert [batch["ids"].tolist() for batch in resumed] == [batch["ids"].tolist() for batch in expected]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_rows_with_images_share_a_batch_with_rows_of_text_and_of_token_files(tmp_path, workers):
    def chat(sample):
        images = [picture((sample["n"], 0, 0), (4 + sample["n"] % 3, 2))] * (sample["n"] % 3)
        return {"input_ids": [sample["n"]] * sum(image_shape(image)[1] for image in images) + [0], "images": images}

    chats = Stream([{"n": n} for n in range(1, 99)], split=True).map(chat)
    np.arange(16 * 400 + 1, dtype=np.uint16).tofile(tmp_path / "a.bin")
    pack = {"length": 16, "field": "input_ids", "targets": "targets"}
    sources = {
        "chats": chats.pack_tokens(**pack, whole=True, keep="images").decode_image("images", to="images"),
        "text": chats.pack_tokens(**pack),
        "tokens": Tokens(tmp_path / "a.bin", 16, dtype="uint16", separator=7, targets="targets"),
    }
    mix = Mix(sources, [3, 1, 1], steps_per_epoch=4, collate_fn=Collate(cu_seqlens=True, lists="images"))
    for batch in take(Loader(mix, num_workers=workers), 4):
        assert (batch["targets"].shape, batch["cu_seqlens"][-1], batch["images"][3:]) == ((5, 16), 80, [[], []])
        for ids, images in zip(batch["input_ids"][:3], batch["images"][:3], strict=True):
            assert [red for image in images for red in image[0, 0].tolist()] == ids[ids > 0].tolist()


def test_a_mix_file_keeps_images_and_decodes_them_after_the_pool(tmp_path):
    import pyarrow.parquet

    rows = [{"ids": [n] * 3, "images": [{"bytes": picture((n, 0, 0)), "path": None}] * (n % 2)} for n in range(1, 9)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "mix.toml").write_text("""
        steps_per_epoch = 1
        [sources.chats]
        urls = "a.parquet"
        count = 4
        pack_tokens = { length = 6, field = "ids", whole = true, targets = "targets", keep = ["images"] }
        decode_image = { field = "images", multiple = 4 }
    """)
    [batch] = Mix.from_file(tmp_path / "mix.toml")
    reds = [[int(image[0, 0, 0]) for image in images] for images in batch["image"]]
    assert reds == [[n for n in ids if n % 2] for ids in batch["ids"][:, ::3].tolist()]
    assert (batch["targets"][:, 2::3] == -100).all()
