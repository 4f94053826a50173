"""All that planning needs to know of a source."""

from typing import Literal

import msgspec

from streammix.integers import Count

# counted: its samples have numbers, from an index or as a dataset's do.
# uncounted: shards without an index.
# stream: an iterable whose items are shared among the lanes by stride.
# private: an iterable that splits itself, so that every lane reads its own in full.
Kind = Literal["counted", "uncounted", "stream", "private"]


class Unevenness(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a source's samples are spread over its bytes. A spread is a standard deviation over the mean."""

    mean_bytes: Count = 0  # stored, of a sample
    density: float = 0  # the spread of the samples for each byte, from one part of the source to another
    displaced: float = 0  # the share of the samples that would have to move for all parts to have the same density
    scatter: Count = 0  # within a part: over so many bytes, chance makes the number of samples vary by its own mean
    shard_samples: float = 0  # the spread of the shards' numbers of samples
    whole_bytes: Count = 0  # the size of the shards that are read from their start, times their part in the source
    sample_size: float = 0  # the spread of the samples' mean size, from one section to another
    is_accepted: bool = False  # by index=False


class SourceInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    fingerprint: str  # equal for the same data, wherever it lies
    computable: bool = False  # counted, and no stage is known to change the number of samples
    samples: Count = 0  # if counted; else a believed number, if any, on which only the epoch's length rests
    shards: Count = 0
    size: Count = 0  # bytes, with each shard rounded up to BLOCK_STEP
    typical: Count = 0  # bytes of memory for each sample; 0 for a source that takes no buffer
    whole: bool = False  # its shards are read front to back
    lazy: bool = False  # its large members stay in the storage, so each sample is read on its own
    bare: bool = False  # an iterable that may or may not split itself
    may_drop: bool = False  # though computable, it has a user's function that could drop a sample by returning None
    unevenness: Unevenness | None = None  # if lanes' shares of a pass may be unfair

    mark: str = ""  # of a list: a digest of a few of its items

    # Of rows. A section is a part that is read from its start, such as a row group.
    density: float = 0  # bytes of memory for each stored byte; 0 in a tar, where they are the same
    section: Count = 0  # if uncounted: the stored bytes of one
    sections: Count = 0  # if counted: their number

    # Of a joined source, in bytes of memory.
    added: Count = 0  # what the sidecars add to each sample
    sidecar: Count = 0  # what the sidecars of one shard take

    def stored_bytes(self, memory: int) -> int:
        """The bytes of the shards that take so much memory."""
        if not self.density:
            return memory
        return max(1, int(memory / self.density))
