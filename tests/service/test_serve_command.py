import os
import signal
import sys
from http.client import IncompleteRead

import pytest

from streammix import Loader, Mix, RemoteMix, Shards
from streammix.cli import main
from streammix.service.access import user_token, user_token_file
from tests.service.serving import metric, opened, port_of, serve_command
from tests.support.runs import take

PROGRAM = """
from streammix import Mix, Shards

LABELS = {{b"0", b"1", b"none"}}
a = Shards({folder!r} + "/a").select(lambda sample: sample["cls"] in LABELS and sample["txt"][:1] not in {{b"0", b"a"}})
b = Shards({folder!r} + "/b", index=False)
mix = Mix({{"a": a, "b": b}}, {{"a": 84, "b": 42}}, steps_per_epoch=1000, buffer="400kB", collate_fn=list)
"""


@pytest.mark.slow
def test_sigkill_and_a_restart_within_an_epoch_change_no_batch(folder, tmp_path):
    (tmp_path / "recipe.py").write_text(program := PROGRAM.format(folder=str(folder)))
    exec(program, local := {})
    with serve_command("recipe:mix", cwd=tmp_path) as (first, url):
        loader = Loader(RemoteMix(url, collate_fn=list), num_workers=2)
        batches = iter(loader)
        got = [next(batches) for _ in range(5)]
        first.send_signal(signal.SIGKILL)
        first.wait()
    with serve_command(f"{tmp_path}/recipe.py:mix", port=port_of(url)) as (second, _):
        with loader:
            while metric(url, "open_streams") < 2:
                got.append(next(batches))
            got += [next(batches) for _ in range(20)]
        with opened(url, "/v1/stream") as unfinished:
            second.send_signal(signal.SIGTERM)
            assert second.wait(60) == 0
            with pytest.raises((IncompleteRead, ConnectionError)):
                unfinished.read()
        printed = second.stderr.read()
        assert "Traceback" not in printed
        assert str(user_token_file()) in printed
        assert user_token() not in printed
    with Loader(local["mix"], num_workers=2) as unbroken:
        assert got == take(unbroken, len(got))


@pytest.mark.slow
def test_pairs_are_served_with_the_token_from_the_environment(folder):
    environment = os.environ | {"STREAMMIX_TOKEN": "dummy"}
    with serve_command(f"{folder}/a:5", f"{folder}/b:3", env=environment) as (server, url):
        got = list(RemoteMix(url, token="dummy"))
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
        assert "dummy" not in server.stderr.read()
    assert got == list(Mix({name: Shards(folder / name) for name in "ab"}, {"a": 5, "b": 3}))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        # The mix does not exist either, so nothing would listen even if the rule were lost.
        (["absent:mix", "--host", "0.0.0.0"], "needs a token"),
        (["absent:mix", "--host", ""], "needs a token"),
        (["absent:mix", "--max-memory", "lots"], "--max-memory must be"),
        (["absent:mix"], "no module 'absent'"),
        (["no_mix:number"], "must be a Mix, but is a int"),
        (["no_mix:mix"], "does not exist"),
        (["broken:mix"], "broken.py, line 2: ZeroDivisionError"),
        (["s3://bucket/photos"], "has no :COUNT"),
    ],
)
def test_a_mistake_ends_with_a_message(words, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "no_mix.py").write_text("number = 1")
    (tmp_path / "broken.py").write_text("\nmix = 1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="1"):
        main(["serve", *words])
    assert message in capsys.readouterr().err
