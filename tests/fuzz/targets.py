"""What the fuzzers run. Each takes any bytes, and must end with no exception but ours and no wrong answer."""

import gzip
import json
import struct
import tarfile
import warnings
from contextlib import suppress
from functools import cache
from itertools import islice
from unittest.mock import patch

from msgspec.structs import replace

from streammix.catalog.index import Index
from streammix.catalog.tables import IndexFolder, encode_manifest, scan
from streammix.errors import ShardError, StreamMixError
from streammix.formats.jsonl import JsonLines
from streammix.formats.protocol import Bench, Block
from streammix.formats.tar.format import Tar
from streammix.plan.blueprint import Blueprint, Topology
from streammix.plan.deal import Cursor, Place
from streammix.plan.itinerary import Itinerary
from streammix.plan.layout import Facts
from streammix.plan.recipe import Recipe, Schedule
from streammix.plan.resuming import resume
from streammix.plan.state import load_state, seal
from streammix.settings import Limits
from tests.fuzz.batches import batches_seeds, check_batches
from tests.support.memory import (
    URL,
    MemoryStore,
    check_offsets,
    indexed_samples,
    read_by_blocks,
    read_by_index,
    read_whole,
)
from tests.support.shards import tar_bytes

LIMITS = Limits(member_bytes="1MB", header_bytes="64kB")
MEMBERS = [("d/a.cls", b"1"), ("d/a.txt", b"x" * 600), ("d/._b.cls", b""), ("b.cls", b"2"), ("b.txt", b"")]


def with_sound_checksums(tar: bytes) -> bytes:
    """Hardly any mutated header would pass otherwise. One whose last byte is odd stays damaged."""
    mended = bytearray(tar)
    for at in range(0, len(tar) - 511, 512):
        if (tar[at + 257 : at + 262] == b"ustar" or tar[at + 154 : at + 156] == b"\0 ") and not tar[at + 511] & 1:
            mended[at + 148 : at + 156] = b"%06o\0 " % (sum(tar[at : at + 148] + tar[at + 156 : at + 512]) + 256)
    return bytes(mended)


def check_tar(data: bytes) -> None:
    """The last two bytes choose a way to read, and its sizes. On a sound shard it must agree with reading it whole."""
    tar, (chunk, choice) = with_sound_checksums(data[:-2]), data[-2:].rjust(2)
    way, block = choice % 4, 512 * (1 + choice // 4 % 8)
    if way == 0:
        check_offsets(tar, block, 512 * (1 + chunk % 8), LIMITS)
        return
    whole = None
    with suppress(StreamMixError):
        whole = read_whole(tar, limits=LIMITS)
    if way < 3:
        with suppress(StreamMixError):
            found = read_by_blocks(tar, block, 1024, LIMITS) if way == 1 else read_whole(tar, 300 + 16 * chunk, LIMITS)
            assert not whole or whole[1] or found == whole
    elif whole:
        indexed = read_by_index(tar, LIMITS)[0]
        assert indexed == whole[0] or (not indexed and "decompress" in "".join(whole[1]))


def tar_seeds() -> list[bytes]:
    """Short ones, since libFuzzer makes no input longer than the longest seed, and the time goes by the length."""
    link, folder, sized = tarfile.TarInfo("c.lnk"), tarfile.TarInfo("e"), tarfile.TarInfo("f.bin")
    link.type, link.linkname, folder.type, sized.pax_headers = (
        tarfile.LNKTYPE,
        "l" * 120,
        tarfile.DIRTYPE,
        {"size": "0"},
    )
    odd = [folder, ("é" * 60 + ".txt", b"long"), sized, link]
    tars = [
        tar_bytes(MEMBERS[:2]),
        tar_bytes(MEMBERS, mtime=0),
        tar_bytes(odd),
        tar_bytes(odd, tarfile.GNU_FORMAT),
        tar_bytes([(f"{number // 2}.{number % 2}", b"") for number in range(10)], tarfile.USTAR_FORMAT),
        tar_bytes([("a.tar", tar_bytes(MEMBERS[:2], mtime=0)[:2560]), *MEMBERS[3:]], mtime=0),
    ]
    tars = [tar[: -(-len(tar.rstrip(b"\0")) // 512) * 512 + 1024] for tar in tars]
    tars += tars[3][:2048] + bytes(1024) + tars[4][-3072:], gzip.compress(tars[0], mtime=0)
    return [tar + bytes([65, 12 + way]) for tar in tars for way in range(4)]


def _json_rows(data: bytes) -> list[dict]:
    """By Python's own parser, a line at a time."""
    rows, start = [], 0
    for line in data.split(b"\n"):
        with suppress(ValueError, RecursionError):
            if type(row := json.loads(line.decode("utf-8-sig"))) is dict:
                rows.append(row | {"__key__": f"shard.tar:{start}", "__url__": URL})
        start += len(line) + 1
    return rows


def _as_text(rows: list[dict]) -> str:
    """So that NaN equals itself, and a whole number in an array of floats the number that was written."""

    def number(text: str) -> float | int:
        return int(value) if (value := float(text)).is_integer() else value

    return repr(json.loads(json.dumps(rows, default=lambda array: array.tolist()), parse_float=number))


def check_jsonl(data: bytes) -> None:
    """The last two bytes choose the sizes of chunks and blocks. Every way to read must give the rows that json does."""
    data, (chunk, block), format = data[:-2], data[-2:].rjust(2), JsonLines()
    store = MemoryStore({URL: data}, LIMITS)
    file = store.stat(URL)
    with suppress(ShardError, RecursionError):  # a line over the limit; a row too deep to compare
        founds = list(format.read(store, file, 16 + 4 * chunk))
        rows, problems = (
            _as_text([row for one in founds for row in one.samples()]),
            [text for one in founds for text in one.problems()],
        )
        if not format.is_whole(store, file):
            size = max(1 + block, len(data) // 16)
            blocks = [Block(file, start, min(len(data), start + size)) for start in range(0, len(data), size)]
            parts = [part for [part] in format.read_blocks(Bench(store, chunk), blocks)]
            assert _as_text([row for part in parts for row in part.samples()]) == rows == _as_text(_json_rows(data))
            assert [problem for part in parts for problem in part.problems()] == problems
        entry, table = scan(store, format, file, "shard.tar", int)
        index = Index(format, [file], [entry], [IndexFolder("/index")], {entry.table: table})
        if 0 < entry.samples <= 8:
            assert _as_text(indexed_samples(store, index)) == rows


def jsonl_seeds() -> list[bytes]:
    lines = b'\xef\xbb\xbf{"a": [1, 2.5e3], "b": "\\ud83d\xc3\xa9"}\r\n\n{"a": [NaN], "c": {}}\n[1]\n{"a": [7, -0]}'
    return [
        data + b"\1\5"
        for data in (
            lines,
            gzip.compress(lines, mtime=0),
            b'[{"a": 1}]',
            b'{"a": [1e400, 18446744073709551615]}\n' * 20,
        )
    ]


@cache
def _indexed_shard():
    shard = tar_bytes([*MEMBERS, ("c.cls", b"3"), ("c.txt", b"z")])
    store = MemoryStore({URL: shard})
    return shard, *scan(store, Tar(), store.stat(URL), "shard.tar", int), read_whole(shard)[0]


def check_index(data: bytes) -> None:
    """A manifest, a newline and a table. Whatever samples they lead to must be the shard's own, whole and once."""
    manifest, _, table = data.partition(b"\n")
    shard, _, _, samples = _indexed_shard()
    folder, store = IndexFolder("/index"), MemoryStore({URL: shard, "/index/manifest.json": manifest})
    with suppress(StreamMixError):
        for entry in folder.manifest(store).values():
            store.contents[folder.table(entry).url] = table
            index = Index(Tar(), [store.stat(URL)], [entry], [folder], {})
            with suppress(StreamMixError):
                assert len(index.keys(store, 0)) == entry.samples
            found = indexed_samples(store, index)
            assert found == [sample for sample in samples if sample in found]


def index_seeds() -> list[bytes]:
    _, entry, table, _ = _indexed_shard()
    other = replace(entry, name="other.tar", compressed=True, damaged=1, problem=" is cut")
    return [encode_manifest(entries) + b"\n" + table for entries in ([entry], [entry, other], [])]


_FACTS = {
    "counted": Facts("counted", "a", True, samples=50, shards=2, size=102_400, typical=2048),
    "filtered": Facts("counted", "b", samples=3, shards=1, size=10_240, typical=2048, whole=True),
    "blocks": Facts("uncounted", "c", shards=3, size=512_000, typical=2048),
    "whole": Facts("uncounted", "d", shards=1, size=51_200, typical=2048, whole=True),
    "stream": Facts("stream", "e"),
}
_RECIPES = [([5, 1],), (None, Schedule({0: [0.5, 3], 9: [0, 1]}), 7), (None, [2, 1], 4), ([1, 2],)]
_TOPOLOGIES = [Topology(0, 1, 2), Topology(1, 2, 1), Topology(0, 1, 1), Topology(2, 3, 1)]
_EDIT = struct.Struct("<HBq")
_ODD_VALUES = [
    None,
    True,
    "",
    "stream",
    "counted",
    "uncounted",
    "private",
    1.5,
    float("nan"),
    [],
    {},
    [[]],
    [0],
    10**30,
]


@cache
def _blueprint(source: str, recipe: int) -> Blueprint:
    """Of that source, and one that costs little to plan."""
    facts = {source: _FACTS[source], "other": Facts("stream", "f")}
    return Blueprint(facts, Recipe.of(list(facts), *_RECIPES[recipe]), 0, 40_000, None, 20, "longest")


@cache
def _saved_state(source: str, recipe: int, dealt_again: bool) -> str:
    """Saved within a window, or after that was dealt to three lanes."""
    blueprint = _blueprint(source, recipe)
    cursors = {lane: dict.fromkeys(blueprint.sources, Cursor(Place(lane, 0, 0), 1, 0, True)) for lane in range(2)}
    state = replace(blueprint.start(_TOPOLOGIES[0]).moved(cursors), step=4, batch=4, epoch_step=4, epoch_length=20)
    return json.dumps(seal(resume(blueprint, state, Topology(0, 1, 3)) if dealt_again else state))


def _slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def check_state(data: bytes) -> None:
    """Two bytes choose a real state and how it resumes. The rest are edits to it, after which it is sealed again."""
    (kind, choice), edits = data[:2].ljust(2), data[2 : 2 + (len(data) - 2) // _EDIT.size * _EDIT.size]
    source = list(_FACTS)[kind % len(_FACTS)]
    body = json.loads(_saved_state(source, choice & 3, bool(choice & 4)))
    del body["checksum"]
    slots = list(_slots(body))
    for place, how, number in islice(_EDIT.iter_unpack(edits), 12):
        node, key = slots[place % len(slots)]
        with suppress(LookupError):  # an earlier edit has removed it
            if how % 8 == 0:
                node[key] = _ODD_VALUES[number % len(_ODD_VALUES)]
            elif how % 8 == 1:
                del node[key]
            else:
                node[key] = number >> (0, 0, 0, 4, 24, 44, 56, 61)[how % 8]
    # Work just within the real limit ends, but takes so long under atheris that it would pass for a hang.
    with patch("streammix.plan.itinerary.MOST_OPEN_PASSES", 100):
        resume_and_walk(seal(body, 2), source, choice >> 3 & 3, _TOPOLOGIES[choice >> 5 & 3])


def resume_and_walk(stored: dict, name: str, recipe: int, topology: Topology) -> None:
    with suppress(StreamMixError), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        state = resume(_blueprint(name, recipe), load_state(stored), topology)
        source = state.sources[name]
        for lane in state.lanes_of(topology.rank):
            place = source.cursors.get(lane, Cursor()).place
            for _, piece in islice(
                Itinerary(source.layout, source.deal, share=source.shares.get(lane)).windows(lane, place), 3
            ):
                assert 0 <= piece.start < piece.stop <= source.layout.units


def state_seeds() -> list[bytes]:
    return [bytes([choice, choice]) + _EDIT.pack(17 * choice, 7, 0) * (choice % 3) for choice in range(128)]


TARGETS = {
    "tar": (check_tar, tar_seeds),
    "jsonl": (check_jsonl, jsonl_seeds),
    "index": (check_index, index_seeds),
    "state": (check_state, state_seeds),
    "batches": (check_batches, batches_seeds),
}
