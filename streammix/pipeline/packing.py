"""Join documents of tokens into rows of one length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from streammix.pipeline.fields import field_in
from streammix.plan.order import Numbers


class Document(NamedTuple):
    tokens: Numbers
    origin: dict[str, Any]  # `__key__` and the like


@dataclass(frozen=True)
class Packing:
    length: int
    field: str
    separator: int | None

    def document(self, sample: dict[str, Any]) -> Document | None:
        value = sample[field_in(sample, self.field)]
        tokens = np.asarray(value)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(f"{self.field!r} must be a flat sequence of integers, not {value!r:.40}; decode it first")
        if not tokens.size:
            return None
        tokens = (
            tokens.astype(np.int64) if self.separator is None else np.append(tokens.astype(np.int64), self.separator)
        )
        return Document(tokens, {key: sample[key] for key in ("__key__", "__url__", "__source__") if key in sample})


class Packer:
    """Holds the one document that is partly packed. `next_document` gives a document and the tokens to pass over."""

    def __init__(self, packing: Packing, next_document: Callable[[], tuple[Document, int] | None]) -> None:
        self._packing = packing
        self._next_document = next_document
        self._open: Document | None = None
        self.packed = 0  # tokens of the open document
        self.documents = self.rows = 0

    def row(self) -> dict[str, Any] | None:
        """None once the documents have run out."""
        room, parts, origin = self._packing.length, [], None
        while room:
            if self._open is None:
                if (following := self._next_document()) is None:
                    return None
                self._open, self.packed = following
                self.documents += 1
            origin = self._open.origin if origin is None else origin
            parts.append(self._open.tokens[self.packed : self.packed + room])
            room -= len(parts[-1])
            self.packed += len(parts[-1])
            if self.packed >= len(self._open.tokens):
                self._open, self.packed = None, 0
        self.rows += 1
        sizes = [len(part) for part in parts]
        return (origin or {}) | {
            self._packing.field: torch.from_numpy(np.concatenate(parts)),
            "document_ids": torch.from_numpy(np.repeat(np.arange(len(parts)), sizes)),
            "position_ids": torch.from_numpy(np.concatenate([np.arange(size) for size in sizes])),
        }
