"""The function behind the `decode_video` stage."""

import math
from collections.abc import Callable, Mapping
from os.path import splitext
from typing import Any

import numpy as np
import torch

from streammix.errors import ConfigError
from streammix.fields import Fields, field_in
from streammix.media.batch_allocator import empty_image
from streammix.media.containers import has_pyav
from streammix.media.files import open_file
from streammix.media.images.crops import Size, View
from streammix.media.images.framing import Framing, Sides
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
        if not isinstance(field, str) or len(Fields.of(field, "decode_video").choices) > 1:
            raise ConfigError(f'decode_video takes one field, such as "mp4;webm", but got {field!r}. Call it for each.')
        names = [to] if box is None else [to, box]
        if box == to or not all(isinstance(name, str) and name for name in names):
            raise ConfigError(f"decode_video's to and box must be two field names, but are {to!r} and {box!r}.")
        if not isinstance(keep, bool):
            raise ConfigError(f"decode_video's keep must be True or False, but is {keep!r:.80}.")
        if keep and field in names:
            raise ConfigError(f"decode_video cannot both keep {field!r} and write there. Name another in to= or box=.")
        if not has_pyav():
            raise ConfigError('decode_video needs PyAV. Install streammix with the extra "video".')
        self._field = field
        self._timing = timing
        self._framing = Framing("decode_video", size, most_pixels=limits.image_pixels, **cropping)
        self._to = to
        self._box = box
        self._keep = keep
        self._limits = limits
        self.is_random = timing.is_random or self._framing.is_random
        if not callable(size):
            self._shape_for({})

    def __call__(self, sample: Mapping[str, Any], rng: np.random.Generator | None = None) -> dict[str, Any]:
        field = field_in(sample, self._field)
        decoded = dict(sample)
        if not self._keep:
            del decoded[field]
        for name in (self._to, self._box):
            if name in decoded:
                raise ValueError(f"it has a field {name!r} already; name another in decode_video's to= or box=")
        clip = empty_image(self._to, self._shape_for(sample))
        size = clip.shape[2], clip.shape[3]

        with open_file(sample[field], field) as opened:
            file = VideoFile(opened)
            still = open_still(file, _extension_of(field, sample[field]), self._limits.image_pixels)
            if still is None:
                original, view = self._fill_with_video(clip, file, sample, rng)
            else:
                original, view = still.size, self._framing.view(still.size, size, rng)
                [clip[...]] = still.parts([view], size)()

        decoded[self._to] = torch.from_numpy(clip)
        if self._box:
            decoded[self._box] = torch.tensor([*original, *view.box, view.flipped])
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
