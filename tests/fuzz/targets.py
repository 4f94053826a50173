"""What the fuzzers run. Each takes any bytes, and must end with no exception but ours and no wrong answer."""

import gzip
import json
import tarfile
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from streammix.catalog.index import Index
from streammix.catalog.tables import IndexFolder, encode_manifest, scan
from streammix.errors import ShardError, StreamMixError
from streammix.formats.jsonl import JsonLines
from streammix.formats.protocol import Block, ReadContext
from streammix.formats.tar.format import Tar
from streammix.settings import Limits
from tests.fuzz.batches import batches_seeds, check_batches
from tests.fuzz.states import check_state, state_seeds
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
            parts = [part for [part] in format.read_blocks(ReadContext(store, chunk), blocks)]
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


TARGETS = {
    "tar": (check_tar, tar_seeds),
    "jsonl": (check_jsonl, jsonl_seeds),
    "index": (check_index, index_seeds),
    "state": (check_state, state_seeds),
    "batches": (check_batches, batches_seeds),
}
