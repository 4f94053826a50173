"""Which frames a clip has, and what they look like."""

import bisect
import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from PIL import Image

from streammix import Limits, Shards, Stream
from streammix.errors import ConfigError, SampleError
from tests.support.shards import tar_bytes
from tests.support.sounds import recording
from tests.support.videos import (
    CODECS,
    CONTAINERS,
    HEIGHT,
    STEADY,
    UNSTEADY,
    WIDTH,
    encoded,
    numbers_in,
    picture,
    place_of_packet,
    still,
    untimed,
    video,
    with_packet_zeroed,
    write,
)

WHOLE = HEIGHT, WIDTH


def decoded(data, size=WHOLE, field="mp4", copies=1, **options):
    samples = [{"__key__": str(number), field: data} for number in range(copies)]
    return list(Stream(samples, split=True).decode_video(field, size, **{"frames": 4} | options))


def clip(data, size=WHOLE, **options):
    return decoded(data, size, **options)[0]["video"]


def at(seconds):
    return lambda sample: seconds


def on_screen(times, seconds):
    return [bisect.bisect_right(times, second * 30) - 1 for second in seconds]


def assert_frames_come_by_time(data, times, step=11, hidden=0):
    """From starts all over the video, some of which lie just before a keyframe."""
    length = Fraction(times[-1] + 1 - hidden, 30)
    starts = [Fraction(start, 30) for start in range(0, times[-1] - hidden - 8, step)]
    samples = [{"__key__": str(start), "mp4": data, "start": float(start)} for start in starts]
    source = Stream(samples, split=True).decode_video("mp4", WHOLE, frames=3, fps=8, start=lambda one: one["start"])
    for start, sample in zip(starts, source, strict=True):
        seconds = [start + Fraction(number, 8) + Fraction(hidden, 30) for number in range(3)]
        assert numbers_in(sample["video"]) == on_screen(times, seconds), start
    spread = [length * number / 3 + Fraction(hidden, 30) for number in range(3)]
    assert numbers_in(clip(data, frames=3)) == on_screen(times, spread)
    assert numbers_in(clip(data, frames=1, start=at(float(length) - 0.01))) == [len(times) - 1]


def fits(codec, container):
    if container == "webm":
        return codec in ("vp8", "vp9", "av1")
    return codec != "vp8" or "mkv" in container


QUICK = [
    *(("h264", container) for container in CONTAINERS if container != "webm"),
    *[
        ("h264 open", "mp4"),
        ("h264 refresh", "mkv"),
        ("hevc open", "mp4"),
        ("hevc open", "mkv"),
        ("vp9", "webm"),
        ("av1", "mp4"),
    ],
]


@pytest.mark.parametrize(("codec", "container"), QUICK)
def test_each_frame_is_the_one_on_screen_at_its_time(codec, container):
    assert_frames_come_by_time(video(codec, container, UNSTEADY, delay=47), UNSTEADY, step=29)


@pytest.mark.slow
@pytest.mark.parametrize("codec", CODECS)
def test_frames_come_by_time_in_every_container_at_any_rate_and_from_any_start(codec):
    for container in CONTAINERS:
        if fits(codec, container):
            assert_frames_come_by_time(video(codec, container), STEADY)
            assert_frames_come_by_time(video(codec, container, UNSTEADY, delay=47), UNSTEADY, step=7)


@pytest.mark.parametrize(
    ("codec", "muxer"),
    [("mpeg4", "avi"), ("mpeg4", "mp4"), ("h264", "mp4"), ("h264 open", "matroska"), ("hevc", "mp4")],
)
def test_b_frames_come_in_order_though_the_file_only_numbers_its_packets(codec, muxer):
    assert_frames_come_by_time(untimed(codec, muxer, STEADY[:40]), STEADY[:40])


def test_frames_that_an_avi_drops_are_pauses():
    assert_frames_come_by_time(untimed("mpeg4", "avi", UNSTEADY), UNSTEADY, step=47)


def test_an_avi_that_is_cut_or_has_lost_a_frame_is_an_error():
    data = untimed("mpeg4", "avi", STEADY[:40])
    start, size = place_of_packet(data, 20)
    assert "cut off" in failure(data[: start - 8], fps=30)
    assert "damaged" in failure(with_packet_zeroed(data, 20), start=at(0.8))
    assert "damaged" in failure(data[: start - 8] + bytes(8 + size) + data[start + size :], start=at(0.8))


def test_a_cover_that_a_copy_has_made_a_track_is_not_taken_for_the_video():
    with av.open(io.BytesIO(video())) as original, av.open(file := io.BytesIO(), "w", "matroska") as copy:
        cover = copy.add_stream("mjpeg", 1, width=WIDTH, height=HEIGHT, pix_fmt="yuvj420p")
        film = copy.add_stream_from_template(original.streams.video[0])
        copy.mux([*cover.encode(av.VideoFrame.from_ndarray(picture(7))), *cover.encode(None)])
        for packet in [packet for packet in original.demux() if packet.size]:
            packet.stream = film
            copy.mux(packet)
    assert numbers_in(clip(file.getvalue(), fps=1)) == [0, 30, 60, 90]


@pytest.mark.parametrize("container", ["mp4", "mkv", "mkv live"])
def test_a_longer_sound_track_does_not_lengthen_the_video(container):
    assert_frames_come_by_time(video(container=container, sound=6), STEADY, step=47)


def test_frames_that_an_edit_list_hides_are_never_shown():
    assert_frames_come_by_time(video(delay=-17), STEADY, step=47, hidden=17)


@pytest.mark.parametrize("codec", ["h264 open", "hevc open", "hevc layers"])
def test_frames_that_are_left_undecoded_change_no_pixel(codec):
    every_frame = clip(video(codec), frames=120, fps=30)
    assert numbers_in(every_frame) == list(STEADY)
    assert torch.equal(clip(video(codec), frames=16, fps=30 / 7, start=at(11 / 30)), every_frame[11::7])


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"fps": 2}, [0, 15, 30, 45]),
        ({"fps": 2, "start": "center"}, [30, 45, 60, 75]),
        ({"fps": 2, "start": at(torch.tensor(2.4))}, [72, 87, 102, 117]),
        ({"fps": 60}, [0, 0, 1, 1]),
        ({"fps": 0.8, "start": "random"}, [0, 37, 75, 112]),
        ({}, [0, 30, 60, 90]),
        ({"start": "center"}, [15, 45, 75, 105]),
        ({"start": at(2)}, [60, 75, 90, 105]),
    ],
)
def test_start_and_fps_place_the_clip(options, numbers):
    assert numbers_in(clip(video(), **options)) == numbers


@pytest.mark.parametrize(("fps", "step", "latest"), [(2, 15, 60), (None, 30, 30)])
def test_random_starts_cover_the_video_and_come_again(fps, step, latest):
    clips, again = (
        [numbers_in(one["video"]) for one in decoded(video(), copies=n, fps=fps, start="random")] for n in (16, 2)
    )
    starts = [numbers[0] for numbers in clips]
    assert clips == [[start + step * number for number in range(4)] for start in starts]
    assert min(starts) < latest / 4 and 3 * latest / 4 < max(starts) <= latest
    assert again == clips[:2]


def assert_close(frame, pixels, most=6):
    assert np.abs(frame.permute(1, 2, 0).numpy() - pixels.astype(int)).mean() < most


@pytest.mark.parametrize("turn", [(90,), (180,), (-90,), (0, True), (90, True), (-90, True), (0, False, True)])
def test_a_turned_or_mirrored_video_comes_upright_with_one_crop_for_the_clip(turn):
    degrees, mirrored, upside_down = (*turn, False, False)[:3]
    for sample in decoded(video(turn=turn), (48, 40), copies=3, crop="random", scale=(0.3, 1), flip=True, box="box"):
        height, width, top, left, rows, columns, flipped = sample["box"].tolist()
        for frame, number in zip(sample["video"], [0, 30, 60, 90], strict=True):
            upright = np.rot90(picture(number), degrees // 90)[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
            part = Image.fromarray(upright[top : top + rows, left : left + columns]).resize((40, 48), Image.BILINEAR)
            assert (height, width) == upright.shape[:2]
            assert_close(frame, np.asarray(part)[:, :: -1 if flipped else 1])


@pytest.mark.parametrize(("codec", "container"), [("h264", "mp4"), ("h264", "mkv"), ("hevc", "mp4 fragments")])
def test_wide_pixels_are_shown_wide(tmp_path, codec, container):
    data = write(tmp_path / "a", encoded(codec, STEADY[:8], pixel_shape=2), container).read_bytes()
    [sample] = decoded(data, 64, box="box")
    assert sample["box"].tolist() == [64, 192, 0, 64, 64, 64, 0]
    assert_close(sample["video"][3], picture(6)[:, 32:64].repeat(2, axis=1))


@pytest.mark.parametrize(
    ("width", "pix_fmt", "tags", "matrix"),
    [
        (96, "yuv420p", {}, "bt601"),
        (1280, "yuv420p", {}, "bt709"),
        (96, "yuv420p10le", {"colorspace": "bt709"}, "bt709"),
        (1280, "yuv444p", {"colorspace": "smpte170m"}, "bt601"),
        (96, "yuv420p", {"color_trc": "log100"}, "bt601"),
        (96, "yuv420p", {"color_range": "pc"}, "full range"),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(width, pix_fmt, tags, matrix):
    levels = {"bt601": (86, 103, 203), "bt709": (73, 111, 203), "full range": (81, 99, 213)}[matrix]  # of (200, 30, 30)
    frame = av.VideoFrame(width, 16, pix_fmt)
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, "u2" if "10" in pix_fmt else "u1")[:] = level * (4 if "10" in pix_fmt else 1)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, {"qp": "1"} | tags, width=width, height=16, pix_fmt=pix_fmt)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert_close(clip(file.getvalue(), 8)[0], np.array([200, 30, 30]), most=2)


@pytest.mark.parametrize(("codec", "muxer"), [("vp9", "webm"), ("h264", "mp4")])
def test_joined_videos_of_two_sizes_keep_one_crop(codec, muxer):
    parts = (
        encoded(codec, STEADY[:12]),
        encoded(codec, STEADY[:24], lambda n: picture(n + 12).repeat(2, 0).repeat(2, 1)),
    )
    with av.open(file := io.BytesIO(), "w", muxer) as joined:
        for number, part in enumerate(parts):
            with av.open(io.BytesIO(part)) as container:
                if not number:
                    stream = joined.add_stream_from_template(container.streams.video[0])
                packets = [packet for packet in container.demux() if packet.size]
                if settings := container.streams.video[0].codec_context.extradata:
                    side_data = PacketSideData(packet_sidedata_type_from_literal("new_extradata"), len(settings))
                    side_data.update(settings)
                    packets[0].set_sidedata(side_data)
                for place, packet in enumerate(packets, 12 * number - 2):
                    packet.pts, packet.dts = packet.pts + 400 * number, place * 100 // 3
                    packet.stream = stream
                    joined.mux(packet)
    assert numbers_in(clip(file.getvalue(), fps=5)) == [0, 6, 12, 18]
    assert numbers_in(clip(file.getvalue(), frames=2, fps=1)) == [0, 30]


@pytest.mark.parametrize(
    ("field", "value"), [("png", still(7)), ("file", {"bytes": still(7), "path": "a/b.png"})], ids=["", ""]
)
def test_a_still_image_is_a_clip_of_any_length_with_the_pixels_of_decode_image(field, value):
    [still] = Stream([{field: value}], split=True).decode_image(field, 20)
    assert torch.equal(clip(value, 20, field=field, fps=1, start="random"), still["image"].expand(4, -1, -1, -1))


def failure(data, **options):
    with pytest.raises(SampleError, match='on_error="skip" to decode_video') as raised:
        decoded(data, **options)
    assert decoded(data, on_error="skip", **options) == []
    return str(raised.value)


def test_an_image_is_no_still_if_it_moves_or_is_named_as_a_video():
    assert "animated gif" in failure(still(1, 2, format="GIF"), field="gif")
    assert "no kind that is read" in failure(still(1), field="mp4")
    assert "no kind that is read" in failure({"bytes": still(1), "path": "a.mp4"}, field="file")


@pytest.mark.parametrize("options", [{"fps": 0.75}, {"fps": 8, "start": at(3.7)}, {"start": at(4)}])
def test_a_video_that_is_too_short_is_an_error(options):
    assert "too short: it lasts 4.000 s" in failure(video(), **options)


@pytest.mark.parametrize("start", [-1, float("nan"), "1", None])
def test_a_start_that_is_no_time_is_an_error(start):
    assert "number of seconds" in failure(video(), start=at(start))


@pytest.mark.parametrize("extension", ["m4a", "webm"])
def test_a_file_without_a_picture_is_an_error(extension):
    assert "no picture" in failure(recording(extension))


@pytest.mark.parametrize("container", [name for name in CONTAINERS if name not in ("webm", "mkv live")])
def test_a_cut_file_is_an_error_even_if_the_clip_lies_before_the_cut(container):
    data = video(container=container)
    start, size = place_of_packet(data, 96)
    for cut in (0, 30, start - 20, start + size // 2):
        failure(data[:cut], fps=30)


def test_a_live_recording_that_is_cut_inside_a_frame_is_an_error():
    data = video(container="mkv live")
    assert "cut off" in failure(data[: place_of_packet(data, 96)[0] + 9])


@pytest.mark.parametrize("codec", ["h264", "hevc", "vp9", "av1"])
@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_damage_to_a_frame_that_the_clip_is_built_on_is_an_error(codec, container):
    data = with_packet_zeroed(video(codec, container), 48)
    assert "damaged" in failure(data, frames=1, start=at(57 / 30))
    assert numbers_in(clip(data, fps=10)) == [0, 3, 6, 9]


@pytest.mark.parametrize(("codec", "filler", "delay"), [("h264", 0xFF, 0), ("h264", 0xFF, -50), ("hevc", 0, 0)])
def test_a_spoilt_keyframe_is_an_error_though_the_decoder_hides_it(codec, filler, delay):
    data = bytearray(video(codec, delay=delay))
    start, size = place_of_packet(bytes(data), 0 if delay else 48)
    data[start + size - 30 : start + size - 5] = [filler] * 25
    assert "damaged" in failure(bytes(data), frames=1, start=at((57 + delay) / 30))


@pytest.mark.parametrize("number", [48, 56])
def test_a_frame_that_the_decoder_takes_for_other_data_is_an_error(number):
    data = bytearray(video())
    data[place_of_packet(bytes(data), number)[0] + 4] = 24  # a type of unit that has no meaning
    assert "damaged" in failure(bytes(data), frames=1, start=at(57 / 30))


def test_frames_that_matroska_passes_over_after_damage_are_not_taken_for_a_pause():
    data = bytearray(video("vp9", "webm"))
    start, _ = place_of_packet(bytes(data), 50)
    data[start - 8 : start] = bytes(8)
    assert "damaged" in failure(bytes(data), frames=1, start=at(55 / 30))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nfile://{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.mp4\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{path}</BaseURL></MPD>',
    ],
    ids=["hls", "concat", "dash"],
)
def test_a_file_that_refers_to_another_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_bytes(video())
    assert "no kind that is read (avi, mp4, mov, webm, mkv)" in failure(text.format(path=tmp_path / "a.mp4").encode())


def test_limits_bound_a_frames_pixels_and_a_clips_bytes(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.mp4", video())]))

    def shards(**limits):
        return Shards(tmp_path / "a.tar", limits=Limits(**limits))

    assert len(list(shards(image_pixels=96 * 64, expanded_bytes=768).decode_video("mp4", 8, frames=4))) == 1
    with pytest.raises(SampleError, match=r"96 x 64 pixels.*image_pixels"):
        list(shards(image_pixels=96 * 64 - 1).decode_video("mp4", 8, frames=4))
    with pytest.raises(ConfigError, match=r"768 bytes.*expanded_bytes"):
        shards(expanded_bytes=767).decode_video("mp4", 8, frames=4)
    with pytest.raises(ConfigError, match=r"768 bytes.*expanded_bytes"):
        list(shards(expanded_bytes=767).decode_video("mp4", lambda sample: 8, frames=4))


@pytest.mark.parametrize(
    "wrong",
    [
        {"frames": 0},
        {"fps": 0},
        {"fps": True},
        {"start": 2},
        {"start": "last"},
        {"size": None},
        {"size": 0},
        {"to": ""},
        {"box": "video"},
        {"field": "mp4 webm"},
        {"scale": (0.5, 1)},
        {"keep": 1},
        {"keep": True, "to": "mp4"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_at_once(wrong):
    with pytest.raises(ConfigError, match="decode_video"):
        Stream([], split=True).decode_video(**{"field": "mp4", "size": 8, "frames": 2} | wrong)


def test_keep_leaves_the_file_for_a_second_clip():
    source = Stream([{"mp4": video()}], split=True).decode_video("mp4", WHOLE, frames=2, keep=True)
    [sample] = source.decode_video("mp4", WHOLE, frames=2, fps=30, to="fast")
    assert (numbers_in(sample["video"]), numbers_in(sample["fast"]), "mp4" in sample) == ([0, 60], [0, 1], False)
    with pytest.raises(SampleError, match="has a field 'video' already"):
        list(source.decode_video("mp4", 8, frames=2))
