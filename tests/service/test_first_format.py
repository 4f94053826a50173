"""Clients and servers of the first release, which knew only the tar and a weaker id."""

import io
import json
import subprocess
import sys
import tarfile
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest

from streammix import Limits
from streammix.errors import StorageError
from streammix.service import tar
from tests.service import stored_mixes
from tests.service.serving import (
    ask,
    batches_of,
    cursors_in,
    make_mix,
    members,
    metric,
    relay,
    remote,
    serve_command,
    serving,
)
from tests.support.runs import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This state has only this rank")

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "8703e67"
STORED = json.loads(Path(__file__).with_name("cursor-1.json").read_text())


def without_the_compact_form(url, **options):
    return relay(url, request=lambda data: data.replace(b"/v1/batches", b"/v1/unknown"), **options)


def test_a_client_falls_back_to_the_tar(folder):
    local = partial(make_mix, folder, stage=lambda source: source.decode().select(lambda one: one["cls"] % 2))
    with serving(local()) as url, without_the_compact_form(url) as earlier:
        assert run_ranks(partial(remote, earlier), 2, 12) == run_ranks(local, 2, 12)
        with pytest.raises(StorageError, match="member_bytes"):
            batches_of(remote(earlier, limits=Limits(member_bytes=5000)), 1)


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b'"shapes"', b'"shapez"'), (b'"bytes"]', b'"bytez"]'), (b'{"a":5,', b'{"a":4,'), (b'{"a":5,', b'{"c":5,')],
)
def test_a_damaged_manifest_is_an_error(url, sound, damaged):
    with (
        without_the_compact_form(
            url, answer=lambda data, _: data.replace(sound, damaged) if b"parts" in data else data
        ) as broken,
        pytest.raises(StorageError, match="damaged each time"),
    ):
        batches_of(remote(broken), 1)


def test_the_tar_holds_what_such_a_client_reads(url):
    answer = io.BytesIO(ask(url, "/v1/stream?batches=1")[1])
    with tarfile.open(fileobj=answer) as archive:
        manifest = json.load(archive.extractfile("__batch__/000000000.json"))
    assert list(manifest) == ["batch", "counts", "tallies", "shapes", "parts"]
    assert list(map(len, manifest["tallies"].values())) == [5, 5]
    answer.seek(0)
    assert tar.read_batch(answer.read, 0, 10**6).samples["b"][0]["__source__"] == "b"


def test_a_tag_refuses_such_a_cursor():
    with serving(stored_mixes.digits(), tag="v2") as url:
        assert ask(url, "/v1/stream?batches=1", STORED["digits"]["cursor"].encode())[0] == 409


@pytest.mark.parametrize(("name", "version"), [("users_stages", 1), ("users_flat_map", 2), ("without_padding", 2)])
def test_such_a_client_is_told_if_it_cannot_plan_the_mix(name, version):
    with serving(getattr(stored_mixes, name)()) as url:
        assert json.loads(ask(url, "/v1/mix")[1])["format"] == version


RECIPE = f"""
import random
from streammix import Mix, Shards

def tokenise(sample, *, shift=1):
    return sample | {{"ids": [random.randrange(9) + shift for _ in sample["png"]]}}

digits = Shards({str(ROOT / "shards/printed")!r}).decode(only="cls").select(lambda sample: sample["cls"] % 2)
rows = digits.map(tokenise).pack_tokens(50, field="ids")
images = Shards({str(ROOT / "shards/handwritten")!r}, index=False).decode("rgb8")
mix = Mix({{"rows": rows, "images": images}}, [3, 2], steps_per_epoch=9, buffer="1MB", lanes=2, collate_fn=list)
held_out = Mix([digits], [16], until="once", collate_fn=list)
"""
CLIENT = """
import hashlib, sys, recipe, streammix
from itertools import islice
assert not hasattr(streammix, "Collate")
for mix in recipe.mix, streammix.RemoteMix(sys.argv[1], collate_fn=list):
    print(hashlib.sha256(repr(list(islice(streammix.Loader(mix), 9))).encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_first_release_works_with_this_one_both_ways(tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "streammix"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)  # `python -m` looks there first
    (tmp_path / "recipe.py").write_text(RECIPE)
    exec(RECIPE, recipe := {"__name__": "recipe"})
    with serving(recipe["mix"]) as new, serve_command("recipe:mix", cwd=tmp_path) as (_, old):
        assert ask(old, "/v1/batches", b"")[0] == 404
        printed = subprocess.check_output([sys.executable, "-c", CLIENT, new], cwd=tmp_path, text=True)
        expected, served = printed.split()
        assert served == expected
        for urls in [old], [old, new], [new, old]:
            before = metric(old, "batches_total")
            assert sha256(repr(batches_of(remote(urls), 9)).encode()).hexdigest() == expected
            assert metric(old, "batches_total") > before
        cursor = None
        for first, then in (old, new), (new, old):
            cursor = cursors_in(ask(first, "/v1/stream?batches=2", cursor)[1])[-1]
            here, there = (members(ask(url, "/v1/stream?batches=1", cursor)[1]) for url in (first, then))
            assert here[1:-1] == there[1:-1]
        by_bytes = cursors_in(ask(new, "/v1/stream?batches=1")[1])[-1]
        assert "Upgrade streammix" in ask(old, "/v1/stream?batches=1", by_bytes)[1]
    with serve_command("recipe:held_out", cwd=tmp_path) as (_, old):
        got, wanted = ([one for batch in mix for one in batch] for mix in (remote(old), recipe["held_out"]))
    assert len(got) == len(wanted)
    assert [one for one in got if not one["__pad__"]] == [one for one in wanted if not one["__pad__"]]
