"""decode_image with lists, images at their own shape, several views, and masks."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from streammix import Loader, Mix, Shards, image_shape
from streammix.errors import ConfigError, SampleError
from streammix.media.images.decoder import DecodeImage
from streammix.media.images.shapes import OwnShape
from tests.media.test_images import FILES, psnr, saved, scene
from tests.support.runs import take
from tests.support.shards import tar_bytes

RANDOM = {"crop": "random", "flip": True, "box": "box"}
COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]], np.uint8)


def decoded(sample, size=None, seed=0, **options):
    return DecodeImage("jpg", size, most_pixels=10**7, **options)(sample, np.random.default_rng(seed))


def file_of(pixels, kind="PNG", mode=None, orientation=None):
    image = Image.fromarray(pixels)
    if mode == "P":
        image.putpalette(COLOURS[::-1].tobytes() * 51)
    return saved(kind, mode or image.mode, image, orientation)


def regions():
    """Five labels, in patches with no symmetry."""
    patches = np.random.default_rng(1).integers(0, 5, (5, 6), np.uint8)
    return patches.repeat(70, 0).repeat(77, 1)


def test_a_list_gives_a_list_in_its_order():
    files = [FILES["4:2:0"], {"bytes": FILES["alpha"], "path": "a.png"}, FILES["EXIF 6"]]
    sample = decoded({"jpg": files}, 40, **RANDOM)
    for name, box, image in zip(["4:2:0", "alpha", "EXIF 6"], sample["box"], sample["image"], strict=True):
        assert psnr({"box": box, "image": image}, FILES[name]) > 37
    assert decoded({"jpg": []}, box="box") == {"image": [], "box": []}
    with pytest.raises(ValueError, match=r"its field 'jpg\[1\]' is empty"):
        decoded({"jpg": [FILES["grey"], None]})


@pytest.mark.parametrize("name", ["4:2:0", "EXIF 6", "alpha"])
def test_without_a_size_an_image_keeps_its_pixels(name):
    assert psnr(decoded({"jpg": FILES[name]}, box="box"), FILES[name]) > 50


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP"])
def test_image_shape_foretells_the_decoded_shape(kind):
    for orientation in None, 3, 6:
        data = saved(kind, orientation=orientation)
        for options in {}, {"multiple": 28}, {"max_pixels": 5000, "multiple": 14}:
            assert image_shape(data, **options) == decoded({"jpg": data}, **options)["image"].shape[1:]


def test_image_shape_reads_no_pixels():
    for data in FILES["4:2:0"], saved("PNG"):
        assert image_shape({"bytes": data[:1000], "path": None}) == (149, 203)


def test_an_own_shape_keeps_the_bound_the_multiple_and_the_proportions():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        size = tuple(np.exp(rng.uniform(0, 9, 2)).astype(int).tolist())
        multiple = int(rng.choice([1, 14, 28]))
        most = multiple**2 * int(rng.integers(1, 2000))
        height, width = OwnShape(most, multiple).fit(size)
        assert 0 < height * width <= most and height % multiple == width % multiple == 0
        exact = np.array(size) * min(1, (most / np.prod(size)) ** 0.5)
        if exact.min() >= multiple:
            assert np.all(exact - multiple - 1e-6 <= (height, width)) and np.all(exact + 1e-6 >= (height, width))


@pytest.mark.parametrize("name", ["4:2:0", "EXIF 6", "progressive", "alpha"])
def test_each_view_shows_its_own_box(name):
    sample = decoded({"jpg": FILES[name]}, (24, 32), views=8, **RANDOM)
    assert sample["image"].shape == (8, 3, 24, 32)
    assert len(sample["box"].unique(dim=0)) == 8
    for box, image in zip(sample["box"], sample["image"], strict=True):
        assert psnr({"box": box, "image": image}, FILES[name]) > 33


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_agrees_with_its_image(orientation):
    photo = file_of(COLOURS[regions()], "JPEG", orientation=orientation)
    tagged = file_of(regions(), mode="P", orientation=orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged))))
    for mask in tagged, file_of(upright):
        sample = decoded({"jpg": photo, "seg": mask}, (96, 128), orientation, mask="seg", views=6, **RANDOM)
        assert (sample["seg"].shape, sample["seg"].dtype) == ((6, 96, 128), torch.int64)
        distances = sample["image"].permute(0, 2, 3, 1)[..., None, :].float() - torch.from_numpy(COLOURS)
        assert (distances.norm(dim=-1).argmin(-1) == sample["seg"]).float().mean() > 0.99


@pytest.mark.parametrize(
    ("labels", "form"),
    [
        ([0, 7, 255], file_of),
        ([0, 7, 254], lambda mask: file_of(mask, mode="P")),
        ([0, 7, 255], lambda mask: file_of(mask, mode="RGB")),
        ([3, 26001, 65535], file_of),
        ([False, True], file_of),
        ([-100, 0, 10**6], lambda mask: mask),
        ([-100, 0, 10**6], torch.from_numpy),
        ([-100, 0, 10**6], list),
    ],
    ids=["grey", "palette", "grey as colours", "16 bits", "1 bit", "array", "tensor", "list of rows"],
)
def test_a_mask_holds_only_its_own_labels(labels, form):
    values = np.array(labels)
    if values.dtype != bool:
        values = values.astype(np.result_type(*map(np.min_scalar_type, labels)))
    mask = np.random.default_rng(0).choice(values, (149, 203))
    sample = {"jpg": FILES["4:2:0"], "seg": form(mask)}
    assert decoded(sample, 64, mask="seg", **RANDOM)["seg"].unique().tolist() == list(map(int, labels))
    assert decoded(sample, mask="seg")["seg"].tolist() == mask.astype(int).tolist()


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (FILES["4:2:0"], saved("PNG", "L", scene(200, 149)), "200 x 149 pixels, but its image has 203 x 149"),
        (FILES["EXIF 6"], saved("PNG", "L"), "its own EXIF orientation"),
        (FILES["4:2:0"], saved("PNG"), "holds colours"),
        (FILES["4:2:0"], saved("TIFF", "F"), "must hold integers"),
        (FILES["4:2:0"], saved("PNG", "L")[:900], "in its field 'seg.png', the image is cut"),
        (FILES["4:2:0"], file_of(np.pad(regions()[..., None], [(0, 0), (0, 0), (3, 0)])), "only in its transparency"),
    ],
    ids=["size", "turned", "colours", "floats", "cut", "alpha"],
)
def test_a_mask_that_does_not_fit_is_a_sample_error(tmp_path, image, mask, message):
    (tmp_path / "0.tar").write_bytes(tar_bytes([("a.jpg", image), ("a.seg.png", mask)]))
    with pytest.raises(SampleError, match=message):
        list(Shards(tmp_path).decode_image("jpg", 32, mask="seg.png"))


def test_each_image_of_a_list_has_its_own_mask():
    masks = [np.full((149, 203), 1), np.full((203, 149), 2)]
    sample = decoded({"jpg": [FILES["grey"], FILES["EXIF 6"]], "seg": masks}, mask="seg", multiple=16)
    assert [(mask.shape, mask.unique().item()) for mask in sample["seg"]] == [((144, 192), 1), ((192, 144), 2)]
    with pytest.raises(ValueError, match="2 masks for 1 images"):
        decoded({"jpg": [FILES["grey"]], "seg": masks}, mask="seg")


@pytest.fixture
def photos(tmp_path):
    members = [("jpg", FILES["4:2:0"]), ("seg.png", saved("PNG", "L"))]
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{n}.{name}", data) for n in range(8) for name, data in members]))
    return tmp_path


@pytest.mark.parametrize("workers", [0, 1])
def test_two_stages_give_two_sizes_of_views_as_a_mix_file_does(photos, workers):
    source = Shards(photos).decode_image("jpg", 64, views=2, keep=True, to="large", crop="random", box="first")
    source = source.decode_image("jpg", 32, views=3, to="small", mask="seg.png", **RANDOM)
    (path := photos / "mix.toml").write_text("""
        [sources.a]
        urls = "0.tar"
        count = 2
        decode_image = [
            { field = "jpg", size = 64, views = 2, keep = true, to = "large", crop = "random", box = "first" },
            { field = "jpg", size = 32, views = 3, to = "small", mask = "seg.png", crop = "random", flip = true, box = "box" },
        ]
    """)  # noqa: E501
    with Loader(Mix({"a": source}, [2]), num_workers=workers) as loader:
        batches = take(loader, 3)
    with Loader(Mix.from_file(path), num_workers=workers) as loader:
        from_file = take(loader, 3)
    for batch, same in zip(batches, from_file, strict=True):
        assert "jpg" not in batch
        assert [batch[name].shape[:2] for name in ("large", "small", "seg.png")] == [(2, 2), (2, 3), (2, 3)]
        assert all(batch[name].equal(same[name]) for name in ("large", "small", "seg.png"))
        assert not batch["first"][:, 0, :6].equal(batch["box"][:, 0, :6])
        for box, image in zip(batch["first"].flatten(0, 1), batch["large"].flatten(0, 1), strict=True):
            assert psnr({"box": box, "image": image}, FILES["4:2:0"]) > 37


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 32, "multiple": 28}, "Drop size"),
        ({"size": 32, "max_pixels": 10**6}, "Drop size"),
        ({"max_pixels": 448, "multiple": 28}, "not a side"),
        ({"multiple": 0}, "multiple must be"),
        ({"crop": "random"}, "Pass size"),
        ({"size": 32, "views": 2}, "same part"),
        ({"size": 32, "views": 0, "crop": "random"}, "views must be"),
        ({"keep": True, "to": "jpg"}, "Name another field"),
        ({"keep": "yes"}, "keep must be"),
        ({"mask": "jpg"}, "a field of its own"),
        ({"mask": "png;jpg"}, "a field of its own"),
    ],
)
def test_wrong_and_idle_options_are_refused(photos, options, message):
    with pytest.raises(ConfigError, match=message):
        Shards(photos).decode_image("jpg", **options)


def test_a_mask_follows_one_crop(photos):
    source = Shards(photos).decode_image("jpg", 32, keep=True, mask="seg.png")
    with pytest.raises(ConfigError, match="cropped already"):
        source.decode_image("jpg", 32, to="other", mask="seg.png")
