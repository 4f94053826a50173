"""`check` decodes every frame of a video, and `peek` draws a clip's frames."""

from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from tests.support.shards import tar_bytes
from tests.support.sounds import recording
from tests.support.videos import numbers_in, video, with_packet_zeroed

SPOILT = {
    "cut": ("mp4", lambda: video(container="mp4 index first")[:-100]),
    "damaged near its end": ("mp4", lambda: with_packet_zeroed(video(), 110)),
    "without a picture": ("mp4", lambda: recording("m4a")),
    "a web page": ("webm", lambda: b"<html>"),
}


def test_check_passes_sound_videos(report):
    files = {
        "mp4": video("hevc open"),
        "mov": video(delay=-17),
        "mkv": video("av1", "mkv"),
        "webm": video("vp9", "webm"),
    }
    Path("a.tar").write_bytes(tar_bytes([(f"a.{field}", data) for field, data in files.items()]))
    report("check", "--strict", "a.tar")


@pytest.mark.parametrize("name", SPOILT)
def test_check_finds_a_video_that_is(report, name):
    field, make = SPOILT[name]
    Path("a.tar").write_bytes(tar_bytes([(f"a.{field}", make())]))
    assert "ValueError" in str(report("check", "a.tar", status=1))
    report("check", "--no-decode", "a.tar")


def test_check_decodes_a_hub_column_of_videos(report):
    files = [{"bytes": data, "path": "a.mp4"} for data in (video(), with_packet_zeroed(video(), 110))]
    pyarrow.parquet.write_table(pyarrow.table({"video": files}), "a.parquet")
    assert str(report("check", "a.parquet", status=1)).count("ValueError") == 1


@pytest.mark.parametrize(
    ("stage", "example", "numbers"),
    [
        ("", "h264 96 x 64, 4.0 s", [int(7.5 * n) for n in range(16)]),
        ('lazy = "mp4"', "h264 96 x 64, 4.0 s", [int(7.5 * n) for n in range(16)]),
        ('decode_video = {field = "mp4", size = [64, 96], frames = 16, fps = 10}', "[16, 3, 64, 96]", range(0, 48, 3)),
    ],
)
def test_peek_draws_the_frames_of_a_clip(run, stage, example, numbers):
    Path("a.tar").write_bytes(tar_bytes([("a.mp4", video())]))
    Path("m.toml").write_text(f'[sources.a]\nurls = "a.tar"\ncount = 1\n{stage}')
    ran = run("peek", "m.toml", "--image", "sheet.png")
    assert ran.status == 0 and example in ran.out

    sheet = np.asarray(Image.open("sheet.png"))
    top, left = np.argwhere((sheet == 0xEE).all(axis=2))[0]  # the corner of the tile
    grid = sheet[top + 32 : top + 160, left : left + 192]
    frames = grid.reshape(4, 32, 4, 48, 3).transpose(0, 2, 4, 1, 3).reshape(16, 3, 32, 48)[..., :31, :47]
    assert numbers_in(frames) == list(numbers)
