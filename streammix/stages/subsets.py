"""The filters that look at only a part of a sample: `split`, and `select` with `reads=`."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self
from urllib.parse import unquote

from streammix.catalog.sidecars import key_text
from streammix.errors import ConfigError
from streammix.fields import checked_dict, field_in
from streammix.stages.stage import Stage


def hash_of(text: str) -> float:
    """A number from 0 up to 1. Users' held-out sets rest on it, so it must never change.

    >>> round(hash_of("a17"), 4)
    0.3256
    """
    digest = hashlib.blake2b(text.encode("utf-8", "surrogateescape"), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> 11) / 2**53  # as many bits as a float holds


@dataclass(frozen=True)
class Split:
    """The samples whose hash is at least `start`, and less than `stop`."""

    start: float
    stop: float

    @classmethod
    def of(cls, start: Any, stop: Any) -> Self:
        are_numbers = all(isinstance(border, Real) and not isinstance(border, bool) for border in (start, stop))
        if not are_numbers or not 0 <= start < stop <= 1:
            raise ConfigError(
                f"split takes two fractions with 0 <= start < stop <= 1, but got {start!r:.40} and {stop!r:.40}. "
                "For the last hundredth, write split(0.99, 1)."
            )
        return cls(float(start), float(stop))

    @property
    def fraction(self) -> float:
        return self.stop - self.start

    def stage(self, by: str | None, has_rows: bool) -> Stage:
        if by is None:
            has_key = self._has_row if has_rows else self._has_key
            return Stage("split", has_key, "filter", reads=(), takes_stored_key=True)
        if not isinstance(by, str) or not by:
            raise ConfigError(f'by must be the name of one field, such as "speaker", but is {by!r:.80}.')
        if by == "__url__" or (by == "__key__" and has_rows):
            raise ConfigError(
                f"split cannot go by {by!r}, which changes when files are moved or added, so held-out samples would "
                "leak into training. Leave by= out, or name another field."
            )
        return Stage("split", partial(self._has_field, by), "filter", reads=(by,))

    def _has_key(self, key: str | int) -> bool:
        return self.start <= hash_of(str(key)) < self.stop

    def _has_row(self, key: str) -> bool:
        """A row's key begins below the files' common folder, and that moves up when a sibling folder is added.

        A link spells the file `a b.parquet` as `a%20b.parquet`, and that file in turn as `a%2520b.parquet`.
        """
        while "%" in key and (decoded := unquote(key, errors="surrogateescape")) != key:
            key = decoded
        return self._has_key(key.rpartition("/")[2])

    def _has_field(self, by: str, sample: Mapping[str, Any]) -> bool:
        value = sample[field_in(sample, by)]
        text = key_text(value)
        if text is None:
            raise TypeError(f"split goes by text or a whole number, but its field {by!r} is {value!r:.80}")
        return self._has_key(text)


def reading_only(stage: Stage, reads: str | Iterable[str]) -> Stage:
    """A `select` stage whose function is given only these fields, and `__key__`."""
    spelled = [reads] if isinstance(reads, str) or not isinstance(reads, Iterable) else list(reads)
    if not all(isinstance(name, str) and name for name in spelled):
        raise ConfigError(f'reads takes field names, as in reads=["score"], but got {reads!r:.80}.')
    names = tuple(dict.fromkeys(["__key__", *(name for choice in spelled for name in choice.split(";"))]))
    return replace(stage, function=partial(_call_with_fields, stage.function, names), reads=names)


def _call_with_fields(keep: Callable[..., object], names: tuple[str, ...], sample: Any, *rng: Any) -> object:
    return keep(_NamedFields(checked_dict(sample), names), *rng)


class _NamedFields(dict[str, Any]):
    """Asking for another field is an error, since `get` would otherwise say of every sample that it lacks it."""

    def __init__(self, sample: Mapping[str, Any], names: tuple[str, ...]) -> None:
        super().__init__({name: sample[name] for name in names if name in sample})
        self._names = names

    def __missing__(self, name: str) -> Any:
        self._check_named(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        self._check_named(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._check_named(name)
        return super().get(name, default)

    def _check_named(self, name: object) -> None:
        if name not in self._names:
            raise ConfigError(f"select looks at {name!r}, but is given only {list(self._names)}. Add it to reads=.")
