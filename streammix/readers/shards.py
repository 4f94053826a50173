"""Choose the reader of a lane's windows."""

from streammix.catalog.shardset import ShardSet
from streammix.plan.layout import Layout
from streammix.readers.counted import CountedReader
from streammix.readers.crew import Crew
from streammix.readers.uncounted import UncountedReader
from streammix.readers.windows import WindowReader
from streammix.storage.store import Store


def open_windows(shards: ShardSet, store: Store, crew: Crew, seed: int, layout: Layout, shuffle: bool) -> WindowReader:
    """One lane's reader. It holds nothing that closing the store and dropping it does not release."""
    kind = CountedReader if layout.kind == "counted" else UncountedReader
    return kind(shards, store, crew, seed, layout, shuffle)
