import io

import numpy as np
import pytest
from PIL import Image

from tests.cli.test_shard import put, read
from tests.media.test_images import saved, scene, with_alpha
from tests.media.test_pixels import decoded, encoded, grey_tiff


@pytest.mark.slow
def test_large_images_are_shrunk_and_all_else_is_copied(report):
    mask = Image.fromarray(np.asarray(scene())[..., 0] // 128 * 7)
    files = {
        "photo.jpg": saved(image=scene(1001, 703), orientation=6),
        "grey.jpg": saved(mode="L"),
        "cmyk.jpg": saved(mode="CMYK"),
        "misnamed.jpg": saved("PNG", "RGBA", with_alpha()),
        "pair.webp": saved("WEBP"),
        "pair.png": saved("PNG", "L", mask),
        "pair.txt": b"kept",
        "small.jpg": saved(image=scene(100, 20)),
        "cut.jpg": saved()[:2000] + b"\xff\xd9",
    }
    put({f"in/{name}": data for name, data in files.items()})
    warnings = " ".join(report("shard", "in", "out", "--max-side", 100, "--no-shuffle")["warnings"])
    assert "1 image(s) cannot be decoded, and were copied as they are, such as cut.jpg" in warnings
    assert "such as pair.png, were taken for masks" in warnings
    assert [key for key, _ in read("out")] == ["cmyk", "cut", "grey", "misnamed", "pair", "photo", "small"]
    written = {f"{key}.{field}": data for key, fields in read("out") for field, data in fields.items()}
    for name in ("pair.txt", "small.jpg", "cut.jpg"):
        assert written.pop(name) == files[name]
    for name, data in written.items():
        old, new = Image.open(io.BytesIO(files[name])), Image.open(io.BytesIO(data))
        assert (new.width, new.format, new.mode) == (100, old.format, old.mode.replace("CMYK", "RGB"))
        assert new.getexif() == old.getexif()
        error = np.asarray(old.convert(new.mode).resize(new.size, Image.LANCZOS), float) - np.asarray(new)
        assert np.abs(error).mean() < 4
    assert np.unique(Image.open(io.BytesIO(written["pair.png"]))).tolist() == [0, 7]


def test_a_shrunk_image_decodes_to_the_same_picture(report):
    ramp = np.linspace(0, 65535, 200).astype("<u2")
    drawing = np.zeros((2, 200, 3), np.uint8)
    drawing[:, 100:] = 1, 2, 3
    files = {
        "deep.png": encoded(ramp[None]),
        "twelve.tiff": grey_tiff(12, b"\x80\x08\0" * 100, width=200),
        "inverted.tiff": grey_tiff(16, ramp.tobytes(), white_is_zero=True, width=200),
        "signed.tiff": grey_tiff(16, (ramp ^ 0x8000).tobytes(), signed=True, width=200),
        "keyed.png": encoded(drawing, transparency=(1, 2, 3)),
        "wavelets.jp2": saved("JPEG2000"),
        "turned.tiff": saved("TIFF", orientation=6),
        "rare.tga": saved("TGA"),
    }
    put({f"in/{name}": data for name, data in files.items()})
    warnings = " ".join(report("shard", "in", "out", "--max-side", 100)["warnings"])
    assert "copied as they are, such as rare.tga" in warnings
    written = {f"{key}.{field}": data for key, fields in read("out") for field, data in fields.items()}
    assert written.pop("rare.tga") == files["rare.tga"]
    for name, data in written.items():
        old, new = decoded(files[name], "pil"), decoded(data, "pil")
        assert max(new.size) == 100
        assert np.abs(np.asarray(old.resize(new.size, Image.LANCZOS), float) - np.asarray(new)).mean() < 2


def test_it_says_when_there_was_nothing_to_shrink(report):
    put({"rows.jsonl": b"{}"})
    assert "--max-side had no effect" in report("shard", "rows.jsonl", "out", "--max-side", 100)["warnings"][0]
