"""webdataset is the reference for sound shards. For damaged ones it is the samples that were written."""

import gzip
import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.memory import URL, read_by_blocks, read_by_index, read_whole
from tests.support.shards import tar_bytes

FORMATS = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
FOLDERS = ["", "./", "v1.2/", "deep/" * 25, "bücher/"]
STEMS = ["s", "né", "\udcff\udcfe", "with space ", "long" * 30]
FIELDS = ["cls", "txt", "JPG", "Left.png", "x" * 110]
SIZES = st.sampled_from([0, 0, 1, 100, 511, 512, 513, 1500, 9000])
BLOCKS = st.integers(1, 40).map(lambda records: 512 * records)
CHUNKS = st.sampled_from([1, 511, 512, 1000, 4096, 30_000, 1 << 20])
EXAMPLES = pytest.mark.parametrize("examples", [30, pytest.param(400, marks=pytest.mark.slow)])


def folder(name):
    info = tarfile.TarInfo(name)
    info.type = tarfile.DIRTYPE
    return info


@st.composite
def shards(draw, same_fields=False):
    format, members = draw(FORMATS), []
    fits = format != tarfile.USTAR_FORMAT  # the last stem and field are too long for ustar
    plain = draw(st.booleans())  # long runs of short names take the fast path
    stems = st.sampled_from(STEMS[:1] if plain else STEMS if fits else STEMS[:-1])
    extras = st.lists(st.sampled_from(FIELDS[1:] if fits and not plain else FIELDS[1:-1]), unique=True, max_size=3)
    fields = draw(extras)
    for number in range(draw(st.integers(0, 30))):
        key = f"{'' if plain else draw(st.sampled_from(FOLDERS))}{draw(stems)}{number}"
        for field in ["cls", *(fields if same_fields else draw(extras))]:
            members.append((f"{key}.{field}", ((b"%d," % len(members)) * 5000)[: draw(SIZES)]))
            members += draw(st.sampled_from([[]] * 9 + [[folder("a.dir")], [("README", b"r" * 700)], [("__m__", b"")]]))
    return tar_bytes(members, format, draw(st.sampled_from([0, 1.5])))


def reference(data):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    return list(group_by_keys(tar_file_expander([{"url": URL, "stream": io.BytesIO(data)}])))


@pytest.mark.slow
@EXAMPLES
def test_every_way_of_reading_gives_webdatasets_samples(examples):
    @settings(max_examples=examples)
    @given(shards(), BLOCKS, CHUNKS, st.sampled_from([1024, 20_000]))
    def check(data, block, chunk, typical):
        expected = reference(data), []
        assert read_whole(data, chunk) == expected
        assert read_whole(gzip.compress(data, 1), chunk) == expected
        assert read_by_blocks(data, block, typical) == expected
        assert read_by_index(data) == expected

    check()


@EXAMPLES
def test_damage_is_reported_and_costs_only_the_samples_next_to_it(examples):
    @settings(max_examples=examples)
    @given(shards(same_fields=True), BLOCKS, CHUNKS, st.sampled_from(["cut", "flip", "zero", "noise"]), st.data())
    def check(data, block, chunk, kind, more):
        written = reference(data)
        members = tarfile.TarFile(fileobj=io.BytesIO(data), errors="surrogateescape").getmembers()
        if not members:
            return
        member = more.draw(st.sampled_from(members))
        at = more.draw(st.sampled_from([member.offset, member.offset_data - 512]))
        if kind == "cut":
            damaged = data[: more.draw(st.integers(at, member.offset_data + member.size))]
        else:
            flipped = bytes([data[at] ^ 1]) + data[at + 1 : at + 512]
            damaged = data[:at] + {"flip": flipped, "zero": bytes(512), "noise": b"\xa5" * 512}[kind] + data[at + 512 :]
        for samples, problems in read_whole(damaged, chunk), read_by_blocks(damaged, block), read_by_index(damaged):
            assert samples == [sample for sample in written if sample in samples]
            # A zeroed last header without data reads as the end marker.
            assert len(problems) == 1 or (kind == "zero" and member is members[-1])
            assert kind == "cut" or len(samples) >= len(written) - 4

    check()
