import inspect
from collections import Counter
from pathlib import Path

import pytest

from streammix import Cache, Limits, Loader, Mix, Schedule, Shards, balance
from streammix.errors import ConfigError
from streammix.spec.mixfile import read_mix_file
from streammix.spec.mixfile.keys import BALANCE, JOIN, SOURCE, STAGES, TOP
from tests.support.runs import keys_of, take
from tests.support.shards import write_source

STORED = Path(__file__).parents[1] / "stored"
SHARDS = Path(__file__).parents[2] / "shards"
ONE = '[sources.a]\nurls = "a"\ncount = 3\n'
TWO = ONE + '[sources.b]\nurls = "b/*.tar"\ncount = 1\n'
BARE = '[sources.a]\nurls = "a"\n[sources.b]\nurls = "b"\n'


@pytest.fixture
def saved(tmp_path):
    folder = tmp_path / "run [1]"  # which a glob would take for a set of characters
    write_source(folder / "a", [20, 20])
    write_source(folder / "b", [10])

    def save(text):
        (folder / "mix.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return folder / "mix.toml"

    return save


def compositions(mix, steps):
    return [dict(Counter(batch["__source__"])) for batch in take(Loader(mix), steps)]


def test_the_stored_example_reads_as_it_always_has():
    read = read_mix_file(STORED / "mix-format-1.toml")
    assert read.options == {
        "counts": Schedule({0: {"photos": 126}, 1000: {"photos": 84, "drawings": 42}}),
        **{"seed": 7, "steps_per_epoch": 10_000, "until": "shortest", "batch_size": 126, "lanes": 4},
        **{"rank": 1, "world_size": 2, "buffer": "64MB", "by_source": True},
    }
    sizes = {"member_bytes": 4 * 10**9, "header_bytes": 2048, "expanded_bytes": 2**20, "urls": 50_000}
    assert read.sources["photos"] == {
        "urls": ["s3://data/photos/{0000..9999}.tar"],
        **{"shuffle": False, "index": f"{STORED}/indexes/photos", "fields": ["jpg;png", "cls"], "on_error": "skip"},
        "storage_options": {"anon": True, "client_kwargs": {"region_name": "eu-west-1"}},
        "cache": Cache("/scratch/shards", "500GB"),
        "limits": Limits(retry_seconds=600, stall_seconds=2.5, skip_count=10, skip_share=0.5, **sizes),
    }
    drawings = {"urls": [f"{STORED}/drawings/*.tar", "/data/more.tar"], "index": True, "cache": Cache(STORED / "cache")}
    assert read.sources["drawings"] == drawings


def test_every_plain_option_can_be_written_in_a_file():
    def lacking(function, keys):
        return inspect.signature(function).parameters.keys() - {"self", *keys}

    assert lacking(Mix, TOP) == {"counts", "weights", "collate_fn"}
    assert lacking(Shards, SOURCE) == {"seed", "rank", "world_size"}
    assert (lacking(balance, BALANCE.keys), lacking(Shards.join, JOIN.keys)) == (set(), {"other"})
    functions = {"decode": {"handlers", "allow_pickle"}, "sort_by": {"length"}, "group_by": {"key"}}
    for name, table in STAGES.items():
        assert lacking(getattr(Shards, name), table.keys) == functions.get(name, set())


def test_the_shipped_file_gives_the_batches_of_the_same_mix_in_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = {"handwritten": 84, "printed": 42}
    written = Mix({name: Shards(SHARDS / name) for name in counts}, counts, collate_fn=list)
    assert take(Loader(Mix.from_file(SHARDS / "mix.toml", collate_fn=list)), 10) == take(Loader(written), 10)


def test_a_schedule_changes_the_counts_at_its_steps(saved):
    changes = "[[schedule]]\nstep = 3\ncounts = { b = 2 }\n[[schedule]]\nstep = 2\ncounts = { a = 1, b = 1 }\n"
    expected = [{"a": 3, "b": 1}, {"a": 3, "b": 1}, {"a": 1, "b": 1}, {"b": 2}]
    assert compositions(Mix.from_file(saved(TWO + changes)), 4) == expected


def test_weights_share_the_batch_size(saved):
    text = "batch_size = 8\n" + TWO.replace("count", "weight") + "[[schedule]]\nstep = 1\nweights = { b = 0.5 }\n"
    assert compositions(Mix.from_file(saved(text)), 2) == [{"a": 6, "b": 2}, {"b": 8}]


def test_stages_apply_to_their_own_source(saved):
    stages = {"a": lambda source: source.decode().select(lambda sample: sample["cls"] == 1)}
    batch = next(iter(Mix.from_file(saved(TWO), stages, collate_fn=list)))
    assert [sample["cls"] for sample in batch] == [1, 1, 1, b"0"]


def test_overrides_replace_what_they_contradict(saved):
    counted = saved("steps_per_epoch = 99\n" + TWO)
    assert compositions(Mix.from_file(counted, weights=[1, 1], batch_size=2), 1) == [{"a": 1, "b": 1}]
    assert len(set(keys_of(Mix.from_file(counted, until="once", collate_fn=list)))) == 50
    weighted = saved("batch_size = 8\n" + TWO.replace("count", "weight"))
    assert compositions(Mix.from_file(weighted, counts=[0, 5]), 1) == [{"b": 5}]
    in_turns = saved("one_source = true\n" + TWO.replace("count", "weight = 1\ncount"))
    assert compositions(Mix.from_file(in_turns, weights=[1, 0]), 1) == [{"a": 3}]
    assert compositions(Mix.from_file(in_turns, weights=[0, 1], batch_size=7), 1) == [{"b": 7}]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"A": lambda source: source}, "Did you mean 'a'"),
        ({"a": lambda source: None}, "returned None"),
        (lambda source: source, "dict of source name to function"),
    ],
)
def test_wrong_stages_are_refused(saved, stages, message):
    with pytest.raises(ConfigError, match=message):
        Mix.from_file(saved(TWO), stages)


def test_a_missing_shard_names_its_source(saved):
    with pytest.raises(ConfigError, match=r"^a: .*gone matches no file"):
        Mix.from_file(saved(ONE.replace('"a"', '"gone"')))


def test_a_file_saved_on_windows_reads_the_same(saved):
    assert read_mix_file(saved(b"\xef\xbb\xbf" + TWO.replace("\n", "\r\n").encode())) == read_mix_file(saved(TWO))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sead = 1\n" + ONE, "sead is not a known key. Did you mean 'seed'?"),
        (ONE.replace("count", "cuont"), "sources.a.cuont is not a known key. Did you mean 'count'?"),
        (ONE.replace("urls", "URLS"), "Did you mean 'urls'?"),
        (
            ONE + "limits = { retry_second = 1 }",
            "sources.a.limits.retry_second is not a known key. Did you mean 'retry",
        ),
        (ONE + "limits = { skip_share = 2 }", "sources.a.limits: skip_share must be a number from 0 to 1"),
        (ONE + 'cache = { folder = "c", size = "big" }', "sources.a.cache: The cache's size must be"),
        (ONE + 'cache = "s3://cache"', "sources.a.cache needs a folder on a local disk"),
        (ONE + "steps_per_epoch = 5", "move it to the top of the file"),
        ('on_error = "skip"\n' + ONE, "It belongs to a source"),
        (ONE + 'map = "augment"', "A mix file runs no code"),
        (ONE + "decode = { allow_pickle = true }", "A mix file runs no code"),
        (ONE + "pack_tokens = { length = 8 }", "sources.a.pack_tokens needs field, as in { length = 4096"),
        (ONE + 'sort_by = "txt"\npool = 5', "It belongs in shuffle or sort_by or group_by = { ... }"),
        (ONE + 'sort_by = "txt"\ngroup_by = "cls"', "a source has one pool"),
        (ONE + "shuffle = 1000", "or a table such as { pool = 1000 }"),
        (ONE + 'join = [{ urls = "b" }, { on = "key" }]', "sources.a.join[2] needs urls"),
        (ONE + 'join = { urls = "b", missing = "dorp" }', "Did you mean 'drop'?"),
        ("ramp = true\n" + ONE, "Add a [[schedule]]"),
        ("ramp = true\n" + ONE + "[[schedule]]\nstep = 5\ncounts = { a = 1 }", "Give weights and batch_size"),
        ("temperature = 2\n" + ONE, "It belongs in balance = { ... }"),
        (
            "balance = { sizes = { a = 5 }, total = 5 }\n" + ONE,
            "balance gives the weights, but here is sources.a.count",
        ),
        ("balance = { sizes = { aa = 5 }, total = 5 }\n" + BARE, "balance.sizes.aa is not a source"),
        ("balance = { sizes = { a = 5 }, total = 5 }\n" + BARE, "sources.b has no size in balance"),
        ("balance = { sizes = { a = 5, b = 1 }, total = 9, max_passes = 1 }\n" + BARE, "balance: The sources give 6"),
        ("balance = {}\n" + BARE, "balance needs sizes and total"),
        ("one_source = true\n" + TWO, "sources.a has no weight"),
        ("one_source = true\n" + ONE + "[[schedule]]\nstep = 5\ncounts = { a = 1 }", "Make schedule[1].counts weights"),
        ("batch_length = 9\n" + ONE, "With batch_length the lengths decide the counts"),
        (ONE.replace("3", '"3"'), 'but is "3". Write it without quotes.'),
        (ONE.replace("3", "0.5"), "sources.a.count must be a whole number, 0 or more (for other shares, use weight)"),
        (ONE.replace("3", "true"), "but is true"),
        (ONE.replace("3", "0"), "Every count is 0"),
        (ONE.replace('"a"', "[]"), "sources.a.urls must be a string or a list of strings"),
        (ONE.replace('urls = "a"', ""), "sources.a has no urls"),
        (ONE.replace("count = 3", ""), "sources.a has no count or weight"),
        (ONE.replace("count", "weight"), "weights need batch_size"),
        (ONE + "weight = 1", "sources.a.count and sources.a.weight"),
        (ONE + 'on_error = "skp"', "Did you mean 'skip'?"),
        (ONE.replace("[sources.a]", "[[sources]]"), "written [sources.NAME]"),
        (ONE.replace("[sources.a]", "[sources]"), "sources.urls must be a table"),
        ('buffer = "lots"\n' + ONE, "buffer must be a number of bytes"),
        (
            ONE + "[[schedule]]\nstep = 5\ncounts = { aa = 1 }",
            "schedule[1].counts.aa is not a source. Did you mean 'a'",
        ),
        (ONE + "[[schedule]]\nstep = 0\ncounts = { a = 1 }", "schedule[1] is a second entry for step 0"),
        (ONE + "[[schedule]]\ncounts = { a = 1 }", "schedule[1] needs a step"),
        ("format = 2\nnew = 1\n" + ONE, "it has format 2, but this release reads format 1. Upgrade"),
        (ONE.replace('"a"', "a"), "not valid TOML: Invalid value (at line 2, column 8)"),
        ("x = " + "[" * 5000, "not valid TOML"),
        (ONE.encode("utf-16"), "Save it as UTF-8"),
        ("", "it has no source"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_mistake_names_the_file_the_place_and_the_fix(saved, text, message):
    with pytest.raises(ConfigError) as refusal:
        read_mix_file(path := saved(text))
    assert str(refusal.value).startswith(f"{path}: ")
    assert message in str(refusal.value)


@pytest.mark.parametrize("line", ['storage_options = "hunter2"', 'shuffle = "https://host/a.tar?sig=hunter2"'])
def test_no_message_shows_a_secret(saved, line):
    with pytest.raises(ConfigError) as refusal:
        read_mix_file(saved(ONE + line))
    assert "hunter2" not in str(refusal.value)
