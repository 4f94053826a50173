"""Each writer's token files, and the files and types that are refused."""

import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
import torch

from streammix import Tokens
from streammix.errors import ConfigError, ShardError
from tests.support.tokens import WRITERS, bare, datatrove, llmc, megatron, numpy_save, some_tokens, write_tokens


def rows_of(source):
    return [row["input_ids"].tolist() for row in source]


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_each_layout_gives_its_tokens_and_no_file_beside_them(tmp_path, layout, pattern):
    writer, dtype = WRITERS[layout]
    files = write_tokens(tmp_path, [801, 400], writer)
    (tmp_path / "LICENSE").write_text("no tokens")
    source = Tokens(tmp_path / pattern, 8, dtype=dtype, shuffle=False)
    assert rows_of(source) == [tokens[at : at + 8] for tokens in files.values() for at in range(0, len(tokens) - 7, 8)]
    assert next(iter(source))["input_ids"].dtype == torch.int64


@pytest.mark.parametrize("name", ["0.bin", "0.npy", "0.ds"])
def test_a_width_that_nothing_states_must_be_given(tmp_path, name):
    path = bare(tmp_path / name, some_tokens(80))
    with pytest.raises(ConfigError, match="Pass the dtype"):
        Tokens(path, 8)
    assert {Tokens(path, 8, dtype=dtype).count() for dtype in ("uint16", np.uint16, torch.uint16)} == {10}


@pytest.mark.parametrize("writer", [megatron, llmc, datatrove, numpy_save])
def test_a_dtype_or_a_size_that_contradicts_the_header_is_refused(tmp_path, writer):
    path = writer(tmp_path / "0", some_tokens(800))
    assert Tokens(path, 8, dtype="uint16").count() == 100
    with pytest.raises(ConfigError, match=r"dtype is uint32, but .* holds uint16"):
        Tokens(path, 8, dtype="uint32")
    whole = path.read_bytes()
    for data, how in [(whole[:-16], "shorter"), (whole + bytes(16), "longer")]:
        path.write_bytes(data)
        with pytest.raises(ShardError, match=f"is {how} than its"):
            Tokens(path, 8)


@pytest.mark.parametrize(
    ("stored", "vocabulary", "given"),
    [
        ("uint32", 50_000, "uint16"),
        ("uint32", 262_208, "uint16"),
        ("uint32", 256, "uint16"),
        ("uint16", 50_000, "uint32"),
        ("uint16", 50_000, "int32"),
        ("uint16", 256, "uint32"),
        ("uint16", 50_000, "int16"),
        ("uint16", 50_000, "int64"),
        ("uint32", 128_000, "int64"),
        ("int64", 50_000, "uint16"),
        ("int64", 128_000, "uint32"),
    ],
)
def test_a_dtype_that_contradicts_the_look_of_the_values_is_refused_with_the_right_one(
    tmp_path, stored, vocabulary, given
):
    path = bare(tmp_path / "0.bin", some_tokens(800, vocabulary=vocabulary), stored)
    with pytest.raises(ConfigError, match=f'look like "{stored}"'):
        Tokens(path, 8, dtype=given)
    assert Tokens(path, 8, dtype=stored).count() == 100


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_zeros_and_counting_tokens_pass_in_any_width(tmp_path, dtype):
    for tokens in (np.zeros(800), np.arange(800), np.arange(800) + 5_000_000, np.arange(800) % 3):
        assert Tokens(bare(tmp_path / "0.bin", tokens, dtype), 8, dtype=dtype).count() == 100


def in_padded_rows(tokens, filler):
    return np.where(np.arange(len(tokens)) % 200 < 40, tokens, filler)


@pytest.mark.parametrize(
    ("tokens", "stored"),
    [
        (in_padded_rows(some_tokens(4000), 0), "uint32"),
        (in_padded_rows(some_tokens(4000), 1), "uint16"),
        (in_padded_rows(some_tokens(4000), 50_256), "int64"),
        (some_tokens(4000, vocabulary=4), "uint32"),
        (some_tokens(4000, vocabulary=4), "uint16"),
        (some_tokens(4000, vocabulary=1_000_000), "uint32"),
        (some_tokens(4000, vocabulary=96) + 32, "uint8"),
    ],
)
def test_padding_bytes_and_odd_vocabularies_pass_only_in_their_own_width(tmp_path, tokens, stored):
    path = bare(tmp_path / "0.bin", tokens, stored)
    assert Tokens(path, 8, dtype=stored).count() == 500
    for given in {"uint16", "uint32", "int64"} - {stored}:
        with pytest.raises(ConfigError, match=f'look like "{stored}"'):
            Tokens(path, 8, dtype=given)


def test_labels_that_are_left_out_and_the_bytes_of_web_pages_are_sound(tmp_path):
    labels = in_padded_rows(some_tokens(800), -100)
    for dtype in ("int32", "int64"):
        assert rows_of(Tokens(bare(tmp_path / "0.bin", labels, dtype), 800, dtype=dtype)) == [labels.tolist()]
    (tmp_path / "0.bin").write_bytes(b"<html><p>Some words.</html>" * 40_000)
    assert Tokens(tmp_path / "0.bin", 27, dtype="uint8").count() == 40_000


def test_an_array_in_a_container_is_refused(tmp_path):
    tokens = some_tokens(800)
    table = pa.table({"ids": tokens})
    torch.save(torch.from_numpy(tokens), tmp_path / "torch.bin")
    (tmp_path / "pickle.bin").write_bytes(pickle.dumps(tokens))
    (tmp_path / "safetensors.bin").write_bytes(struct.pack("<Q", 8) + b'{"a":{}}' + tokens.tobytes())
    for name, new in [("file", pa.ipc.new_file), ("stream", pa.ipc.new_stream)]:
        with new(str(tmp_path / f"{name}.bin"), table.schema) as writer:
            writer.write_table(table)
    for path in tmp_path.iterdir():
        with pytest.raises(ConfigError, match="whose bookkeeping"):
            Tokens(path, 8, dtype="int64")


def test_a_size_that_is_no_multiple_of_the_width_is_refused_in_any_file(tmp_path):
    for number in range(40):
        bare(tmp_path / f"{number:02}.bin", some_tokens(80))
    (tmp_path / "01.bin").write_bytes(bytes(161))
    with pytest.raises(ShardError, match=r"01.bin has 161 bytes"):
        Tokens(tmp_path, 8, dtype="uint16")


def test_a_file_that_was_not_looked_into_at_first_is_checked_before_it_is_served(tmp_path):
    write_tokens(tmp_path, [80] * 40)
    megatron(tmp_path / "038", some_tokens(80), "int32")
    source = Tokens(tmp_path, 8)
    with pytest.raises(ConfigError, match=r"038.bin is bare int32, and .* is bare uint16"):
        next(iter(source))
    megatron(tmp_path / "038", some_tokens(800)).write_bytes(bytes(320))
    source = Tokens(tmp_path, 8)
    with pytest.raises(ShardError, match=r"038.bin is shorter than its .idx says"):
        next(iter(source))


def test_a_file_that_is_cut_to_less_than_a_row_is_refused_at_once(tmp_path):
    write_tokens(tmp_path, [80] * 40)
    (tmp_path / "038.bin").write_bytes(b"")
    with pytest.raises(ShardError, match=r"038.bin is shorter than its .idx says"):
        Tokens(tmp_path, 8)


def test_what_holds_no_flat_tokens_is_refused(tmp_path):
    megatron(tmp_path / "a", some_tokens(800))
    (tmp_path / "renamed.bin").write_bytes((tmp_path / "a.idx").read_bytes())
    megatron(tmp_path / "floats", some_tokens(800), "float32")
    megatron(tmp_path / "cut", some_tokens(800))
    (tmp_path / "cut.idx").write_bytes((tmp_path / "cut.idx").read_bytes()[:40])
    numpy_save(tmp_path / "table", np.zeros((10, 8)))
    (tmp_path / "damaged.npy").write_bytes((tmp_path / "table.npy").read_bytes()[:30])
    bare(tmp_path / "empty.bin", [])
    for name in ("a.bin.gz", "a.tar"):
        bare(tmp_path / name, some_tokens(800))
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1")
    refusals = {
        "pointer.bin": "Git LFS pointer",
        "a.idx": "names no token file",
        "*.idx": "names no token file",
        "renamed.bin": "Megatron's index",
        "floats.bin": "tokens are integers",
        "cut.bin": "cut or damaged",
        "table.npy": "has one axis",
        "damaged.npy": "header .* is damaged",
        "empty.bin": "no token",
        "a.bin.gz": "is compressed",
        "a.tar": "Read that with Shards",
        "a.*": "several kinds",
    }
    for name, message in refusals.items():
        with pytest.raises((ConfigError, ShardError), match=message):
            Tokens(tmp_path / name, 8, dtype=None if name == "floats.bin" else "uint16")


def test_a_folder_that_could_mean_several_things_is_refused_with_patterns(tmp_path):
    megatron(tmp_path / "train", some_tokens(800))
    megatron(tmp_path / "val", some_tokens(80))
    with pytest.raises(ConfigError, match=r"train[^ ]*\.bin' for train"):
        Tokens(tmp_path, 8)
    megatron(tmp_path / "more/train", some_tokens(80))
    with pytest.raises(ConfigError, match=r"/\*\*/\*\.bin' for all"):
        Tokens(tmp_path, 8)
    assert Tokens(tmp_path / "**/*.bin", 8).count() == 120


def test_a_length_that_leaves_out_over_a_hundredth_is_refused(tmp_path):
    write_tokens(tmp_path, [1010, 1010])
    assert Tokens(tmp_path, 100).count() == 20
    with pytest.raises(ConfigError, match=r"leave out 2\.0%"):
        Tokens(tmp_path, 99)
