"""The manual's links lead somewhere, and its reference is whole and true."""

import inspect
import re

import pytest

import streammix
from streammix import Loader, Mix, Schedule, Shards, Stream, errors
from streammix.errors import ConfigError
from tests.docs.pages import FENCED, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("shards/*.md")]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def prose(page):
    return FENCED.sub("", page.read_text())


def links_of(page):
    for target in re.findall(r"\]\((?!https?://)(.*?)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page.name, path.name, anchor)
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_every_page_is_listed_in_the_readme_or_the_reference():
    listed = {path for page in ("README.md", "docs/reference.md") for path, _ in links_of(ROOT / page)}
    assert set(PAGES[1:]) - listed == set()


def test_the_files_that_the_architecture_names_are_there():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not (ROOT / "streammix" / name).exists() and not (ROOT / name).exists()] == []


def test_the_reference_has_every_public_name_method_and_argument():
    pages = {path for path, _ in links_of(ROOT / "docs/reference.md") if path.parent.name == "docs"}
    code = " ".join(re.findall(r"```.*?```|`.*?`", "".join(page.read_text() for page in pages), re.DOTALL))
    names = set(errors.__all__)
    for name in streammix.__all__:
        assert f"`{name}`" in REFERENCE
        public = getattr(streammix, name)
        for member, function in [("__init__", public)] if inspect.isfunction(public) else inspect.getmembers(public):
            ours = inspect.isroutine(function) and (function.__module__ if hasattr(function, "__module__") else "")
            if str(ours).startswith("streammix") and (member == "__init__" or not member.startswith("_")):
                options = inspect.signature(function).parameters.values()
                names |= {member, *(one.name for one in options if one.default is not one.empty)}
    assert names - set(re.findall(r"\w+", code)) == {"__init__"}


def digits(**options):
    return Shards(ROOT / "shards/printed", **options)


def tokens():
    return digits().map(lambda sample: {"ids": [1, 2, 3]})


def length(sample):
    return 1


RAMP = {"weights": Schedule({0: [1, 1], 3: [1, 2]}, ramp=True)}
# A feature: what makes a source, and the mix's options.
ROWS = {
    "counted `Shards`, `join`": (lambda: digits().join(digits()), {}),
    "a map-style dataset": (lambda: range(200), {}),
    "`index=False`": (lambda: digits(index=False), {}),
    '`select`, `on_error="skip"`': (lambda: digits(on_error="skip").select(bool), {}),
    "`flat_map`, `pack_tokens`": (lambda: tokens().flat_map(lambda one: [one]).pack_tokens(4, field="ids"), {}),
    "`whole=True`": (lambda: tokens().pack_tokens(4, field="ids", whole=True), {}),
    "`shuffle`": (lambda: digits().shuffle(20), {}),
    "`sort_by`": (lambda: digits().sort_by(length), {}),
    "`group_by`": (lambda: digits().group_by(length), {}),
    "`Stream(split=True)`": (lambda: Stream(range(200), split=True), {}),
    "`ramp=True`": (digits, RAMP),
    "`one_source`": (digits, {"one_source": True}),
    "`batch_length`": (lambda: digits().sort_by(length), {"batch_length": 4}),
    "`set_weights`": (digits, {"steered": True}),
}
COLUMNS = {
    "no `steps_per_epoch`": {"steps_per_epoch": None},
    '`until="once"` on several ranks': {"until": "once", "steps_per_epoch": None, "rank": 0, "world_size": 2},
    "`batch_length`": {"batch_length": 4},
    "`one_source`": {"one_source": True},
    "`set_weights`": {"steered": True},
}


def loader_of(make, steered=False, sort=False, **options):
    sources = [make().sort_by(length) if sort and not isinstance(make(), range) else make() for _ in range(2)]
    loader = Loader(Mix(sources, **{"weights": [1, 1], "batch_size": 4, "steps_per_epoch": 9} | options))
    if steered:
        loader.set_weights([1, 3])
    next(iter(loader))
    return loader


def outcome(make, options):
    for cell, remedy in (("yes", {}), ("with `pad=False`", {"pad": False}), ("with `sort_by`", {"sort": True})):
        try:
            loader_of(make, **options, **remedy).close()
        except ConfigError:
            continue
        return cell
    return "no"


def by_the_rules(row, column):
    """As "Which features combine" has them."""
    if column == "no `steps_per_epoch`":
        has_no_count = ("`index=False`", "`Stream(split=True)`", "`flat_map`, `pack_tokens`", "`whole=True`")
        return "no" if row in (*has_no_count, "`batch_length`") else "yes"
    if column == '`until="once"` on several ranks':
        special = {"counted `Shards`, `join`": "yes", "a map-style dataset": "yes", "`set_weights`": "no"}
        return special.get(row, "with `pad=False`")
    if column == "`batch_length`":
        special = {"`sort_by`": "yes", "`group_by`": "no", "`whole=True`": "no", "a map-style dataset": "no"}
        return special.get(row, "with `sort_by`")
    return "yes"


@pytest.mark.parametrize("row", ROWS)
def test_features_combine_as_the_reference_says(row):
    make, options = ROWS[row]
    columns = [column for column in COLUMNS if column != row]
    found = {column: outcome(make, options | COLUMNS[column]) for column in columns}
    assert found == {column: by_the_rules(row, column) for column in columns}
