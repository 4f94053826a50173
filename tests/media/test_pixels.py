"""`decode` and `decode_image` show an image alike, as a viewer does."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from webdataset.autodecode import ImageHandler, imagespecs

from streammix import Limits, Shards, Stream
from streammix.errors import SampleError
from tests.media.test_images import FILES, saved, scene
from tests.support.shards import tar_bytes


def decoded(data, spec="rgb8", field="png"):
    [sample] = Stream([{field: data}], split=True).decode(spec)
    return sample[field]


def pixels_of(data, field="png"):
    """[height, width, RGB], on which both stages agree."""
    whole = decoded(data, field=field)
    [sample] = Stream([{field: data}], split=True).decode_image(field, whole.shape[:2])
    assert np.array_equal(sample["image"].permute(1, 2, 0), whole)
    return whole


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def grey_tiff(bits, pixels, *, white_is_zero=False, signed=False, width=2):
    tags = {256: width, 257: 1, 258: bits, 259: 1, 262: int(not white_is_zero), 273: 134, 277: 1, 278: 1}
    tags |= {279: len(pixels), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels


@pytest.mark.parametrize("kind", FILES)
def test_both_stages_give_pillows_upright_pixels_on_white(kind):
    layer = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[kind]))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
    assert np.abs(pixels_of(FILES[kind]) - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("spec", imagespecs)
def test_each_spec_gives_what_webdataset_gives_for_a_plain_image(spec):
    for data in FILES["4:2:0"], FILES["grey"], saved("PNG"):
        ours, theirs = decoded(data, spec), ImageHandler(spec)(".png", data)
        assert (type(ours), np.asarray(ours).dtype) == (type(theirs), np.asarray(theirs).dtype)
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_turned_photo_is_turned_once_and_keeps_its_other_metadata(kind):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera"})
    image = decoded(saved(kind, exif=exif), "pil")
    assert image.size == ImageOps.exif_transpose(image).size == scene().size[::-1]
    assert kind == "TIFF" or image.getexif()[0x010F] == "a camera"


BLACK_AND_WHITE = {
    **{kind: encoded(np.array([[0, 65535]], np.uint16), kind) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")},
    "12 bits": grey_tiff(12, b"\0\x0f\xff"),
    "white is zero": grey_tiff(16, b"\xff\xff\0\0", white_is_zero=True),
    "white is zero, 8 bits": grey_tiff(8, b"\xff\0", white_is_zero=True),
    "signed": grey_tiff(16, struct.pack("<2h", -32768, 32767), signed=True),
    "signed, 8 bits": grey_tiff(8, struct.pack("<2b", -128, 127), signed=True),
    "10-bit PGM": b"P5 2 1 1023 \0\0\3\xff",
}


@pytest.mark.parametrize("kind", BLACK_AND_WHITE)
def test_deep_and_signed_grey_spans_black_to_white(kind):
    assert pixels_of(BLACK_AND_WHITE[kind])[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("spec", ["pil", "l8", "rgba8", "torchrgb8"])
def test_sixteen_bits_are_scaled_in_every_mode(spec):
    assert np.asarray(decoded(encoded(np.full((4, 4), 0x4000, np.uint16)), spec)).flat[0] == 64


def test_what_is_transparent_is_white_unless_alpha_is_kept():
    drawing = np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8)
    for data in (
        encoded(drawing),
        encoded(drawing[..., 2:]),
        encoded(np.array([[[0, 0, 0], [1, 2, 3]]], np.uint8), transparency=(1, 2, 3)),
        encoded(np.array([[0, 9]], np.uint8), transparency=9),
        encoded(np.array([[0, 9]], np.uint16), transparency=9),
        encoded(drawing, "GIF"),
    ):
        assert pixels_of(data).tolist() == [[[0, 0, 0], [255, 255, 255]]]
        assert decoded(data, "l8").tolist() == [[0, 255]]
        assert decoded(data, "rgba8")[0, :, 3].tolist() == [255, 0]


def test_thirty_two_bits_are_refused_and_can_be_read_in_a_map():
    sample = {"tiff": encoded(np.array([[0.5, 700]], np.float32), "TIFF"), "png": saved("PNG")}
    source = Stream([sample], split=True)
    with pytest.raises(SampleError, match="32 bits a pixel"):
        list(source.decode("pil"))
    [read] = source.decode("pil", only="png").map_dict(tiff=lambda data: np.asarray(Image.open(io.BytesIO(data))))
    assert read["tiff"].tolist() == [[0.5, 700]]


@pytest.mark.parametrize("kind", ["TGA", "PCX", "SGI"])
def test_a_rarer_kind_is_read_if_its_field_names_it(kind):
    assert np.array_equal(pixels_of(saved(kind), kind.lower()), scene())
    with pytest.raises(SampleError, match="no image of a known kind"):
        decoded(saved(kind))


def test_postscript_is_never_run():
    assert decoded(saved("EPS"), field="eps") == saved("EPS")
    with pytest.raises(SampleError, match="no image of a known kind"):
        decoded(saved("EPS"))


def test_decode_refuses_a_cut_jpeg_and_too_many_pixels(tmp_path):
    with pytest.raises(SampleError, match="cut or damaged"):
        decoded(FILES["4:2:0"][:2000] + b"\xff\xd9")
    (tmp_path / "a.tar").write_bytes(tar_bytes([("a.png", saved("PNG"))]))
    with pytest.raises(SampleError, match="image_pixels"):
        list(Shards(tmp_path, limits=Limits(image_pixels=1000)).decode("pil"))
    assert list(Shards(tmp_path, limits=Limits(image_pixels=203 * 149)).decode("pil"))


@pytest.mark.parametrize("lost", [1, 8, 12])
def test_a_png_needs_its_pixels_but_not_its_closing_chunk(lost, monkeypatch):
    def pixels(data):
        [sample] = Stream([{"png": data}], split=True).decode("rgb8")
        return sample["png"]

    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    whole = saved("PNG", compress_level=0)
    assert np.array_equal(pixels(whole[:-lost]), pixels(whole))
    with pytest.raises(SampleError, match="cut or damaged"):
        pixels(whole[: whole.rindex(b"IDAT") - 4])


@pytest.mark.parametrize(("column", "data"), [("x", b""), ("x", b"<html>404</html>"), ("image", b"Not found")])
def test_a_failed_download_in_a_hub_column_is_an_error_and_not_bytes(column, data):
    with pytest.raises(SampleError, match="no image of a known kind"):
        list(Stream([{column: {"bytes": data, "path": None}}], split=True).decode("pil"))
