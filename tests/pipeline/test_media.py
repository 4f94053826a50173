"""decode("audio") and decode("pth")."""

import io
import os
import struct
import sys
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
import torch

from streammix import Collate, Limits, Loader, Mix, Shards, Stream
from streammix.errors import ConfigError, SampleError
from tests.support.shards import tar_bytes

RATE = 16_000
TONES = (0.4 * np.sin(np.arange(2 * RATE)[:, None] * [0.05, 0.2])).astype("f")
FORMATS = {"wav": {}, "flac": {}, "mp3": {}, "ogg": {}, "opus": {"format": "OGG", "subtype": "OPUS"}}


def recording(extension, frames=TONES, **options):
    soundfile.write(file := io.BytesIO(), frames, RATE, **({"format": extension} | FORMATS[extension] | options))
    return file.getvalue()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def decoded(field, data, *handlers, **options):
    [sample] = Stream([{field: data}], split=True).decode(*handlers, **options)
    return sample[field]


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("channels", [1, 2])
def test_audio_is_channels_by_frames_with_its_rate(extension, channels):
    sound, rate = decoded(f"mic.{extension}", recording(extension, TONES[:, :channels]), "audio")
    assert (sound.shape, sound.dtype, rate, type(rate)) == ((channels, len(TONES)), torch.float32, RATE, int)
    assert sound.is_contiguous()
    assert np.abs(sound.numpy() - TONES.T[:channels]).mean() < (1e-4 if extension in ("wav", "flac") else 0.02)


@pytest.mark.parametrize("extension", FORMATS)
def test_a_cut_recording_is_an_error_and_not_a_shorter_one(extension):
    data = recording(extension, np.random.default_rng(0).uniform(-0.5, 0.5, (6 * RATE, 1)))
    with pytest.raises(SampleError, match=r"cut off|no sound audio"):
        decoded(extension, data[: len(data) * 2 // 3], "audio")


def test_a_wav_that_was_written_to_a_pipe_is_read_whole():
    data = recording("wav")
    unknown = struct.pack("<I", 0xFFFFFFFF)
    piped = data[:4] + unknown + data[8:40] + unknown + data[44:]
    assert torch.equal(decoded("wav", piped, "audio")[0], decoded("wav", data, "audio")[0])


def test_recordings_are_padded_in_workers_from_a_mix_file_and_bad_ones_replaced(tmp_path):
    members = [(f"{n}.flac", recording("flac", TONES[: 100 * n, :1])) for n in (1, 2, 3)] + [("4.flac", b"junk")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    (tmp_path / "m.toml").write_text('[sources.a]\nurls = "a.tar"\ncount = 6\non_error = "skip"')
    stages = {"a": lambda source: source.decode("audio", threads=2).map_dict(flac=lambda pair: pair[0])}
    mix = Mix.from_file(tmp_path / "m.toml", stages, collate_fn=Collate(pad={"flac": 0}))
    with Loader(mix, num_workers=1) as loader:
        batch = next(iter(loader))
    assert batch["flac"].shape == (6, 1, 300)
    assert batch["flac_length"].tolist() == [100 * int(key) for key in batch["__key__"]]
    assert "no sound audio file" in loader.skips()[0].why


def test_what_expands_past_the_limit_is_refused(tmp_path):
    stored, deflated = zipfile.ZipFile(io.BytesIO(saved(torch.zeros(RATE)))), io.BytesIO()
    with zipfile.ZipFile(deflated, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in stored.namelist():
            archive.writestr(name, stored.read(name))
    for name, data in [("a.flac", recording("flac", np.zeros(RATE))), ("a.pth", deflated.getvalue())]:
        (tmp_path / "a.tar").write_bytes(tar_bytes([(name, data)]))
        with pytest.raises(SampleError, match="expands to over 1,000 bytes"):
            list(Shards(tmp_path / "a.tar", limits=Limits(expanded_bytes=1000)).decode("audio", "pth"))
        assert len(list(Shards(tmp_path / "a.tar").decode("audio", "pth"))) == 1


def test_without_soundfile_the_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ConfigError, match=r"streammix\[audio\]"):
        Stream([], split=True).decode("audio")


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


def test_the_hubs_audio_column_is_told_by_its_content(tmp_path):
    rows = [{"audio": {"bytes": recording(extension), "path": None}} for extension in FORMATS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    sounds = [row["audio"] for row in Shards(tmp_path / "a.parquet").decode("audio")]
    assert [(sound.shape, rate) for sound, rate in sounds] == [((2, len(TONES)), RATE)] * len(FORMATS)
