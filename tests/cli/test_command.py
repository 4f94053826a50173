import subprocess
import sys
from pathlib import Path

import pytest

from streammix.cli.arguments import read_mix, storage_options_of, urls_by_source
from tests.support.bucket import Bucket
from tests.support.shards import tar_bytes, write_source

WITHOUT_TORCH = """
import contextlib, sys
from streammix.cli import main

def run(*words):
    with contextlib.suppress(SystemExit):
        main(words)

run("--help")
assert not sys.modules.keys() & {"numpy", "fsspec", "aiohttp", "PIL"}
for command in ("check", "index", "plan"):
    run(command, "a:4")
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_help_check_index_and_plan_do_without_torch(tmp_path):
    write_source(tmp_path / "a", [8])
    ran = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert all(text in ran.stdout for text in ("Commands:", "No problems.", "index of 8 samples", "epoch is 2 steps"))


def test_trouble_gives_a_message_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "streammix", "check", "gone.tar"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1
    assert ran.stderr == f"streammix: {tmp_path}/gone.tar was not found. Check the path or the pattern.\n"


def test_pairs_are_named_after_their_shards():
    pairs = ["s3://data/photos/{00..99}.tar:84", "d/train-*.tar:1", "x/photos/:2", "https://h:80/web/01.tar?sig=a/b:3"]
    read = read_mix(pairs)
    assert read.options["counts"] == {"photos": 84, "train": 1, "photos-2": 2, "web": 3}
    assert read.sources["web"]["urls"] == ["https://h:80/web/01.tar?sig=a/b"]


def test_shards_listed_by_a_shell_are_one_source_for_each_folder(tmp_path):
    write_source(tmp_path / "a", [1, 1])
    write_source(tmp_path / "b", [1])
    sources = urls_by_source([*map(str, sorted(tmp_path.glob("*/*.tar"))), "s3://c/0.tar", "s3://c/1.tar"])
    assert {name: len(urls) for name, urls in sources.items()} == {"a": 2, "b": 1, "c": 2}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("peek", "photos"), "has no :COUNT"),
        (("plan", "photos:0.5"), "has no :COUNT"),
        (("plan", "none.toml"), "none.toml: the mix file cannot be read"),
        (("check", "pipe:aws s3 cp s3://b/0.tar -"), "Pass 's3://b/0.tar' instead"),
        (("check", "a", "-o", "hunter2"), "KEY=VALUE"),
        (("check", "a", "-o", "headers={hunter2"), "is not JSON"),
    ],
)
def test_wrong_words_are_explained(refusal, words, message):
    assert message in (told := refusal(*words))
    assert "hunter2" not in told


def test_storage_options_are_text_unless_they_are_flags_or_tables():
    words = ["anon=True", "secret=0123=", 'headers={"A": "b"}']
    assert storage_options_of(words) == {"anon": True, "secret": "0123=", "headers": {"A": "b"}}


def test_reports_show_no_signature_and_no_escape_code(run):
    Path("0.tar").write_bytes(tar_bytes([("\x1b[2J[red]k.txt", b"\x1b[31m"), ("\x1b[2J[red]k.cls", b"x")]))
    with Bucket(Path.cwd(), query="sig=hunter2") as bucket:
        for command in ("check", "peek", "plan", "index"):
            for style in ((), ("--json",)):
                ran = run(command, f"{bucket.url}/0.tar?sig=hunter2:1", *style)
                assert ran.out or command == "index"
                assert not any(text in ran.out + ran.err for text in ("hunter2", "\x1b"))
    assert r"\x1b[2J[red]k" in run("peek", "0.tar:1").out


def test_check_and_index_take_the_shards_of_a_python_mix(run, report, refusal, python_mix):
    write_source("a", [5, 4])
    name, _ = python_mix('Mix({"a": Shards("a", fields="jpg;png").decode(), "n": range(9)}, [1, 1])')
    checked = report("check", name, status=1)
    assert (list(checked["sources"]), checked["errors"]) == (["a"], 9)
    assert "n is left out" in run("check", name).err
    assert report("index", name)["sources"]["a"]["samples"] == 9
    assert report("index", name, "--to", "elsewhere")["sources"]["a"]["index"].endswith("elsewhere")
    assert "No source of this mix is a Shards" in refusal("index", python_mix("Mix([range(9)], [1])")[0])
