"""A load's samples in serving order, from which a feed takes a few at a time."""

from itertools import chain
from typing import Protocol

import numpy as np

from streammix.formats.protocol import Offsets, Sample
from streammix.integers import Numbers
from streammix.storage.arena import ArenaBuffer


class SampleBuffer(Protocol):
    def __len__(self) -> int: ...

    def take(self, most: int) -> list[Sample]: ...

    def heads(self) -> list[Sample]:
        """For each sample a dict with at least its `__key__` and `__url__`. What is put there is served with it."""


class Listed:
    """Samples that are made already. Taking them lets go of them."""

    def __init__(self, samples: list[Sample], has_views: bool = False) -> None:
        self._samples = samples[::-1]
        self._has_views = has_views

    def __len__(self) -> int:
        return len(self._samples)

    def heads(self) -> list[Sample]:
        return self._samples

    def take(self, most: int) -> list[Sample]:
        taken = self._samples[: -most - 1 : -1]
        del self._samples[-most:]
        for sample in taken if self._has_views else ():
            for field, value in sample.items():
                if type(value) is memoryview:
                    sample[field] = value.tobytes()
        return taken


class Tabled:
    """Samples that are made from a buffer's bytes as they are taken. All the offsets must have the same fields."""

    def __init__(
        self, parts: list[list[Sample] | Offsets], chosen: Numbers, buffer: ArenaBuffer, fields: list[str]
    ) -> None:
        self._buffer, self._fields = buffer, fields
        self._origins: list[str | list[Sample]] = [part.url if isinstance(part, Offsets) else part for part in parts]
        self._keys = list(chain.from_iterable(p.keys if isinstance(p, Offsets) else [""] * len(p) for p in parts))
        sizes = [count_of(part) for part in parts]
        self._firsts = np.cumsum([0, *sizes]).tolist()
        ranges = [p.ranges if isinstance(p, Offsets) else np.zeros((len(p), 2 * len(fields)), np.int64) for p in parts]
        owners = np.repeat(np.arange(len(parts)), sizes)
        self._table = np.column_stack([chosen, owners[chosen], np.concatenate(ranges)[chosen]])
        self._all_offsets = all(isinstance(part, Offsets) for part in parts)
        self._made: Listed | None = None  # the heads, once they were asked for

    def __len__(self) -> int:
        return len(self._table)

    def heads(self) -> list[Sample]:
        if self._made is None:
            self._made = Listed([self._head(place, owner) for place, owner in self._table[:, :2].tolist()])
        return self._made.heads()

    def _head(self, place: int, owner: int) -> Sample:
        if isinstance(origin := self._origins[owner], str):
            return {"__key__": self._keys[place], "__url__": origin}
        return dict(origin[place - self._firsts[owner]])

    def take(self, most: int) -> list[Sample]:
        places, owners, *ranges = self._table[:most].T.tolist()
        self._table, memory, keys = self._table[most:], self._buffer.memory, self._keys
        origins = [self._origins[owner] for owner in owners]
        samples: list[Sample] = [{"__key__": keys[at], "__url__": url} for at, url in zip(places, origins, strict=True)]
        for field, starts, stops in zip(self._fields, ranges[::2], ranges[1::2], strict=True):
            for sample, start, stop in zip(samples, starts, stops, strict=True):
                sample[field] = memory[start:stop]
        for number, origin in enumerate(() if self._all_offsets else origins):
            if not isinstance(origin, str):  # a made sample; a copy, since stages may add much to it
                samples[number] = self._head(places[number], owners[number])
        for sample, head in zip(samples, self._made.take(most), strict=True) if self._made else ():
            sample.update(head)
        return samples


def count_of(part: list[Sample] | Offsets) -> int:
    return len(part.keys if isinstance(part, Offsets) else part)


def sample_buffer_of(parts: list[list[Sample] | Offsets], chosen: Numbers, buffer: ArenaBuffer | None) -> SampleBuffer:
    """The `chosen` of the parts' samples, numbered end to end."""
    fields = next((part.fields for part in parts if isinstance(part, Offsets)), None)
    if fields is None or buffer is None:
        samples = list(chain.from_iterable(part for part in parts if isinstance(part, list)))
        return Listed([samples[place] for place in chosen.tolist()])

    def made(offsets: Offsets) -> list[Sample]:
        return Tabled([offsets], np.arange(len(offsets.keys)), buffer, offsets.fields).take(len(offsets.keys))

    alike = [made(part) if isinstance(part, Offsets) and part.fields != fields else part for part in parts]
    return Tabled(alike, chosen, buffer, fields)
