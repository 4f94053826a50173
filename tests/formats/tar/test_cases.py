"""The kinds of shard that users bring, through the public API, counted and uncounted."""

import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import tarfile
import zlib

import pytest
from PIL import Image

from streammix import Limits, Loader, Mix, Shards
from streammix.errors import SampleError, ShardError, StateError, StorageError
from tests.formats.tar.test_against_webdataset import folder, reference
from tests.support.runs import assert_resumes_at_every_step, keys_of, take
from tests.support.shards import tar_bytes

try:
    from compression import zstd
except ImportError:
    from backports import zstd

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def members(count, prefix="s", size=700):
    rng = random.Random(prefix)
    pairs = ([(f"{prefix}{n:03}.cls", b"%d" % n), (f"{prefix}{n:03}.txt", rng.randbytes(size))] for n in range(count))
    return [member for pair in pairs for member in pair]


def plain(samples):
    return sorted(sorted(item for item in one.items() if item[0] not in ("__url__", "__source__")) for one in samples)


def samples_of(*tars):
    return plain(sample for tar in tars for sample in reference(tar))


def special(name, kind, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def rewritten(tar, at, text):
    """With `text` at this place in every header."""
    data = bytearray(tar)
    for member in tarfile.TarFile(fileobj=io.BytesIO(tar)):
        header = memoryview(data)[member.offset : member.offset + 512]
        header[at : at + len(text)], header[148:156] = text, b" " * 8
        header[148:156] = b"%06o\0 " % sum(header)
    return bytes(data)


class Reader:
    def __init__(self, folder, index, buffer):
        self.folder, self.index, self.buffer = folder, index, buffer

    def loader(self, *tars, stages=lambda source: source, count=1, **options):
        self.folder.mkdir(exist_ok=True)
        for number, tar in enumerate(tars):
            (self.folder / f"{number}.tar").write_bytes(tar)
        source = stages(Shards(self.folder, index=self.index, **options))
        return Loader(Mix({"data": source}, [count], steps_per_epoch=1, buffer=self.buffer, collate_fn=list))

    def __call__(self, *tars, **options):
        """The samples of the first pass."""
        samples = []
        with self.loader(*tars, **options) as loader:
            while (batch := take(loader, 1)[0]) and loader.stats()["data/passes"] == 1:
                samples += batch
            self.skipped = loader.stats()["data/skipped"]
        return plain(samples)


@pytest.fixture(
    params=[(True, "100kB"), (False, "50kB"), pytest.param((False, 1), marks=pytest.mark.slow)],
    ids=["counted", "small-blocks", "smallest-blocks"],
)
def read(request, tmp_path):
    return Reader(tmp_path / "shards", *request.param)


def test_every_dialect_and_kind_of_name_reads_as_in_webdataset(read):
    short = [folder("./v1.2"), ("./v1.2/a.txt", b"a"), ("./v1.2/a.cls", b""), ("é.txt", b"e"), ("\udcff.txt", b"f")]
    long = [*short, ("d" * 120 + "/b.txt", b"b"), ("d" * 120 + "/b.cls", b"1"), *members(5)]
    tars = [tar_bytes(long, format) for format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT)]
    old = tar_bytes(short + members(5), tarfile.USTAR_FORMAT)
    tars += rewritten(old, 476, b"11213575217 11213575217 " + bytes(8) + b"tar\0"), rewritten(old, 257, bytes(8))
    assert read(*tars) == samples_of(*tars)


def test_macos_sidecars_are_left_out(read):
    names = ["d/._a.jpg", "d/a.jpg", "d/._a.txt", "d/a.txt", "d/.DS_Store"]
    tar = tar_bytes([(name, name.encode()) for name in names])
    assert read(tar) == [[("__key__", "d/a"), ("jpg", b"d/a.jpg"), ("txt", b"d/a.txt")]]


@pytest.mark.parametrize("with_plain", [False, True])
def test_compression_is_told_by_content(read, with_plain):
    tars = [tar_bytes(members(6, name)) for name in ("plain", "multi", *COMPRESSORS)]
    stored = [tars[0], gzip.compress(tars[1][:5000]) + gzip.compress(tars[1][5000:])]
    stored += [compress(tar) for compress, tar in zip(COMPRESSORS.values(), tars[2:], strict=True)]
    assert read(*stored[not with_plain :]) == samples_of(*tars[not with_plain :])


def test_a_name_that_begins_like_a_compressor_is_still_tar(read):
    tar = tar_bytes(members(3, "BZh"), tarfile.USTAR_FORMAT)
    assert read(tar) == samples_of(tar)


def test_concatenated_tars_give_the_samples_of_all(read):
    tars = [tar_bytes(members(count, size=size)) for count, size in [(7, 700), (1, 5), (1, 6), (4, 70)]]
    assert read(b"".join(tars)) == samples_of(*tars)


@pytest.mark.parametrize("inner", [tar_bytes(members(4, "inner")), b"." * 1024 + tar_bytes(members(1, "inner"))[:512]])
def test_a_tar_within_a_member_is_one_field(read, inner):
    tar = tar_bytes([(f"{number}.tar", inner) for number in range(5)])
    assert read(tar) == samples_of(tar)


def test_a_tar_within_a_late_member_is_one_field_or_an_error(read):
    tar = tar_bytes([*members(20), ("t.cls", b"0"), ("t.txt", tar_bytes(members(9, "inner"))), *members(5, "u")])
    if read.index:
        assert read(tar) == samples_of(tar)
    else:
        with pytest.raises(ShardError, match=r"0\.tar holds a tar.*index=True"):
            read(tar)


def test_a_sample_larger_than_the_buffer_is_served_once(read):
    tar = tar_bytes(members(15) + members(1, "t", 150_000) + members(5, "u"))
    assert read(tar) == samples_of(tar)


@pytest.mark.parametrize("count", [2, 60])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_unsorted_members_are_refused(read, count, on_error):
    with pytest.raises(ShardError, match=r"0\.tar is not sorted by sample.*--sort=name"):
        take(read.loader(tar_bytes(members(count)[::2] + members(count)[1::2]), on_error=on_error), 1)


def test_equal_keys_in_different_shards_are_fine(read):
    tar = tar_bytes(members(1))
    assert read(tar, tar) == samples_of(tar, tar)


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("s019.txt", b"again"), r"s019\.txt at byte .* twice"),
        (special("s019.jpg", tarfile.LNKTYPE, linkname="s000.txt"), r"s019\.jpg .*tar --hard-dereference"),
        (special("s019.jpg", tarfile.SYMTYPE, linkname="s000.txt"), r"s019\.jpg .*symbolic link"),
        (special("s019.jpg", tarfile.GNUTYPE_SPARSE), r"s019\.jpg .*sparse"),
        (special("Sparse.0/x", tarfile.REGTYPE, pax_headers={"GNU.sparse.name": "s019.jpg"}), r"s019\.jpg .*sparse"),
    ],
    ids=["twice", "hard-link", "symbolic-link", "gnu-sparse", "pax-sparse"],
)
def test_a_member_that_cannot_be_a_field_is_named_or_its_sample_skipped(read, member, message):
    tar = tar_bytes([*members(20), member, *members(3, "t")])
    with pytest.raises(ShardError, match=rf"^data: .*0\.tar: member {message}"):
        read(tar)
    assert read(on_error="skip") == samples_of(tar_bytes(members(19) + members(3, "t")))


def test_fields_are_lower_cased_and_begin_at_the_first_dot(read):
    tar = tar_bytes([("a.JPG", b"1"), ("a.Left.png", b"2")])
    assert read(tar, fields=["Jpg", "LEFT.PNG"]) == [[("__key__", "a"), ("jpg", b"1"), ("left.png", b"2")]]
    tar = tar_bytes([("take 2.0.mp3", b"0"), ("take 2.1.mp3", b"1")])
    assert read(tar) == [[("0.mp3", b"0"), ("1.mp3", b"1"), ("__key__", "take 2")]]


def test_a_missing_field_is_named_or_skipped(read):
    sound = [("a.cls", b"0"), ("a.jpg", b"j"), ("b.cls", b"1"), ("b.png", b"p")]
    with pytest.raises(SampleError, match=r"sample c of .*0\.tar.*'jpg;png', only \['cls', 'txt'\]"):
        read(tar_bytes([*sound, ("c.cls", b"2"), ("c.txt", b"t")]), fields=["cls", "jpg;png"])
    assert read(fields=["cls", "jpg;png"], on_error="skip") == samples_of(tar_bytes(sound))
    assert read.skipped >= 1


SAMPLE = 4608  # bytes of tar for one of `members`: cls ends at 2,048, and txt's payload starts at 3,584


@pytest.mark.parametrize("into", [0, 100, 1024, 1300, 2048, 2100, 3584, 4000])
def test_a_cut_shard_is_named_or_gives_the_samples_before_the_cut(read, into, caplog):
    size = 12 * SAMPLE + into
    with pytest.raises(ShardError, match=rf"0\.tar ends .* at byte {size:,}"):
        read(tar_bytes(members(20))[:size])
    assert read(on_error="skip") == samples_of(tar_bytes(members(12)))
    assert f"at byte {size:,}" in caplog.text


def test_a_sample_cut_inside_an_unusual_field_is_not_served(read):
    tar = tar_bytes([*members(9), ("s008.json", bytes(3000))])[: 9 * SAMPLE + 2048]
    assert read(tar, on_error="skip") == samples_of(tar_bytes(members(8)))


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_cut_compressed_shard_gives_every_sample_that_can_be_decompressed(read, name, caplog):
    # bzip2 and Zstandard decompress whole blocks, so the shard needs several.
    tar = tar_bytes(members(60, size=9000))
    stored = bz2.compress(tar, 1) if name == "bz2" else COMPRESSORS[name](tar)
    stored = stored[: len(stored) * 3 // 4]
    inflaters = {"gz": lambda: zlib.decompressobj(31), "bz2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}
    whole = len(inflaters.get(name, zstd.ZstdDecompressor)().decompress(stored)) // (3584 + 9216)
    assert whole > 30
    with pytest.raises(ShardError, match=r"0\.tar is cut short.* after byte \d"):
        read(stored)
    assert read(on_error="skip") == samples_of(tar_bytes(members(whole, size=9000)))
    assert "cut short" in caplog.text


def test_counting_leaves_out_a_compressed_shard_that_fails_its_checksum(tmp_path):
    read, sound, tar = Reader(tmp_path, True, "1MB"), tar_bytes(members(3, "t")), tar_bytes(members(9))
    stored = bytearray(gzip.compress(tar, 0))
    stored[4000] ^= 1  # within a payload
    with pytest.raises(ShardError, match=r"1\.tar is cut short or damaged.*CRC"):
        read(sound, stored)
    assert read(on_error="skip") == samples_of(sound)


@pytest.mark.parametrize("into", [0, 1024, 2048, 3072])
def test_a_damaged_header_is_named_or_costs_one_sample_at_most(read, into):
    tar, at = bytearray(tar_bytes(members(20))), 12 * SAMPLE + into
    tar[at + 3] ^= 1
    with pytest.raises(ShardError, match=rf"0\.tar has a damaged header at byte {at:,}"):
        read(tar)
    assert read(on_error="skip") == samples_of(tar_bytes(members(20)[:24] + members(20)[26 if into else 24 :]))


def test_a_member_that_lost_its_name_is_not_served_under_another(read):
    written = [(f"é{number}.txt", b"x") for number in range(9)]
    tar = bytearray(tar_bytes(written))
    tar[4 * 2048] ^= 1
    assert read(tar, on_error="skip") == samples_of(tar_bytes(written[:4] + written[5:]))


@pytest.mark.parametrize(
    ("content", "looks"),
    [
        (b"", "an empty file"),
        (b"<!DOCTYPE html><html>" + b"Not found " * 200, "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n", "a Git LFS pointer"),
    ],
    ids=["empty", "html", "lfs"],
)
def test_a_file_that_is_no_tar_is_described(read, content, looks):
    tar = tar_bytes(members(3))
    with pytest.raises(ShardError, match=rf"1\.tar .*{looks}"):
        read(tar, content, tar, tar)
    assert read(on_error="skip") == samples_of(tar, tar, tar)


@pytest.mark.parametrize(
    "listing",
    [
        b"data/0.tar\r\ndata/1.tar\r\n",
        b"\xef\xbb\xbfs3://bucket/{000..099}.tar.gz",
        b'["https://host/0.tar?sig=1", "https://host/1.tar?sig=2"]',
        b'{"shardlist": [{"url": "0.tar", "nsamples": 3}]}',
        b"# training data\nshards:\n" + b"  - /data/0.tgz\n" * 99,
    ],
    ids=["text", "braces", "json", "wids", "yaml"],
)
def test_a_list_of_shards_is_told_to_be_passed_as_one(read, listing):
    with pytest.raises(ShardError, match=r"looks like a list of shards, not a tar\. Pass the paths.* urls\.$"):
        read(listing)


def test_a_tar_without_samples_adds_none(read):
    tar = tar_bytes(members(3))
    assert read(tar_bytes([]), tar, tar_bytes([("README", b"r" * 9000)])) == samples_of(tar)


def test_a_failing_stage_is_named_or_its_sample_replaced(read, caplog):
    Image.new("L", (2, 2)).save(jpeg := io.BytesIO(), "JPEG")
    tar = tar_bytes([(f"s{number}.jpg", jpeg.getvalue()[: 9 if number == 3 else None]) for number in range(6)])

    def fussy(sample):
        return sample | {"share": 1 / (sample["__key__"] != "s3")}

    for stages, cause in (lambda one: one.decode("pil"), ValueError), (lambda one: one.map(fussy), ZeroDivisionError):
        with pytest.raises(SampleError, match=r"^data: .*sample s3 of .*0\.tar") as caught:
            take(read.loader(tar, stages=stages), 6)
        assert isinstance(caught.value.__cause__, cause)
        with read.loader(stages=stages, count=5, on_error="skip") as loader:
            assert sorted(keys_of(take(loader, 3))) == sorted(["s0", "s1", "s2", "s4", "s5"] * 3)
            assert loader.stats()["data/skipped"] in (2, 3)
    assert "sample s3" in caplog.text


def test_skips_are_logged_sparsely_and_have_a_ceiling(read, caplog):
    limits = Limits(skip_count=40, skip_share=0.1)
    with pytest.raises(SampleError, match=r"41 skips .* ceiling.*skip_count=40"):
        take(read.loader(tar_bytes([*members(9), ("t.jpg", b"")]), fields="jpg", on_error="skip", limits=limits), 9)
    assert 5 < len(caplog.records) < 15


def test_a_source_that_gives_nothing_says_why(read):
    with pytest.raises(SampleError, match="all of its 32 samples were filtered out"):
        read(tar_bytes(members(32)), stages=lambda source: source.select(lambda sample: False))
    with pytest.raises(SampleError, match=r"all of its 32 samples .* no field 'jpg'"):
        read(fields="jpg", on_error="skip")
    rare = read(stages=lambda source: source.select(lambda sample: int(sample["cls"]) % 16 == 0))
    assert [dict(sample)["__key__"] for sample in rare] == ["s000", "s016"]
    with pytest.raises(SampleError, match=r"no (sound )?sample"):
        read(tar_bytes([("README", b"")]))


def test_a_state_follows_moved_shards_and_refuses_changed_ones(read):
    with read.loader(tar_bytes(members(9)), tar_bytes(members(9, "t"))) as loader:
        take(loader, 4)
        state, expected = loader.state_dict(), keys_of(take(loader, 9))
    read.folder = shutil.move(read.folder, read.folder.with_name("moved"))
    with read.loader() as loader:
        loader.load_state_dict(state)
        assert keys_of(take(loader, 9)) == expected
    changed = tar_bytes(members(9, "u"))  # of the same size
    with pytest.raises(StateError, match="'data' is not the data"):
        read.loader(changed).load_state_dict(state)
    assert read() == samples_of(changed, tar_bytes(members(9, "t")))


def test_a_shard_that_changes_during_a_run_is_named(read):
    with read.loader(tar_bytes(members(60))) as loader:
        take(loader, 1)
        (read.folder / "new").write_bytes(tar_bytes(members(60, "t")))
        os.replace(read.folder / "new", read.folder / "0.tar")
        with pytest.raises(StorageError, match=r"0\.tar changed while it was in use"):
            take(loader, 60)


def test_skips_fall_the_same_way_after_a_resume(read):
    damaged = bytearray(tar_bytes([*members(6), ("lone.cls", b"0")]))
    damaged[2 * SAMPLE + 1024] ^= 1
    read.loader(damaged, gzip.compress(tar_bytes(members(6, "t")))[:-1500], b"<html>", on_error="skip")
    options = {"count": 3, "fields": "txt", "on_error": "skip"}
    assert_resumes_at_every_step(lambda: read.loader(**options), 5, view=plain)


@pytest.mark.parametrize("stored", [bytes, gzip.compress])
@pytest.mark.parametrize("last_zeroed", ["s060", "s099"])
@pytest.mark.parametrize("within_payload", [True, False])
def test_zeros_in_place_of_members_are_damage(read, stored, last_zeroed, within_payload):
    texts = [(f"s{n:03}.txt", b"x" * 2000) for n in range(100)]
    whole = tar_bytes(texts, mtime=0)
    start = whole.index(b"s020.txt") + 1000 * within_payload
    stop = whole.index(last_zeroed.encode()) + 512 + 2048
    zeroed = stored(whole[:start] + bytes(stop - start) + whole[stop:])
    with pytest.raises(ShardError, match=r"0\.tar has zeros from byte [\d,]+ on, where members should"):
        read(zeroed)
    sound = [(name, data) for name, data in texts if not "s020" <= name[:4] <= last_zeroed]
    assert read(zeroed, on_error="skip") == samples_of(tar_bytes(sound))


def test_a_long_zeroed_range_is_one_damaged_place(read):
    first, second = tar_bytes(members(5, "a")), tar_bytes(members(5, "b"))
    assert read(gzip.compress(first + bytes(512 * 20_000) + second, 1), on_error="skip") == samples_of(first, second)
    assert read.skipped <= 2  # the next pass may have met it too


@pytest.mark.parametrize("records", [126, 1000, 2048])
def test_the_padding_of_a_large_blocking_factor_is_no_damage(read, records):
    tars = [tar_bytes(members(5, prefix)) for prefix in "ab"]
    assert read(b"".join(tar.ljust(512 * records, b"\0") for tar in tars)) == samples_of(*tars)
