"""The commands and mix files on Parquet and JSON Lines."""

import io
from pathlib import Path

import pytest
from PIL import Image

from streammix import Mix, Shards
from tests.support.shards import write_rows


def rows(count):
    return [{"text": f"row {n} " * 20, "ids": [n, 1], "score": n / 2} for n in range(count)]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json.gz"])
def test_index_check_plan_and_peek_take_rows(report, suffix):
    paths = write_rows("web", [rows(30), rows(10)], suffix)
    assert report("index", "web")["sources"]["web"]["samples"] == 40
    checked = report("check", *paths)["sources"]["web"]
    assert (checked["samples"], list(checked["fields"])) == (40, ["text", "ids", "score"])
    assert report("plan", "web:8", "--ranks", 1, "--workers", 0)["epoch_steps"] == 5
    assert report("peek", "web:8")["fields"]["web"]["text"]["example"].startswith("row ")


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_plan_estimates_rows_that_it_does_not_count(report, monkeypatch, suffix):
    monkeypatch.setattr("streammix.cli.plan.survey.COUNTED_FREELY", 0)
    write_rows("web", [rows(300)] * 3, suffix)
    source = report("plan", "web:8")["sources"]["web"]
    assert (source["estimated"], source["samples"]) == (True, pytest.approx(900, rel=0.1))


def test_a_mix_file_names_the_format_and_the_columns_and_check_holds_rows_to_them(report):
    [path] = write_rows("web", [[*rows(3), {"body": ""}]], ".jsonl")
    Path("web/a.txt").write_text(path.read_text() + "oops\n")
    table = 'urls = "web/*.txt"\nformat = "jsonl"\ncolumns = ["text"]\ncount = 3\non_error = "skip"'
    Path("m.toml").write_text(f"[sources.web]\n{table}")
    assert next(iter(Mix.from_file("m.toml"))).keys() == {"text", "__key__", "__url__", "__source__"}
    found = {
        one["kind"]: one["examples"][0] for one in report("check", "m.toml", status=1)["sources"]["web"]["findings"]
    }
    assert "a.txt has a bad line at byte" in found["damage"]
    assert "no column 'text', only ['body']" in found["missing-field"]


def test_check_and_peek_look_into_the_hubs_image_columns(run, report):
    Image.new("RGB", (6, 4)).save(file := io.BytesIO(), "png")
    for name, data in ("sound", file.getvalue()), ("cut", file.getvalue()[:40]):
        write_rows(name, [[{"image": {"bytes": data, "path": None}}]], ".parquet")
    assert "PNG 6 x 4" in run("peek", "sound:1", "--image", "batch.png").out
    assert report("check", "cut", status=1)["sources"]["cut"]["findings"][0]["kind"] == "undecodable"


def test_text_that_the_output_cannot_encode_is_escaped(run, monkeypatch):
    write_rows("web", [[{"text": "日本語"}]], ".jsonl")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert run("peek", "web:1").status == 0
    assert rb"\u65e5" in out.buffer.getvalue()


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".json.gz"])
def test_a_file_that_changed_since_it_was_indexed_is_counted_again(report, caplog, suffix):
    write_rows("web", [rows(30), rows(10)], suffix)
    report("index", "web")
    write_rows("web", [rows(30), rows(12)], suffix)
    assert "stale-index" in [one["kind"] for one in report("check", "web")["sources"]["web"]["findings"]]
    assert len({row["__key__"] for row in Shards("web", index=True)}) == 42
    assert f"001{suffix}, changed since the index" in caplog.text


def test_strict_check_fails_where_a_join_would_stop_training(report):
    def kinds(sidecar_rows, missing):
        write_rows("sidecars", [sidecar_rows], ".jsonl")
        join = f'{{ urls = "sidecars", on = "id", missing = "{missing}" }}'
        Path("m.toml").write_text(f'[sources.a]\nurls = "a"\ncount = 1\njoin = {join}')
        return [one["kind"] for one in report("check", "m.toml", "--strict", status=1)["sources"]["a"]["findings"]]

    write_rows("a", [[{"id": "09"}, {"id": "10"}]], ".jsonl")
    assert kinds([{"id": "other"}], "drop") == ["wrong-sidecar"]
    assert kinds([{"id": 9}, {"id": 10}], "drop") == ["wrong-sidecar"]
    assert kinds([{"id": "10", "score": 1}], "keep") == ["kept-unjoined"]
    assert kinds([{"id": "09"}, {"id": "10", "score": 1}], "raise") == ["uneven-fields"]


def test_strict_check_fails_where_a_column_of_images_has_a_null(report):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "png")
    write_rows("a", [[{"image": {"bytes": image.getvalue(), "path": "a.png"}}, {"image": None}]], ".parquet")
    [finding] = report("check", "a", "--strict", status=1)["sources"]["a"]["findings"]
    assert finding["examples"] == ["image has a file in 1 of 2 rows"]
