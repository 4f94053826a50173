"""decode("pth"), arrays, and the Hub's columns of files."""

import gzip
import io
import os
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
import torch

from streammix import Limits, Shards, Stream
from streammix.errors import SampleError
from tests.support.pictures import IMAGE_KINDS, picture
from tests.support.shards import tar_bytes
from tests.support.sounds import KINDS, RATE, by_ffmpeg, by_libsndfile, recording, without_length


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def decoded(field, data, *handlers, **options):
    [sample] = Stream([{field: data}], split=True).decode(*handlers, **options)
    return sample[field]


def test_what_expands_past_the_limit_is_refused(tmp_path):
    stored = zipfile.ZipFile(io.BytesIO(saved(torch.zeros(RATE))))
    np.savez_compressed(arrays := io.BytesIO(), np.zeros(RATE))
    for name, data in [
        ("a.flac", by_libsndfile("FLAC", np.zeros(RATE))),
        ("a.flac", without_length(by_libsndfile("FLAC", np.zeros(RATE)))),
        ("a.pth", zipped({name: stored.read(name) for name in stored.namelist()})),
        ("a.npz", arrays.getvalue()),
    ]:
        (tmp_path / "a.tar").write_bytes(tar_bytes([(name, data)]))
        with pytest.raises(SampleError, match="expands to over 1,000 bytes"):
            list(Shards(tmp_path / "a.tar", limits=Limits(expanded_bytes=1000)).decode("audio", "pth"))
        assert len(list(Shards(tmp_path / "a.tar").decode("audio", "pth"))) == 1


@pytest.mark.parametrize("size", [0, 100_000, 300_000])
def test_a_gz_field_comes_whole_whether_or_not_it_is_measured_first(monkeypatch, size):
    monkeypatch.setattr("streammix.media.expansion._KEPT_UNMEASURED", 200_000)
    data = np.random.default_rng(0).bytes(size)
    assert decoded("bin.gz", gzip.compress(data[:99]) + gzip.compress(data[99:])) == data


@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_an_array_whose_header_claims_too_much_is_skipped(tmp_path, kind):
    np.save(good := io.BytesIO(), np.arange(3))
    np.lib.format.write_array_header_1_0(
        bad := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    )
    files = [file.getvalue() if kind == "npy" else zipped({"x.npy": file.getvalue()}) for file in (good, bad)]
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{key}.{kind}", file) for key, file in enumerate(files)]))
    assert [sample["__key__"] for sample in Shards(tmp_path, on_error="skip").decode()] == ["0"]
    with pytest.raises(SampleError, match="header claims 8,000,000,000,000,000 bytes"):
        list(Shards(tmp_path).decode())


@pytest.mark.parametrize("field", ["pth", "latent.pt"])
def test_tensors_are_decoded_only_when_asked(field):
    data = saved({"z": torch.arange(6.0).view(2, 3).bfloat16(), "scale": 0.5})
    assert decoded(field, data, "audio") == data
    value = decoded(field, data, "pth")
    assert (value["z"].tolist(), value["z"].dtype, value["scale"]) == ([[0, 1, 2], [3, 4, 5]], torch.bfloat16, 0.5)


def test_a_pth_runs_code_only_by_the_remedy(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(SampleError, match=r'allow_pickle=True\) without "pth"'):
        decoded("pth", saved([MakesFolder()]), "pth")
    assert not (tmp_path / "ran").exists()
    assert decoded("pth", saved([MakesFolder()]), allow_pickle=True) == [None]
    assert (tmp_path / "ran").exists()


def hub_rows(tmp_path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    return Shards(tmp_path / "a.parquet", shuffle=False)


@pytest.mark.parametrize("path", [None, "wrong.txt"])
def test_the_hubs_columns_are_told_by_their_content(tmp_path, path):
    sounds = [{"file": {"bytes": recording(extension), "path": path}} for extension in KINDS]
    assert [len(row["file"][0]) for row in hub_rows(tmp_path, sounds).decode("pil", "audio")] == [1] * len(KINDS)
    images = [{"file": {"bytes": picture(format=kind), "path": path}} for kind in IMAGE_KINDS]
    assert [row["file"].size for row in hub_rows(tmp_path, images).decode("audio", "pil")] == [(20, 12)] * len(images)


def test_a_list_of_files_is_decoded_by_the_stage_that_takes_them(tmp_path):
    image, sound = {"bytes": picture(), "path": None}, {"bytes": recording("flac"), "path": None}
    source = hub_rows(tmp_path, [{"images": [None, image], "turns": [[], [image]], "clips": [sound], "tags": ["a"]}])
    [row] = source.decode("pil").decode("audio")
    assert (row["images"][0], row["images"][1].size, row["turns"][1][0].size) == (None, (20, 12), (20, 12))
    assert (row["clips"][0][1], row["tags"]) == (RATE, ["a"])


def test_a_hub_file_of_another_kind_is_bytes_and_a_damaged_one_an_error(tmp_path):
    for data in b"%PDF-1.7", by_ffmpeg("mp4", "aac", video=True):
        [row] = hub_rows(tmp_path, [{"file": {"bytes": data, "path": None}}]).decode("pil", "audio")
        assert row["file"] == data
    for path in "a.jpg", "a.m4a":
        with pytest.raises(SampleError, match="in field 'file'"):
            list(hub_rows(tmp_path, [{"file": {"bytes": b"<html>", "path": path}}]).decode("pil", "audio"))
