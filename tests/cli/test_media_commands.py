"""`check` and `peek` read images, sound and arrays as the stages do."""

import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from streammix import Shards
from tests.cli.test_peek import colours
from tests.media.test_images import FILES, saved
from tests.media.test_pixels import encoded
from tests.support.shards import tar_bytes
from tests.support.sounds import recording


def npy():
    np.save(file := io.BytesIO(), np.arange(100))
    return file.getvalue()


def test_check_finds_just_the_samples_that_decoding_fails_on(report):
    jpeg = FILES["4:2:0"]
    sound = [
        ("jpg", jpeg[:-2] + b"\x55" * 20 + jpeg[-2:]),
        ("jp2", FILES["JPEG2000"]),
        ("tga", saved("TGA")),
        ("m4a", recording("m4a")),
        ("json", b"\xef\xbb\xbf{}"),
        ("npy.gz", gzip.compress(npy())),
    ]
    spoilt = [
        ("jpg", jpeg[:2000] + jpeg[-2:]),
        ("tiff", encoded(np.zeros((2, 2), np.float32), "TIFF")),
        ("ogg", recording("ogg")[:-10]),
        ("flac", recording("flac")[:-500]),
        ("npy", npy()[:-8]),
        ("json.gz", gzip.compress(b"{")),
    ]
    for name, files in ("sound", sound), ("spoilt", spoilt):
        for key, (field, data) in enumerate(files):
            Path(path := f"{name}{key}.tar").write_bytes(tar_bytes([(f"a.{field}", data)]))
            report("check", "--strict", path, status=int(name == "spoilt"))
            assert len(list(Shards(path, on_error="skip").decode("pil", "audio"))) == (name == "sound")


def test_check_decodes_under_the_limits_of_a_mix_file(report):
    Path("a.tar").write_bytes(tar_bytes([("a.png", saved("PNG"))]))
    Path("m.toml").write_text('[sources.a]\nurls = "a.tar"\ncount = 1\nlimits = {image_pixels = 100}')
    assert "image_pixels" in str(report("check", "m.toml", status=1))


def test_check_looks_into_each_file_of_a_hub_list(report):
    files = [{"bytes": data, "path": None} for data in (FILES["grey"], FILES["grey"][:2000])]
    pyarrow.parquet.write_table(pyarrow.table({"images": [files[:1], files]}), "a.parquet")
    assert str(report("check", "a.parquet", status=1)).count("the JPEG is cut") == 1


@pytest.mark.parametrize("stage", ["", 'decode = "rgba8"', 'decode = "pilrgba"'])
def test_peek_draws_what_training_sees(run, stage):
    clear = np.full((96, 96, 4), (255, 0, 255, 0), np.uint8)
    deep = np.full((96, 96), 0x4000, np.uint16)
    Path("a.tar").write_bytes(tar_bytes([("clear.png", encoded(clear)), ("deep.png", encoded(deep))]))
    Path("m.toml").write_text(f'[sources.a]\nurls = "a.tar"\ncount = 2\n{stage}')
    assert run("peek", "m.toml", "--image", "sheet.png").status == 0
    assert (colours("sheet.png")[255, 0, 255], colours("sheet.png")[64, 64, 64] >= 96 * 96) == (0, True)
