"""A mix file whose rows point to files, in Python, in the commands and through the service."""

import shutil

import pytest
from PIL import Image

from streammix import Indexed, Mix, RemoteMix, Shards
from streammix.mix import lane_factory_of
from streammix.service.identity import identity_of
from tests.service.serving import serving
from tests.support.bucket import Bucket
from tests.support.runs import take
from tests.support.shards import write_rows

FETCH = 'fetch = { field = "image", root = "images" }\n'


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "dataset"
    (folder / "images").mkdir(parents=True)
    for n in range(12):
        Image.new("RGB", (9, 9), (n, n, n)).save(folder / f"images/{n}.png")
    write_rows(folder / "rows", [[{"n": n, "image": f"{n}.png"} for n in range(12)]], ".jsonl")
    return folder


def mix_file(folder, stages):
    (folder / "mix.toml").write_text(f'steps_per_epoch = 3\n[sources.a]\nurls = "rows"\ncount = 4\n{stages}')
    return folder / "mix.toml"


@pytest.mark.parametrize(
    ("stages", "order"),
    [
        ('decode = "pil"', ["fetch", "decode"]),
        ('decode = "pil"\nsort_by = "n"', ["decode", "sort_by", "fetch", "decode_2"]),
        ('decode = { specs = "pil", only = "image" }\nsort_by = "n"', ["fetch", "decode", "sort_by"]),
    ],
)
def test_a_file_fetches_from_its_own_folder_as_late_as_it_can(folder, stages, order):
    mix = Mix.from_file(mix_file(folder, FETCH + stages), collate_fn=list)
    assert lane_factory_of(mix).stage_names() == [["read", *order]]
    rows = [row for batch in take(mix, 3) for row in batch]
    assert sorted((row["n"], row["image"].getpixel((0, 0))[0]) for row in rows) == [(n, n) for n in range(12)]


@pytest.mark.parametrize("stages", ["", 'decode_image = { field = "image", size = 8 }'])
def test_the_commands_run_it(folder, run, stages):
    path = mix_file(folder, FETCH + stages)
    for words in (["plan"], ["check"], ["peek", "--image", "sheet.png"]):
        ran = run(words[0], path, *words[1:])
        assert ran.status == 0, ran
    assert ("[3, 8, 8]" if stages else "9 x 9") in ran.out


def test_where_and_how_the_files_are_reached_is_no_part_of_the_services_id(folder, tmp_path):
    def identity(field="image", **options):
        mix = Mix([Shards(folder / "rows").fetch(field, **options)], [4])
        return identity_of(lane_factory_of(mix))

    shutil.copytree(folder / "images", tmp_path / "moved")
    with Bucket(folder) as bucket:
        remote = identity(root=f"{bucket.url}/images?sig=1", storage_options={"headers": {"Key": "1"}}, cache=tmp_path)
    assert identity(root=folder / "images") == identity(root=tmp_path / "moved", threads=2) == remote
    assert identity("other", root=folder / "images") != remote


def test_the_service_sends_the_bytes_of_a_lazy_file_and_serves_indexed(folder):
    lazy = Shards(folder / "rows").fetch("image", root=folder / "images", lazy=True)
    listed = Indexed([{"image": ["1.png", "2.png"]}, {"image": []}]).fetch("image", root=folder / "images")
    mix = Mix([lazy, listed], [3, 1], steps_per_epoch=4, collate_fn=list)
    with serving(mix) as url:
        batches = take(RemoteMix(url, collate_fn=list), 4)
    assert batches == take(mix, 4)
    first = batches[0][0]["image"]
    assert first["bytes"] == (folder / "images" / first["path"]).read_bytes()
