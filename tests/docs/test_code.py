"""Follow each page as a reader in a fresh clone would."""

import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from streammix import Collate, Loader, Mix, Shards
from tests.docs.pages import ROOT, RUNNABLE, blocks_of
from tests.examples.trainers.launch import download_tokenizer, run

SETTING_UP = re.compile(r"^(pip install|make) .*\n", re.MULTILINE)  # tests/test_packaging.py and .ci/run do these
REMOTE = re.compile(r"\b(s3|gs|az|hf|https)://")

each_page = pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)


@each_page
def test_just_the_blocks_that_name_a_cloud_are_marked_as_needing_one(page):
    for block in blocks_of(page):
        assert block.language in ("python", "toml", "sh", "text")
        assert bool(block.needs_cloud) == bool(REMOTE.search(re.sub(r"#.*", "", block.code))), block.code
        if block.language == "python":
            compile(block.code, page, "exec")


@pytest.mark.slow
@each_page
def test_a_pages_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    """The commands run in order, and then the Python that is in no file, as one script."""
    for folder in ("shards", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    code = {"sh": "", "python": "", "text": ""}
    for block in blocks_of(page):
        text = block.code.replace("8642", port)
        if block.file:
            (tmp_path / block.file).write_text(text)
        elif not block.needs_cloud:
            code[block.language] += text
    for model in re.findall(r'AutoTokenizer.from_pretrained\("(.*?)"\)', code["python"]):
        download_tokenizer(model)
    (tmp_path / "page.py").write_text(code["python"])
    script = f'cd "$0"\n{SETTING_UP.sub("", code["sh"])}python page.py'
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PET_LOCAL_ADDR": "127.0.0.1"}

    printed = run(["bash", "-ec", script, tmp_path], tmp_path / "output.txt", env | {"COLUMNS": "120"})

    shown = (re.escape(line.strip()).replace(r"\.\.\.", "[^\n]*") for line in code["text"].splitlines())
    place = 0
    for line in shown:
        found = re.compile(line).search(printed, place)
        assert found, f"{line} is not in:\n{printed[place:]}"
        place = found.end()
    assert "Warning" not in printed


def test_the_map_for_llavas_rows_lets_those_with_and_without_an_image_share_a_batch(tmp_path):
    rows = [{"conversations": [], "image": "docs/contact-sheet.png"}, {"conversations": [], "model": ""}]
    (tmp_path / "llava.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stage = re.search(r"LLaVA's text-only.*`(\.map.*)`", (ROOT / "docs/tasks/rows-with-files.md").read_text())[1]

    source = eval(f"source{stage}", {"source": Shards(tmp_path / "llava.jsonl", shuffle=False)})
    source = source.fetch("images", root=ROOT).decode_image("images", 8, to="images")
    [batch] = Loader(Mix([source], [2], collate_fn=Collate(lists=["images"])))

    assert list(map(len, batch["images"])) == [1, 0]
