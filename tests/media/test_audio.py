"""decode("audio") gives all of a file's sound, or an error."""

import io
import os
import struct
import sys

import av
import numpy as np
import pytest
import soundfile
import torch

from streammix import Collate, Loader, Mix, Stream
from streammix.errors import ConfigError, SampleError
from streammix.media.audio import read_audio
from tests.support.shards import tar_bytes
from tests.support.sounds import KINDS, NOISE, RATE, TONES, by_ffmpeg, by_libsndfile, recording, without_length


def decoded(field, data):
    [sample] = Stream([{field: data}], split=True).decode("audio")
    return sample[field]


def samples_of(data):
    return read_audio(data, 10**9)[0]


@pytest.mark.parametrize("extension", KINDS)
@pytest.mark.parametrize("channels", [1, 2])
def test_audio_is_channels_by_frames_with_its_rate(extension, channels):
    sound, rate = decoded(f"mic.{extension}", recording(extension, channels))
    assert (len(sound), sound.dtype, rate, type(rate)) == (channels, torch.float32, RATE, int)
    assert sound.is_contiguous()
    delay = 1024 if extension == "aac" else 0  # a bare stream cannot tell of its encoder's delay
    padding = sound.shape[1] - delay - len(TONES)
    assert 0 <= padding <= (1024 if extension in ("aac", "m4a") else 0)
    assert np.abs(sound.numpy()[:, delay : delay + len(TONES)] - TONES.T[:channels]).mean() < 0.02


@pytest.mark.parametrize(
    ("format", "subtype", "channels"),
    [
        *(
            ("WAV", subtype, 2)
            for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
        ),
        *(("FLAC", subtype, 2) for subtype in ("PCM_S8", "PCM_16", "PCM_24")),
        ("AIFF", "PCM_S8", 1),
        ("WAVEX", "PCM_24", 6),
        ("WAV", "PCM_16", 19),
        ("FLAC", "PCM_16", 8),
        ("NIST", "ULAW", 2),
        ("IRCAM", "PCM_16", 1),
        ("VOC", "PCM_16", 1),
    ],
)
def test_lossless_values_are_libsndfiles(format, subtype, channels):
    data = by_libsndfile(format, np.random.default_rng(0).uniform(-1, 1, (40_001, channels)), subtype)
    assert np.array_equal(samples_of(data), soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].T)


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_a_compressed_wav_is_read(subtype):
    sound = samples_of(by_libsndfile("WAV", TONES[:, :1], subtype, 8000))
    assert np.abs(sound[0, : len(TONES)] - TONES[:, 0]).mean() < 0.05


def test_eight_planar_channels_are_read():
    assert len(samples_of(by_ffmpeg("ipod", "aac", np.tile(TONES[:4000], 4)))) == 8


@pytest.mark.parametrize(("recorded", "rate"), [(8000, 8000), (24_000, 24_000), (48_000, 48_000)])
def test_opus_keeps_the_rate_that_it_was_recorded_at(recorded, rate):
    sound, found = read_audio(by_libsndfile("OGG", TONES, "OPUS", recorded), 10**9)
    assert (sound.shape, found) == (TONES.T.shape, rate)


def test_files_that_do_not_state_their_length_are_read_whole():
    wav, unknown = recording("wav"), struct.pack("<I", 0xFFFFFFFF)
    assert np.array_equal(samples_of(wav[:4] + unknown + wav[8:40] + unknown + wav[44:]), samples_of(wav))
    assert np.array_equal(samples_of(without_length(recording("flac"))), samples_of(recording("flac")))

    # Its first frames are large, so a length that is guessed from them is far too short.
    mp3 = by_libsndfile("MP3", np.concatenate([NOISE[:RATE], np.zeros((5 * RATE, 1))]))
    first_frame = next(av.open(io.BytesIO(mp3)).demux()).pos
    assert b"Xing" in mp3[:first_frame]
    assert 6 <= samples_of(mp3[first_frame:]).shape[1] / RATE < 6.2


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        *((format, codec, None) for format, codec in [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")]),
        *((format, "pcm_s16be", None) for format in ("au", "caf")),
        ("webm", "libopus", None),
        ("ogg", "libopus", None),
        ("ogg", "flac", None),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_what_ffmpeg_writes_to_a_pipe_is_read_whole(format, codec, options):
    assert 2 <= samples_of(by_ffmpeg(format, codec, piped=True, options=options)).shape[1] / RATE < 2.2


def id3(body):
    return b"ID3\3\0\0" + bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0)) + body


ID3_V1 = b"TAG" + b"a title".ljust(125, b"\0")
COVER = np.random.default_rng(0).bytes(200_000)  # parts of which look like frames
APE = b"APETAGEX" + struct.pack("<II", 2000, len(COVER) + 32) + bytes(16) + COVER + b"APETAGEX" + bytes(24)


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"", b""), (id3(COVER), b""), (id3(bytes(99)), ID3_V1), (b"", ID3_V1), (b"", APE + ID3_V1)],
    ids=["bare", "cover", "both tags", "last tag", "APE"],
)
def test_joined_mp3s_give_all_their_sound(before, after):
    one = before + recording("mp3") + after
    assert 0 <= samples_of(one).shape[1] - len(TONES) < 1152  # FFmpeg leaves the padding in before a long trailer
    assert 6 <= samples_of(one * 3).shape[1] / RATE < (6.1 if before or after else 6.4)


@pytest.mark.parametrize("extension", ["mp3", "flac", "ogg", "wav"])
@pytest.mark.parametrize("trailer", [ID3_V1, bytes(500)], ids=["tag", "zeros"])
def test_a_trailer_changes_nothing(extension, trailer):
    data = KINDS[extension](NOISE)
    assert np.array_equal(samples_of(data + trailer), samples_of(data))


@pytest.mark.parametrize("length", [1, 100, 1000, 5000, 16_001, 50_000])
def test_vorbis_keeps_its_last_samples_however_short(length):
    data = KINDS["ogg"](NOISE[:length])
    assert samples_of(data)[0] == pytest.approx(soundfile.read(io.BytesIO(data))[0], abs=1e-5)


@pytest.mark.parametrize("extension", ["ogg", "opus"])
def test_chained_ogg_gives_all_its_sound(extension):
    links = recording(extension), KINDS[extension](NOISE)
    assert np.array_equal(samples_of(b"".join(links)), np.concatenate([samples_of(link) for link in links], axis=1))


@pytest.mark.parametrize("extension", ["ogg", "mp3"])
def test_joined_files_that_differ_are_refused(extension):
    with pytest.raises(ValueError, match="change midway"):
        samples_of(recording(extension, 1) + recording(extension, 2))


@pytest.mark.parametrize("extension", [extension for extension in KINDS if extension != "aac"])
@pytest.mark.parametrize("share", [0.001, 0.66, 0.9])
def test_a_cut_recording_is_an_error_and_not_a_shorter_one(extension, share):
    data = KINDS[extension](NOISE)
    with pytest.raises(SampleError, match=r"cut off|damaged"):
        decoded(extension, data[: int(len(data) * share) // 2 * 2])


def test_other_cuts_are_errors_too():
    streamable = by_ffmpeg("mp4", "aac", NOISE, options={"movflags": "frag_keyframe+empty_moov"})
    for data in streamable, without_length(KINDS["flac"](NOISE)), KINDS["aac"](NOISE):
        with pytest.raises(ValueError, match="cut off or damaged"):
            samples_of(data[: len(data) * 2 // 3])
    with pytest.raises(ValueError, match="cut off or damaged"):  # its header says that it is empty
        samples_of(by_ffmpeg("wav", "pcm_s16le", piped=True, options={"rf64": "always"}))


@pytest.mark.parametrize("extension", ["ogg", "opus"])
def test_an_ogg_with_a_bad_or_missing_page_is_an_error(extension):
    data = KINDS[extension](NOISE)
    page = data.index(b"OggS\0", len(data) // 2)
    following = data.index(b"OggS\0", page + 1)
    for spoilt in (
        data[:page],
        data[:page] + data[following:],
        data[: page + 99].ljust(len(data), b"\0"),
        data[: page + 99] + bytes([data[page + 99] ^ 255]) + data[page + 100 :],
    ):
        with pytest.raises(ValueError, match=f"Ogg page at byte {page:,}"):
            samples_of(spoilt)


def test_a_hole_in_a_flac_or_mp3_is_an_error():
    flac = KINDS["flac"](NOISE)
    for data in flac, without_length(flac), KINDS["mp3"](NOISE), by_ffmpeg("mp3", "libmp3lame", NOISE, piped=True):
        middle = len(data) // 2
        with pytest.raises(ValueError, match="cut off or damaged"):
            samples_of(data[:middle] + b"\x55" * 2000 + data[middle + 2000 :])


def test_other_things_with_a_sounds_extension_are_left_as_bytes():
    video = by_ffmpeg("webm", "libopus", video=True)
    assert decoded("webm", video) == video
    assert decoded("amr", b"(w / want-01)") == b"(w / want-01)"


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(recording("wav"))
    os.mkfifo(tmp_path / "pipe.wav")  # opening it would block
    for name in "other.wav", "pipe.wav":
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path / name}\n#EXT-X-ENDLIST\n"
        for playlist in f"ffconcat version 1.0\nfile {name}\n", hls:
            with pytest.raises(SampleError, match="no kind that is read"):
                decoded("wav", playlist.encode())


def test_recordings_are_padded_in_workers_from_a_mix_file_and_bad_ones_replaced(tmp_path):
    members = [(f"{n}.flac", KINDS["flac"](TONES[: 100 * n, :1])) for n in (1, 2, 3)] + [("4.flac", b"junk")]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    (tmp_path / "m.toml").write_text('[sources.a]\nurls = "a.tar"\ncount = 6\non_error = "skip"')
    stages = {"a": lambda source: source.decode("audio", threads=2).map_dict(flac=lambda pair: pair[0])}
    mix = Mix.from_file(tmp_path / "m.toml", stages, collate_fn=Collate(pad={"flac": 0}))
    decoded("opus", recording("opus"))  # the worker inherits whatever this leaves behind
    with Loader(mix, num_workers=1) as loader:
        batch = next(iter(loader))
    assert batch["flac"].shape == (6, 1, 300)
    assert batch["flac_length"].tolist() == [100 * int(key) for key in batch["__key__"]]
    assert "no kind that is read" in loader.skips()[0].why


def test_without_pyav_the_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r"streammix\[audio\]"):
        Stream([], split=True).decode("audio")


@pytest.mark.parametrize("extension", ["wav", "rf64", "w64", "aiff", "au", "caf", "sph", "m4a"])
def test_joined_files_of_a_kind_with_one_header_are_refused(extension):
    with pytest.raises(ValueError, match="several files joined"):
        samples_of(recording(extension) * 2)


@pytest.mark.parametrize("tag", [b"", id3(bytes(99))], ids=["bare", "tagged"])
def test_a_cut_in_any_of_joined_mp3s_is_an_error(tag):
    whole = tag + KINDS["mp3"](NOISE)
    cut = whole[: len(whole) // 2]
    for data in whole + cut, cut + whole, whole + whole + cut:
        with pytest.raises(ValueError, match="cut off or damaged"):
            samples_of(data)
