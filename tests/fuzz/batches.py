"""The fuzz target for the service's compact form."""

import io
from contextlib import suppress
from datetime import date
from decimal import Decimal

import numpy as np
import torch
from xxhash import xxh3_64_digest

from streammix.batching.raw_batch import RawBatch
from streammix.errors import StreamMixError
from streammix.order.cursor import Cursor
from streammix.service import compact
from streammix.service.protocol import Failure
from streammix.stages.ledger import Skip, Tally

BATCH = 7


class Received(io.BytesIO):
    def read(self, size):
        if len(data := super().read(size)) < size:
            raise ConnectionError("cut short")
        return data

    def read_into(self, room):
        room[:] = self.read(len(room))


def drawn_of(**samples):
    names = {name: (["u"] * len(group), list(range(len(group)))) for name, group in samples.items()}
    skips = [Skip("a", None, "caf\udce9", "why")]
    return RawBatch(
        samples, {"a": Cursor(served=3, outputs=(1,))}, {"a": Tally(1, seconds={"read": 0.5})}, names, skips
    )


def sent(drawn):
    return b"".join(compact.write_batch(BATCH, drawn))


def received(data, most=10**8):
    return compact.read_batch(Received(data), BATCH, most)


def spelled_out(value):
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.numel() and value.flatten().view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, spelled_out(item)) for key, item in value.items()]
    return (type(value), list(map(spelled_out, value))) if isinstance(value, list | tuple) else repr(value)


def _with_sound_checksums(data: bytes) -> bytes:
    """A kind, the size of the buffers in two bytes, the head and the buffers. No mutated frame would pass otherwise."""
    cut = max(6, len(data) - int.from_bytes(data[4:6]))
    head, buffers = data[6:cut], data[cut:]
    prefix = compact.PREFIX.pack(data[:4], len(head), len(buffers), xxh3_64_digest(head))
    return prefix + xxh3_64_digest(prefix) + head + buffers + xxh3_64_digest(buffers)


def check_batches(data: bytes) -> None:
    """A frame gives an error of ours, or a batch that agrees with itself and is no larger than the frame allows."""
    for answer in data, _with_sound_checksums(data):
        with suppress(ConnectionError, StreamMixError):
            drawn = received(answer, 1 << 20)
            assert sum(map(len, drawn.samples.values())) <= len(answer)
            assert all(0 < len(group) == len(drawn.names[name][1]) for name, group in drawn.samples.items())


def batches_seeds() -> list[bytes]:
    batches = [
        drawn_of(a=[{"__key__": "k", "txt": b"x", "n": 1.5}] * 2, b=[{"__key__": "l", "txt": b"", "n": None}]),
        drawn_of(a=[(torch.ones(2, 2), np.int8(1))] * 2, b=[(torch.ones(0), np.int8(2)), (torch.ones(1), np.int8(3))]),
        drawn_of(a=[np.zeros(2, ">i2"), np.zeros((), "f4"), torch.ones(1, dtype=torch.bfloat16), np.array(["ab"])]),
        drawn_of(a=[[1, [2]], [], (), {}, 2**70, date(2020, 1, 1), Decimal(1), [[[[[[[[{"a": 1}]]]]]]]]]),
        drawn_of(a=[bytes(1 << 14)]),
        drawn_of(),
    ]
    frames = [*map(sent, batches), b"".join(compact.write_failure(Failure("SampleError", "bad", ("u", "k", "a"))))]
    start, end = compact.PREFIX.size + compact.CHECKSUM_BYTES, -compact.CHECKSUM_BYTES
    bare = [frame[:4] + compact.PREFIX.unpack_from(frame)[2].to_bytes(2) + frame[start:end] for frame in frames]
    return [*bare, b"".join(compact.WAIT) + frames[0]]
