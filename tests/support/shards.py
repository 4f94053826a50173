"""Small shards for tests."""

import io
import json
import random
import tarfile
from pathlib import Path

from xopen import xopen


def tar_bytes(members, format=tarfile.PAX_FORMAT, mtime=1.5):
    """A tar of `(name, data)` pairs. A member may also be a TarInfo without data. A float mtime gives pax headers."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=format, errors="surrogateescape") as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), mtime
            tar.addfile(info, io.BytesIO(member[1]))
    return packed.getvalue()


def write_source(folder, sizes, *, payload=(20, 900), compress=None, name=None):
    """One shard for each of `sizes` samples, with the fields `cls` (the shard's number) and `txt`. Returns the keys.

    `compress` is a format for all shards ("gz", "bz2", "xz", "zst"), or a list with one or None for each.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    name, keys = name or folder.name, []
    rng = random.Random(name)
    for shard, size in enumerate(sizes):
        members = []
        for number in range(size):
            keys.append(key := f"{name}-{shard:03}-{number:05}")
            text = rng.randbytes(rng.randint(*payload) // 2).hex().encode()
            members += [(f"{key}.cls", b"%d" % shard), (f"{key}.txt", text)]
        format = compress[shard] if isinstance(compress, list) else compress
        with xopen(folder / f"{shard:03}.tar", "wb", format=format, threads=0) as file:
            file.write(tar_bytes(members))
    return keys


def write_rows(folder, files, suffix, **options):
    """One file for each list of rows: Parquet, with pyarrow's `options`, or JSON Lines compressed as `suffix` says."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}{suffix}" for number in range(len(files))]
    for path, rows in zip(paths, files, strict=True):
        if suffix == ".parquet":
            import pyarrow.parquet

            schema = pyarrow.Table.from_pylist(rows or max(files, key=len)).schema
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path, **options)
        else:
            with xopen(path, "wb", threads=0) as file:
                file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return paths


def sparse_tar(path, members):
    """A member is a name and a size. Its payload is nearly all zeros, which take no space on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        for name, size in members:
            info = tarfile.TarInfo(name)
            info.size = size
            file.write(info.tobuf(tarfile.USTAR_FORMAT))
            end = file.tell() + size + -size % 512
            file.write(b"x")
            file.seek(end)
        file.write(bytes(1024))
    return path


def as_if_large(source):
    """Has a mix take these few kilobytes of shards for too many to be counted without a reason."""
    from streammix.sources.staged import source_of

    source_of(source).data.shards.bulk = 10**9
    return source
