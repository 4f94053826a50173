"""Stream WebDataset tar shards into PyTorch, mixed at exact per-batch counts.

The names in `__all__`, the classes in `streammix.errors` and `streammix.integrations.transformers.MixTrainer` are
public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streammix.batching.collate import Collate
    from streammix.errors import StreamMixError
    from streammix.loader import Loader
    from streammix.mapstyle.dataset import TupleIndexDataset
    from streammix.mapstyle.sampler import FixedCountSampler
    from streammix.media.images.shapes import image_shape
    from streammix.mix import Mix
    from streammix.mixing.balancing import balance
    from streammix.mixing.weights import Schedule
    from streammix.service.client import RemoteMix
    from streammix.settings import Cache, Limits
    from streammix.sources.indexed import IndexedShards
    from streammix.sources.indexed_dataset import Indexed
    from streammix.sources.shards import Shards
    from streammix.sources.stream import Stream
    from streammix.sources.tokens import Tokens

__all__ = [
    "Cache",
    "Collate",
    "FixedCountSampler",
    "Indexed",
    "IndexedShards",
    "Limits",
    "Loader",
    "Mix",
    "RemoteMix",
    "Schedule",
    "Shards",
    "Stream",
    "StreamMixError",
    "Tokens",
    "TupleIndexDataset",
    "balance",
    "image_shape",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "Cache": "settings",
    "Collate": "batching.collate",
    "FixedCountSampler": "mapstyle.sampler",
    "Indexed": "sources.indexed_dataset",
    "IndexedShards": "sources.indexed",
    "Limits": "settings",
    "Loader": "loader",
    "Mix": "mix",
    "RemoteMix": "service.client",
    "Schedule": "mixing.weights",
    "Shards": "sources.shards",
    "Stream": "sources.stream",
    "StreamMixError": "errors",
    "Tokens": "sources.tokens",
    "TupleIndexDataset": "mapstyle.dataset",
    "balance": "mixing.balancing",
    "image_shape": "media.images.shapes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streammix' has no attribute {name!r}")
    return getattr(import_module(f"streammix.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
