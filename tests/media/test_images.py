import io
import pickle
import struct
import zlib
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageFilter, ImageOps

from streammix.errors import ConfigError
from streammix.internals import turbojpeg
from streammix.media.images import jpeg, resizing
from streammix.media.images.crops import random_box
from streammix.media.images.decoder import DecodeImage


@pytest.fixture(params=["with turbojpeg", "wheels", "pillow alone"])
def either_platform(request, monkeypatch):
    if request.param != "with turbojpeg":
        monkeypatch.setattr(turbojpeg, "library", lambda: None)
    if request.param == "pillow alone":
        monkeypatch.setattr(jpeg, "simplejpeg", None)
        monkeypatch.setattr(resizing, "simd", None)


@cache
def scene(width=203, height=149):
    """Soft colours, edges and grain, with no symmetry."""
    rng = np.random.default_rng(0)
    colours = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    edges = Image.fromarray(rng.integers(0, 80, (9, 11), np.uint8)).resize((width, height), Image.NEAREST)
    pixels = 0.7 * np.asarray(colours) + np.asarray(edges)[..., None] + rng.normal(0, 6, (height, width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).filter(ImageFilter.SMOOTH)


def saved(kind="JPEG", mode="RGB", image=None, orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    (image or scene()).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data, size=48, seed=0, most_pixels=10**6, **options):
    decode = DecodeImage("jpg;png", size, box="box", most_pixels=most_pixels, **options)
    return decode({"jpg": data}, np.random.default_rng(seed))


def psnr(sample, data):
    height, width, top, left, rows, columns, flipped = sample["box"].tolist()
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
    assert whole.size == (width, height)
    part = whole.crop((left, top, left + columns, top + rows)).resize(sample["image"].shape[:0:-1], Image.BILINEAR)
    error = np.asarray(part, float)[:, :: -1 if flipped else 1] - sample["image"].permute(1, 2, 0).numpy()
    return 10 * np.log10(255**2 / max(np.mean(error**2), 0.1))


def with_alpha():
    image = scene().copy()
    image.putalpha(scene().getchannel(0))
    return image


def sampled(factors):
    """Sound, if striped: the same number of blocks, under sampling factors that Pillow does not write."""
    data = saved(image=scene(192, 192), subsampling="4:2:0")
    at = data.index(b"\xff\xc0") + 11
    return data[:at] + bytes([factors]) + data[at + 1 :]


FILES = {
    **{colours: saved(subsampling=colours) for colours in ("4:4:4", "4:2:2", "4:2:0")},
    "4:1:1": sampled(0x41),
    "4:4:1": sampled(0x14),
    "progressive": saved(progressive=True),
    "restarts": saved(restart_marker_blocks=3),
    "grey": saved(mode="L"),
    "CMYK": saved(mode="CMYK"),
    **{f"EXIF {number}": saved(orientation=number) for number in range(1, 10)},
    "alpha": saved("PNG", "RGBA", with_alpha()),
    "grey alpha": saved("PNG", "LA", with_alpha()),
    "palette": saved("PNG", "P", transparency=bytes(range(200))),
    "one bit": saved("PNG", "1"),
    "turned PNG": saved("PNG", orientation=6),
    "turned WebP": saved("WEBP", orientation=8),
    "WebP with alpha": saved("WEBP", "RGBA", with_alpha()),
    **{kind: saved(kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")},
    "bare JPEG 2000": saved("JPEG2000", no_jp2=True),
}


@pytest.mark.parametrize("kind", FILES)
def test_random_crops_of_each_kind_of_file_match_pillow(kind, either_platform):
    samples = [decoded(FILES[kind], (96, 80), seed, crop="random", flip=True) for seed in range(8)]
    assert {(*sample["image"].shape, sample["image"].dtype) for sample in samples} == {(3, 96, 80, torch.uint8)}
    assert min(psnr(sample, FILES[kind]) for sample in samples) > 45


@pytest.mark.parametrize("side", [24, 56, 100])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_jpeg_that_is_decoded_at_a_smaller_scale_shows_the_same_box(side, orientation):
    data = saved(image=scene(701, 533), orientation=orientation, quality=92)
    assert np.mean([psnr(decoded(data, side, seed, crop="random"), data) for seed in range(6)]) > 40


def test_the_middle_is_cut_to_the_shape_that_the_sample_asks_for():
    decode = DecodeImage("jpg", lambda sample: sample["__group__"], to="pixels", box="box", most_pixels=10**6)
    sample = {"__group__": (40, 80), "jpg": FILES["4:2:0"], "cls": b"1"}
    result = decode(sample)
    assert list(result) == ["__group__", "cls", "pixels", "box"]
    assert "jpg" in sample
    assert result["pixels"].shape == (3, 40, 80)
    assert result["pixels"].is_contiguous()
    assert result["box"].tolist() == [149, 203, 23, 0, 102, 203, 0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (2, 3), (17, 40)])
def test_tiny_images_fill_the_picture(kind, shape, either_platform):
    data = saved(kind, image=Image.new("RGB", shape, (200, 100, 50)), quality=100)
    for size in (1, 32):
        for crop in ("center", "random"):
            pixels = decoded(data, size, crop=crop)["image"].int()
            assert (pixels - torch.tensor([200, 100, 50]).view(3, 1, 1)).abs().max() <= 3


def test_sixteen_bits_are_scaled_and_not_clipped():
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(file := io.BytesIO(), "PNG")
    assert decoded(file.getvalue())["image"].unique().tolist() == [128]


def test_the_crops_have_the_usual_distribution():
    rng = np.random.default_rng(0)
    tops, lefts, heights, widths = np.array(
        [random_box((375, 500), (0.08, 1), (3 / 4, 4 / 3), rng) for _ in range(4000)]
    ).T
    # The definition: uniform areas and log-uniform ratios, of which those that fit are kept.
    areas, ratios = rng.uniform(0.08, 1, 50_000), np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3), 50_000))
    fits = areas * 500 / ratios <= 375
    drawn = [
        heights * widths / (375 * 500),
        widths / heights,
        (tops + 0.5) / (376 - heights),
        (lefts + 0.5) / (501 - widths),
    ]
    for values, expected in zip(
        drawn, [areas[fits], ratios[fits], rng.random(50_000), rng.random(50_000)], strict=True
    ):
        steps = np.linspace(0.05, 0.95, 19)
        assert np.abs((values[:, None] <= np.quantile(expected, steps)).mean(0) - steps).max() < 0.03
    assert (tops + heights).max() == 375
    assert (lefts + widths).max() == 500


def test_half_are_flipped_and_only_on_request():
    data = saved(image=scene(16, 16))
    assert 170 < sum(int(decoded(data, 4, seed, flip=True)["box"][-1]) for seed in range(400)) < 230
    assert not any(decoded(data, 4, seed, crop="random")["box"][-1] for seed in range(20))


def before_scan(data, extra):
    return data.replace(b"\xff\xda", extra + b"\xff\xda", 1)


@pytest.mark.parametrize(
    "blemish",
    [
        lambda data: data + b"a video, or anything",
        lambda data: data + bytes(500),
        lambda data: data[:-2],
        lambda data: data[:-2] + bytes(40) + data[-2:],
        lambda data: before_scan(data, b"\0\0junk"),
        lambda data: before_scan(data, b"\xff\xe1\0\x0aExif\0\0II"),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
        lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
    ],
    ids=["trailer", "zeros after", "no end marker", "padding", "junk", "cut EXIF", "JFIF 2", "scan parameters"],
)
def test_harmless_blemishes_change_nothing(blemish, either_platform):
    data = FILES["4:2:0"]
    assert blemish(data) != data
    for crop in ("center", "random"):
        assert decoded(blemish(data), crop=crop)["image"].equal(decoded(data, crop=crop)["image"])


@pytest.mark.parametrize(
    "kind", ["4:2:0", "restarts", "grey", "CMYK", "progressive", "alpha", "WEBP", "GIF", "BMP", "JPEG2000"]
)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(3000)], ids=["cut", "cut and closed", "zeros"])
def test_a_cut_file_is_an_error_or_shows_only_rows_that_are_whole(kind, ending, either_platform, monkeypatch):
    if ending and (kind in ("WEBP", "GIF", "BMP", "JPEG2000") or (kind == "progressive" and not jpeg.simplejpeg)):
        pytest.skip("nothing in the file or its decoder tells")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = FILES[kind]
    cut = data[: len(data) * 2 // 3] + ending
    with pytest.raises(ValueError, match="cut or damaged"):
        decoded(cut)
    for seed in range(12):
        try:
            sample = decoded(cut, seed=seed, crop="random", scale=(0.05, 0.3))
        except ValueError:
            continue
        assert sample["image"].equal(decoded(data, seed=seed, crop="random", scale=(0.05, 0.3))["image"])


@pytest.mark.skipif(not jpeg.simplejpeg, reason="Pillow reports no such damage")
def test_damage_that_the_decoder_reports_is_an_error():
    data = FILES["restarts"]
    at = data.index(b"\xff\xd3", 700)
    for damaged in (data[:at] + b"surplus bytes, lots" + data[at:], data[: at - 30] + data[at:]):
        with pytest.raises(ValueError, match="Corrupt JPEG data"):
            decoded(damaged, (20, 80))


@pytest.mark.parametrize("kind", ["4:2:0", "restarts", "grey", "CMYK", "progressive"])
def test_spare_bytes_before_the_end_change_no_crop(kind, either_platform):
    data, rng = FILES[kind], np.random.default_rng(0)
    spares = [b"\x55" * count for count in (1, 3, 8, 9, 600)] + [rng.bytes(40).replace(b"\xff", b"\xff\0")]
    if kind != "progressive":
        spares += [b"\xff\x37", b"spare bytes, with a false marker \xff\xc4 among them"]
    for spare in spares:
        for seed, options in enumerate([{}, *[{"crop": "random"}] * 3]):
            padded = decoded(data[:-2] + spare + data[-2:], seed=seed, **options)
            assert padded["image"].equal(decoded(data, seed=seed, **options)["image"])


def test_a_jpeg_whose_codes_end_in_zeros_may_be_padded_with_more(either_platform):
    files = [saved(image=scene(width, 16).convert("L"), subsampling="4:4:4") for width in range(8, 200, 8)]
    ending_in_zeros = [data for data in files if data[-3] == 0]
    assert ending_in_zeros
    for data in ending_in_zeros:
        size = Image.open(io.BytesIO(data)).size[::-1]
        assert decoded(data[:-2] + bytes(50), size)["image"].equal(decoded(data, size)["image"])


def test_a_jpeg_of_too_many_scans_is_refused_until_the_limit_is_raised(either_platform, monkeypatch):
    data, pixels = saved(mode="L", image=Image.new("L", (64, 64)), progressive=True), 64 * 64
    assert not decoded(data + b"\xff\xda" * 100, most_pixels=pixels)["image"].any()  # a trailer has no scans
    comment = b"\xff\xfe\0\4\xff\xd9"  # which is no end
    repeated = data[:-2] + comment + data[data.rindex(b"\xff\xda") : -2] * 500 + data[-2:]
    with pytest.raises(ValueError, match=r"more scans than the limit of 32.*image_pixels"):
        decoded(repeated, most_pixels=pixels)
    monkeypatch.setattr("streammix.media.images.pictures._SCANS_AT_THE_LIMIT", 3)  # the sound file has 6
    with pytest.raises(ValueError, match="more scans"):
        decoded(data, most_pixels=pixels)
    assert not decoded(data, most_pixels=2 * pixels)["image"].any()


def test_a_png_is_held_to_its_checksums():
    data = bytearray(saved("PNG", compress_level=0))
    data[5000] ^= 1
    with pytest.raises(ValueError, match="cut or damaged"):
        decoded(data)


@pytest.mark.parametrize("data", [b"", b"<html>404</html>", b"\xff\xd8", b"\xff\xd8\xff\xda\0\2", b"%!PS-Adobe-3.0"])
def test_what_is_no_image_is_refused(data):
    with pytest.raises(ValueError, match=r"no image of a known kind|damaged in its header"):
        decoded(data)


def test_the_pixel_limit_is_held_before_any_decoding(either_platform, monkeypatch):
    data, png = FILES["progressive"], saved("PNG")
    at = data.index(b"\xff\xc2") + 5
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    bombs = data[:at] + struct.pack(">HH", 60_000, 60_000) + data[at + 4 :]
    for bomb in bombs, png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]:
        with pytest.raises(ValueError, match=r"60,000 x 60,000 pixels.*image_pixels"):
            decoded(bomb)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # so that raising our limit is enough
    assert decoded(png, most_pixels=203 * 149)["image"].any()


def test_it_is_pickled_and_takes_the_images_of_hugging_face():
    decode = pickle.loads(pickle.dumps(DecodeImage("image", 48, most_pixels=10**6)))
    assert decode({"image": {"bytes": FILES["grey"], "path": None}})["image"].equal(decoded(FILES["grey"])["image"])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"txt": b""}, "no field 'jpg'"),
        ({"jpg": scene()}, "not a file's bytes"),
        ({"jpg": b"", "image": 1}, "a field 'image' already"),
        ((b"", 1), "before to_tuple"),
    ],
)
def test_a_sample_that_does_not_fit_says_why(sample, message):
    with pytest.raises(Exception, match=message):
        DecodeImage("jpg", 8, most_pixels=100)(sample)


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (0, 2.5, True, (1, 2, 3), "224", 2000)),
        *({"crop": "random", "scale": scale} for scale in ((0, 1), (0.5, 2), (1, 0.5), 0.5)),
        {"crop": "random", "ratio": (1, float("inf"))},
        {"scale": (0.5, 1)},
        {"crop": "centre"},
        {"flip": 0.5},
        {"box": "image"},
        {"field": "jpg png"},
    ],
)
def test_wrong_and_idle_options_are_refused(options):
    with pytest.raises(ConfigError, match="decode_image"):
        DecodeImage(**{"field": "jpg", "size": 8, "most_pixels": 10**6} | options)
