"""The stages that a mix file can give a source, with a field's name where Python has a function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streammix.errors import ConfigError
from streammix.spec.mixfile.keys import STAGES, arguments_in
from streammix.stages.fields import field_in

Stages = dict[str, dict[str, Any]]  # each one's arguments


def take_stages(source: dict[str, Any], place: str) -> Stages:
    """Take them out of a source's table."""
    stages = {}
    for name, table in STAGES.items():
        if name not in source or (name == "shuffle" and isinstance(source[name], bool)):
            continue
        if (given := source.pop(name)) is not False:
            first = {} if given is True else {next(iter(table.keys)): given}
            stages[name] = arguments_in(given if isinstance(given, dict) else first, table, f"{place}.{name}")
    if {"sort_by", "group_by"} <= stages.keys():
        raise ConfigError(f"{place} has sort_by and group_by, but a source has one pool. Leave one out.")
    return stages


def with_stages(source: Any, stages: Stages) -> Any:
    pooled, decode = stages.get("sort_by") or stages.get("group_by"), None
    if "decode" in stages:
        decode = dict(stages["decode"])
        specs = [specs] if isinstance(specs := decode.pop("specs", []), str) else specs
        if pooled and not ("only" in decode or "pack_tokens" in stages):
            # The rest waits in the pool as bytes, so that more samples fit.
            source = source.decode(*specs, only=[field for field, _ in _splits(pooled["field"])], **decode)
        else:
            source, decode = source.decode(*specs, **decode), None
    for name in [name for name in ("pack_tokens", "shuffle") if name in stages]:
        source = getattr(source, name)(**stages[name])
    if pooled and "sort_by" in stages:
        source = source.sort_by(_Length(pooled["field"]), pool=pooled.get("pool"))
    elif pooled:
        source = source.group_by(_Plain(pooled["field"]), pool=pooled.get("pool"))
    if image := stages.get("decode_image"):
        size = _Plain(size) if isinstance(size := image["size"], str) else size
        source = source.decode_image(**image | {"size": size})
    return source if decode is None else source.decode(*specs, **decode)


def _splits(path: str) -> list[tuple[str, list[str]]]:
    """Each way to read "a.b.c" as a field and the keys within it, since a field's own name may have dots."""
    parts = path.split(".")
    return [(field, parts[end:]) for end in range(len(parts), 0, -1) if (field := ".".join(parts[:end]))]


@dataclass(frozen=True)
class _Value:
    path: str

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value, keys = self._field(sample)
        for key in keys:
            if isinstance(value, bytes):
                break
            if not isinstance(value, Mapping) or key not in value:
                found = f"only {list(value)[:20]}" if isinstance(value, Mapping) else f"but {value!r:.40}"
                raise LookupError(f"it has no {key!r} for {self.path!r}, {found}")
            value = value[key]
        if isinstance(value, bytes):
            raise ConfigError(
                f'{self.path!r} is still bytes. Give the source decode = true, or a spec such as "audio".'
            )
        return value

    def _field(self, sample: Mapping[str, Any]) -> tuple[Any, list[str]]:
        *longer, shortest = _splits(self.path)
        field, keys = next((split for split in longer if split[0] in sample), shortest)
        return sample[field_in(sample, field)], keys


class _Length(_Value):
    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value = super().__call__(sample)
        if type(value) is tuple and len(value) == 2 and hasattr(value[0], "shape"):  # audio with its rate
            return value[0].shape[-1] / value[1]
        if shape := getattr(value, "shape", None):
            return shape[-1]  # the axis that Collate pads
        return len(value) if isinstance(value, str | list) else value


class _Plain(_Value):
    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value = super().__call__(sample)
        return value.tolist() if hasattr(value, "tolist") else value  # a row's list of numbers is an array
