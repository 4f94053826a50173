"""Views, masks and lists of images arrive as a local mix gives them."""

import torch

from streammix import Collate, Loader, Mix, Shards
from tests.media.test_images import FILES, saved
from tests.service.serving import remote, serving
from tests.support.runs import take
from tests.support.shards import tar_bytes


def with_a_list(sample):
    return sample | {"more": [FILES["4:2:0"], FILES["EXIF 6"]][: int(sample["__key__"]) % 3]}


def test_views_masks_and_lists_arrive(tmp_path):
    files = {"jpg": FILES["grey"], "seg.png": saved("PNG", "L")}
    (tmp_path / "0.tar").write_bytes(tar_bytes([(f"{n}.{name}", files[name]) for n in range(6) for name in files]))
    source = Shards(tmp_path).decode_image("jpg", 16, views=3, mask="seg.png", crop="random")
    source = source.map(with_a_list).decode_image("more", to="more", max_pixels=900, multiple=4)
    mix = Mix([source], [3])
    with serving(mix) as url, Loader(remote(url, collate_fn=Collate())) as served, Loader(mix) as local:
        for batch, expected in zip(take(served, 2), take(local, 2), strict=True):
            assert batch["seg.png"].shape == (3, 3, 16, 16)
            for field in "image", "seg.png", "more":
                torch.testing.assert_close(batch[field], expected[field], rtol=0, atol=0)
