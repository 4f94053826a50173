"""The manual's examples, run as they are written."""

import re
from pathlib import Path

from streammix.spec.mixfile import keys, read_mix_file

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_manual_shows_what_plan_prints(run, monkeypatch):
    command, _, printed = blocks("cli.md", "console")[0].partition("\n")
    monkeypatch.chdir(ROOT)
    assert run(*command.split()[2:]).out == printed


def test_the_mix_files_of_the_manual_work(tmp_path, monkeypatch):
    names = [["photos", "drawings"], ["speech", "chat", "photos"], ["web", "books"], ["en", "sw"]]
    for text, expected in zip(blocks("mix-files.md", "toml"), names, strict=True):
        (tmp_path / "mix.toml").write_text(text)
        assert list(read_mix_file(tmp_path / "mix.toml").sources) == expected
    monkeypatch.chdir(ROOT)
    exec(blocks("mix-files.md", "python")[0], made := {})
    assert made["images"].shape == (126, 3, 8, 8)


def test_the_manual_has_every_key_of_a_mix_file():
    tables = [keys.TOP, keys.SOURCE, *(table.keys for table in (keys.JOIN, keys.BALANCE, *keys.STAGES.values()))]
    written = set(re.findall(r"`\[*(\w+)", (ROOT / "docs/mix-files.md").read_text()))
    assert {key for table in tables for key in table} - written == set()
