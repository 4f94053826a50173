"""The function behind the `decode_video` stage."""

import math
from collections.abc import Callable, Mapping
from os.path import splitext
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.fields import field_in
from streammix.media.batch_allocator import empty_image
from streammix.media.containers import has_pyav
from streammix.media.files import open_file
from streammix.media.images.crops import Size, View
from streammix.media.images.framing import Framing, Sides
from streammix.media.output_fields import OutputFields
from streammix.media.video.frames import frames_at
from streammix.media.video.reading import VideoFile
from streammix.media.video.scaling import Scaler, display_of
from streammix.media.video.stills import open_still
from streammix.media.video.timing import Timing
from streammix.media.video.track import open_track
from streammix.settings import Limits


class DecodeVideo:
    """Replaces a sample's video file with a uint8 tensor [frames, 3, height, width]. Threads may share it."""

    def __init__(
        self,
        field: str,
        size: Sides | Callable[[Any], Sides],
        timing: Timing,
        *,
        to: str,
        box: str | None,
        keep: bool,
        limits: Limits,
        **cropping: Any,
    ) -> None:
        if size is None:
            raise ConfigError("decode_video's size must be a side or (height, width) in pixels, but is None.")
        self._output = OutputFields.of("decode_video", field, to, box, keep, example="mp4;webm")
        if not has_pyav():
            raise ConfigError('decode_video needs PyAV. Install streammix with the extra "video".')
        self._field = field
        self._timing = timing
        self._framing = Framing("decode_video", size, most_pixels=limits.image_pixels, **cropping)
        self._limits = limits
        self.is_random = timing.is_random or self._framing.is_random
        if not callable(size):
            self._shape_for({})  # it refuses clips that are too large now, and not at the first sample

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        field = field_in(sample, self._field)
        self._output.check_are_free(sample, field)
        clip = empty_image(self._output.to, self._shape_for(sample))
        size = clip.shape[2], clip.shape[3]

        with open_file(sample[field], field) as opened:
            file = VideoFile(opened)
            still = open_still(file, _extension_of(field, sample[field]), self._limits.image_pixels)
            if still is None:
                original, view = self._fill_with_video(clip, file, sample, rng)
            else:
                original = still.size
                view = self._framing.view(original, size, rng)
                decode = still.parts([view], size)
                clip[...] = decode()[0]  # into every frame

        decoded = self._output.carried_over(sample, field)
        decoded[self._output.to] = torch.from_numpy(clip)
        if self._output.box:
            decoded[self._output.box] = torch.tensor([*original, *view.box, view.flipped])
        return decoded

    def _shape_for(self, sample: Any) -> tuple[int, ...]:
        """Its clip's shape, if the limits allow it."""
        size = self._framing.size_for(sample)
        assert size is not None
        shape = self._timing.frames, 3, *size
        if math.prod(shape) > self._limits.expanded_bytes:
            raise ConfigError(
                f"decode_video's clips of shape {list(shape)} take {math.prod(shape):,} bytes, over "
                f"Limits(expanded_bytes={self._limits.expanded_bytes}). Raise that."
            )
        return shape

    def _fill_with_video(
        self, clip: np.ndarray, file: VideoFile, sample: Any, rng: np.random.Generator | None
    ) -> tuple[Size, View]:
        """Returns the video's upright size, and the part of it that was taken."""
        size = clip.shape[2], clip.shape[3]
        scaler = None
        with open_track(file) as track:
            seconds = self._timing.seconds_in(track.seconds, sample, rng)
            for frame, places in frames_at(track, seconds, self._limits.image_pixels):
                if scaler is None:
                    display = display_of(track.stream, frame)
                    view = self._framing.view(display.size, size, rng)
                    scaler = Scaler(display, view, size)
                scaler.write(frame, clip[places.start : places.stop])
        return display.size, view


def _extension_of(field: str, value: Any) -> str:
    """That of the file's path if it has one, and else the field's."""
    if isinstance(value, dict) and value.get("path"):
        return splitext(str(value["path"]))[1].removeprefix(".").lower()
    return field.rpartition(".")[2].lower()
