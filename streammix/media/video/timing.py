"""The times of a clip's frames."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from streammix.errors import ConfigError
from streammix.settings import whole_number

Start = str | Callable[[Any], float]
NAMED_STARTS = ("first", "center", "random")


class Timing:
    """Checked arguments of `decode_video`.

    In a video of 10 s, 4 frames from the center are at 4, 4.5, 5 and 5.5 s with `fps=2`. Without `fps` they are at
    1.25, 3.75, 6.25 and 8.75 s, the centers of its quarters.
    """

    def __init__(self, frames: int, fps: float | None, start: Start) -> None:
        self.frames = whole_number("decode_video's frames", frames, 1)
        if fps is not None and not (_is_number(fps) and fps > 0):
            raise ConfigError(
                f"decode_video's fps must be a number above 0, or None to spread the frames, but is {fps!r:.80}."
            )
        if not callable(start) and start not in NAMED_STARTS:
            raise ConfigError(
                'decode_video\'s start must be "first", "center", "random" or a function of the sample that gives '
                f"seconds, but is {start!r:.80}."
            )
        self._fps = fps
        self._start = start
        self.is_random = start == "random"

    def seconds_in(self, length: float, sample: Any, rng: np.random.Generator | None) -> list[float]:
        """For a video of `length` seconds. Raises ValueError if that is too short."""
        start = self._given_start(sample)
        if self._fps is None:
            step = (length - start) / self.frames
            room = step
        else:
            step = 1 / self._fps
            room = max(0, length - self.frames * step)
        if self._start == "center":
            start = room / 2
        elif self.is_random and rng is not None:
            start = room * rng.random()

        seconds = [start + number * step for number in range(self.frames)]
        last = max(start, seconds[-1])
        if last >= length or math.isclose(last, length):
            raise ValueError(
                f"the video is too short: it lasts {length:.3f} s, and the clip has a frame at {last:.3f} s; without "
                "fps, the frames are spread over any length"
            )
        return seconds

    def _given_start(self, sample: Any) -> float:
        if not callable(self._start):
            return 0
        start: Any = self._start(sample)
        if getattr(start, "ndim", None) == 0:  # a number of NumPy's or torch's
            start = start.item()
        if not (_is_number(start) and start >= 0):
            raise ValueError(f"its start must be a number of seconds, 0 or more, but is {start!r:.80}")
        return float(start)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
