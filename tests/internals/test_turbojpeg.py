import os
import random

import pytest

from streammix.internals import turbojpeg
from tests.media.test_images import decoded, sampled, saved, scene

pytest.importorskip("turbojpeg")

LARGE = scene(403, 301)
FILES = [
    *(saved(image=LARGE, subsampling=colours) for colours in ("4:4:4", "4:2:2", "4:2:0")),
    *(saved(mode="L", image=LARGE), saved(mode="L", image=LARGE, subsampling="4:2:0"), saved(image=scene(37, 3))),
    saved(image=LARGE, restart_marker_blocks=5),
    *(sampled(0x41), saved(image=scene(192, 192), subsampling="4:2:2").replace(b"\3\1\x21", b"\3\1\x12", 1)),
]


def outcome(data, size, seed):
    try:
        return decoded(data, size, seed, crop="random", scale=(0.0005, 1), ratio=(0.1, 10))["image"].numpy().tobytes()
    except ValueError:
        return "refused"


def test_the_wheel_changes_no_pixel(monkeypatch):
    rng, calls, decode_part = random.Random(0), [], turbojpeg.decode_part
    monkeypatch.setattr(turbojpeg, "decode_part", lambda *a, **k: calls.append(k["left"]) or decode_part(*a, **k))
    for seed in range(int(os.environ.get("EXAMPLES", 300))):
        data, size = bytearray(rng.choice(FILES)), rng.choice([5, 30, 60, 150])
        for _ in range(flaws := rng.choice([0, 0, 1, 3])):
            data[rng.randrange(rng.choice([min(700, len(data)), len(data)]))] = rng.randrange(256)
        with monkeypatch.context() as without:
            without.setattr(turbojpeg, "library", lambda: None)
            expected = outcome(data, size, seed)
        # One of the two may decode a row more, and find damage there.
        assert len({outcome(data, size, seed), expected} - ({"refused"} if flaws else set())) <= 1, seed
    assert any(calls)
