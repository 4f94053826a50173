"""From a decoded frame to the RGB pixels that a player shows: upright, square, cropped and resized."""

import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streammix.media.images.crops import UPRIGHT, Box, Orientation, Size, View

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.filter import Graph

_UNTAGGED = 2  # FFmpeg's number for a colour matrix that the file does not name
_HD = 720, 1280  # from this height or width on, untagged video is nearly always BT.709
_RGB_PLANES = 2, 0, 1  # FFmpeg's order is green, blue, red


class Display(NamedTuple):
    """How a player shows a video's frames."""

    size: Size  # upright, in square pixels
    orientation: Orientation


def display_of(stream: "VideoStream", frame: "VideoFrame") -> Display:
    pixel_shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
    orientation = _orientation_of(frame)
    stored = frame.height, max(1, round(frame.width * pixel_shape))
    return Display(orientation.turn(stored), orientation)


def _orientation_of(frame: "VideoFrame") -> Orientation:
    """The matrix takes a stored point (x, y) to (a * x + c * y, b * x + d * y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) + abs(c) > abs(a) + abs(d):
        return Orientation(transposed=True, upside_down=b < 0, mirrored=c < 0)
    return Orientation(upside_down=d < 0, mirrored=a < 0)


class Scaler:
    """Crops, resizes and converts in one step, so only the crop's pixels are touched."""

    def __init__(self, display: Display, view: View, size: Size) -> None:
        orientation = display.orientation
        self._whole = orientation.turn(display.size)
        self._box = orientation.stored_box(view.box, display.size)
        self._size = orientation.turn(size)
        self._orientation = orientation._replace(mirrored=orientation.mirrored != view.flipped)
        self._graphs: dict[tuple[object, ...], Graph] = {}

    def write(self, frame: "VideoFrame", target: np.ndarray) -> None:
        """`target` is [copies, RGB, height, width]."""
        kind = frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range
        if kind not in self._graphs:  # a recorded call changes its size midway
            self._graphs = {kind: self._graph_for(frame)}
        graph = self._graphs[kind]
        graph.vpush(frame)
        planes = graph.vpull().planes
        for channel, number in zip(target.swapaxes(0, 1), _RGB_PLANES, strict=True):
            plane = planes[number]
            stored = np.ndarray(self._size, np.uint8, memoryview(plane), strides=(plane.line_size, 1))
            channel[...] = self._upright(stored)

    def _upright(self, pixels: np.ndarray) -> np.ndarray:
        if self._orientation.transposed:
            pixels = pixels.T
        if self._orientation.upside_down:
            pixels = pixels[::-1]
        if self._orientation.mirrored:
            pixels = pixels[:, ::-1]
        return pixels

    def _graph_for(self, frame: "VideoFrame") -> "Graph":
        from av.filter import Graph

        top, left, height, width = self._box_in(frame)
        scale = f"w={self._size[1]}:h={self._size[0]}:flags=bilinear"
        if frame.colorspace == _UNTAGGED and (frame.height >= _HD[0] or frame.width >= _HD[1]):
            scale += ":in_color_matrix=bt709"
        graph = Graph()
        graph.threads = 1  # threads would hang a child that inherits them through fork
        source = graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            time_base="1/1",
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
        )
        graph.link_nodes(
            source,
            graph.add("crop", f"w={width}:h={height}:x={left}:y={top}:exact=1"),
            graph.add("setparams", "color_primaries=unknown:color_trc=unknown"),  # unused, yet some would be refused
            graph.add("scale", scale),
            graph.add("format", "gbrp"),
            graph.add("buffersink"),
        ).configure()
        return graph

    def _box_in(self, frame: "VideoFrame") -> Box:
        top, height = _stretched(self._box.top, self._box.height, frame.height, self._whole[0])
        left, width = _stretched(self._box.left, self._box.width, frame.width, self._whole[1])
        return Box(top, left, height, width)


def _stretched(start: int, length: int, stored: int, shown: int) -> tuple[int, int]:
    """A part of a side that is shown with `shown` pixels, in its `stored` pixels."""
    first = min(round(start * stored / shown), stored - 1)
    return first, max(1, round((start + length) * stored / shown) - first)
