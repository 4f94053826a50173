"""Tiny videos whose frames show their own numbers."""

import io
import os
from fractions import Fraction
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder would print its settings

BITS = 12
HEIGHT, WIDTH = 64, 96
GOP = 12

# By name, an encoder and its options. All have a keyframe every GOP frames.
_X265 = f"log-level=none:pools=none:frame-threads=1:keyint={GOP}:scenecut=0:bframes=3:b-adapt=0"
CODECS = {
    "h264": ("libx264", {"x264-params": f"keyint={GOP}:scenecut=0:bframes=3:b-adapt=0"}),
    "h264 open": ("libx264", {"x264-params": f"keyint={GOP}:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}),
    "h264 refresh": ("libx264", {"x264-params": f"keyint={GOP}:scenecut=0:bframes=0:intra-refresh=1"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": f"{_X265}:open-gop=0"}),
    "hevc open": ("libx265", {"preset": "ultrafast", "x265-params": f"{_X265}:open-gop=1"}),
    "hevc layers": ("libx265", {"preset": "ultrafast", "x265-params": f"{_X265}:temporal-layers=3"}),
    "mpeg4": ("mpeg4", {"g": str(GOP), "bf": "2", "qmax": "3"}),
    "vp8": ("libvpx", {"g": str(GOP), "cpu-used": "8"}),
    "vp9": ("libvpx-vp9", {"g": str(GOP), "cpu-used": "8"}),
    "av1": ("libsvtav1", {"g": str(GOP), "preset": "11", "svtav1-params": "lp=1"}),
}
# By name, a muxer and its options.
CONTAINERS = {
    "mp4": ("mp4", {}),
    "mp4 index first": ("mp4", {"movflags": "faststart"}),
    "mp4 fragments": ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    "mp4 later fragments": ("mp4", {"movflags": "frag_keyframe"}),
    "mp4 dash": ("mp4", {"movflags": "frag_keyframe+dash+global_sidx"}),
    "mkv": ("matroska", {"cluster_size_limit": "1"}),
    "mkv live": ("matroska", {"live": "1"}),
    "webm": ("webm", {}),
}


def picture(number):
    """[height, width, RGB]. Its upper half has a bar for each bit. Its lower half is red on the left and else blue."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[: HEIGHT // 2] = np.repeat(255 * (number >> np.arange(BITS) & 1), WIDTH // BITS)[:, None]
    pixels[HEIGHT // 2 :, : WIDTH // 2] = 200, 30, 30
    pixels[HEIGHT // 2 :, WIDTH // 2 :] = 30, 30, 200
    return pixels


def still(*numbers, format="PNG"):
    first, *others = (Image.fromarray(picture(number)) for number in numbers)
    first.save(file := io.BytesIO(), format, save_all=bool(others), append_images=others)
    return file.getvalue()


def numbers_in(clip):
    """What the frames of an uncropped, upright clip show."""
    frames = np.asarray(clip)
    height, width = frames.shape[2:]
    bars = frames[:, 1, height // 4, ((np.arange(BITS) + 0.5) * width / BITS).astype(int)]
    assert ((bars < 90) | (bars > 165)).all(), bars
    return ((bars > 128) @ (1 << np.arange(BITS))).tolist()


@cache
def encoded(codec, times, pixels=picture, pixel_shape=1, pix_fmt="yuv420p", **options):
    """A Matroska file, in which frame n comes at `times[n]` 30ths of a second. The last stays for one of those."""
    encoder, defaults = CODECS[codec]
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream(encoder, 30, options=defaults | options)
        stream.height, stream.width = pixels(0).shape[:2]
        stream.pix_fmt = pix_fmt
        stream.codec_context.thread_count = 1
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)
        reformatter = av.video.reformatter.VideoReformatter()
        for number, time in enumerate(times):
            frame = reformatter.reformat(av.VideoFrame.from_ndarray(pixels(number)), format=pix_fmt, threads=1)
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def write(path, source, container="mp4", *, delay=0, turn=None, sound=0, frame_bytes=0):
    """Copy the packets of what `encoded` gave into a file.

    Args:
        delay: 30ths of a second that are added to all times. If negative, an mp4's edit list hides the first frames.
        turn: the arguments of `set_display_rotation`.
        sound: the seconds of a silent track.
        frame_bytes: H.264's packets are padded by so much, which costs no encoding.
    """
    muxer, options = CONTAINERS[container]
    with av.open(io.BytesIO(source)) as original, av.open(str(path), "w", muxer, container_options=options) as copy:
        stream = copy.add_stream_from_template(original.streams.video[0], opaque=True)
        if turn:
            stream.set_display_rotation(*turn)
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "f"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            track = copy.add_stream("aac", 8000, layout="mono")
            copy.mux([*track.encode(silence), *track.encode(None)])
        packets = [packet for packet in original.demux() if packet.size]
        times = [round(packet.pts * packet.time_base * 30) + delay for packet in packets]
        lag = 2 * (times != sorted(times))
        decoding_times = [*range(min(times) - lag, min(times)), *sorted(times)]
        filler = (frame_bytes + 2).to_bytes(4) + b"\x0c" + b"\xff" * frame_bytes + b"\x80" if frame_bytes else b""
        for packet, time, decoding_time in zip(packets, times, decoding_times, strict=False):
            moved = av.Packet(bytes(packet) + filler)
            moved.pts, moved.dts, moved.duration, moved.time_base = time, decoding_time, 1, Fraction(1, 30)
            moved.is_keyframe, moved.stream = packet.is_keyframe, stream
            copy.mux(moved)
    return path


STEADY = tuple(range(120))
UNSTEADY = tuple(np.cumsum([0] + [1, 1, 5, 2, 1, 9, 1] * 8).tolist())


@cache
def video(codec="h264", container="mp4", times=STEADY, **options):
    """A file's bytes. By default it has 30 frames a second for 4 s. The options are those of `write`."""
    with TemporaryDirectory() as folder:
        return write(Path(folder, "video"), encoded(codec, times), container, **options).read_bytes()


@cache
def untimed(codec, muxer, times):
    """A file whose packets take the `times` in the order of storage, as in an AVI or a copy of one."""
    with av.open(io.BytesIO(encoded(codec, times))) as original, av.open(file := io.BytesIO(), "w", muxer) as copy:
        stream = copy.add_stream_from_template(original.streams.video[0], opaque=True)
        stream.time_base = Fraction(1, 30)
        for packet, time in zip(original.demux(), times, strict=False):
            packet.time_base, packet.stream = Fraction(1, 30), stream
            packet.pts, packet.dts, packet.duration = time, time, 1
            copy.mux(packet)
    return file.getvalue()


def place_of_packet(data, number):
    """The first byte of the packet that holds this frame, and its size."""
    with av.open(io.BytesIO(data)) as container:
        packets = sorted((packet for packet in container.demux(video=0) if packet.size), key=lambda packet: packet.pts)
        return data.index(bytes(packets[number]), packets[number].pos), packets[number].size


def with_packet_zeroed(data, number):
    start, size = place_of_packet(data, number)
    return data[:start] + bytes(size) + data[start + size :]
