"""Make the sources that a mix file describes, with their joins and stages.

A file names a field where Python would pass a function: `sort_by = "json.seconds"` becomes
`sort_by(lambda sample: sample["json"]["seconds"])`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streammix.errors import ConfigError, placed
from streammix.fields import field_in, lowercase_names
from streammix.media.video.timing import NAMED_STARTS
from streammix.sources.shards import Shards
from streammix.sources.streamed import Streamed
from streammix.sources.tokens import Tokens
from streammix.spec.mixfile import MixFile
from streammix.spec.mixfile.checking import nearest
from streammix.spec.mixfile.stage_tables import StageTables

StageFns = Mapping[str, Callable[[Any], Any]]


def open_sources(mix_file: MixFile, stages: StageFns | None) -> dict[str, Any]:
    """All of the file's sources, each passed through its function in `stages`."""
    if not isinstance(stages, Mapping | None) or not all(map(callable, (stages or {}).values())):
        raise ConfigError(f"stages must be a dict of source name to function, but is {stages!r:.80}.")
    stages = stages or {}
    for name in stages:
        if name not in mix_file.sources:
            raise ConfigError(f"stages names {name!r}, which is not a source. {nearest(str(name), mix_file.sources)}")

    sources = {}
    for name in mix_file.sources:
        source = open_source(mix_file, name)
        if name in stages:
            source = stages[name](source)
        if source is None:
            raise ConfigError(f"stages[{name!r}] returned None. It must return the source with its stages added.")
        sources[name] = source
    return sources


def open_source(mix_file: MixFile, name: str, **overrides: Any) -> Streamed:
    """`overrides` are arguments of `Shards`, which win over the file's. They do not concern `Tokens`."""
    with placed(name):
        stages = mix_file.stages.get(name, {})
        if name in mix_file.token_sources:
            return _with_stages(_split_tokens(Tokens(**mix_file.sources[name]), stages.get("split")), stages)
        source = Shards(**mix_file.sources[name] | overrides)
        for join in mix_file.joins.get(name, ()):
            source = source.join(Shards(**join.sidecars), on=join.on, missing=join.missing)
        if "split" in stages:
            source = source.split(**stages["split"])
        return _with_stages(source, stages)


def _split_tokens(tokens: Tokens, split: Mapping[str, Any] | None) -> Tokens:
    if split is None:
        return tokens
    if "by" in split:
        raise ConfigError("Token files are split by the place of their rows, so split takes no by. Leave it out.")
    return tokens.split(**split)


def _with_stages(source: Streamed, stages: StageTables) -> Streamed:
    """The stages run in this order, whatever their order in the file."""
    pooled = stages.get("sort_by") or stages.get("group_by")
    decode = stages.get("decode")
    decode_after_pool = None
    fetches = stages.get("fetch", [])
    if decode is not None:
        if pooled and "only" not in decode and "pack_tokens" not in stages:
            # The other fields wait in the pool as bytes, so that more samples fit.
            decode_after_pool = decode
            decode = decode | {"only": [field for field, _ in _readings(pooled["field"])]}
        needed_now = [fetch for fetch in fetches if _decodes(decode, fetch["field"])]
        fetches = [fetch for fetch in fetches if fetch not in needed_now]  # the others wait in the pool as paths
        for arguments in needed_now:
            source = source.fetch(**arguments)
        source = _decoded(source, **decode)

    if "pack_tokens" in stages:
        source = source.pack_tokens(**stages["pack_tokens"])
    if "shuffle" in stages:
        source = source.shuffle(**stages["shuffle"])
    if pooled and "sort_by" in stages:
        source = source.sort_by(_Length(pooled["field"]), pool=pooled.get("pool"))
    elif pooled:
        source = source.group_by(_Plain(pooled["field"]), pool=pooled.get("pool"))
    for arguments in fetches:
        source = source.fetch(**arguments)
    for arguments in stages.get("decode_image", ()):
        source = _with_image_decoded(source, **arguments)
    for arguments in stages.get("decode_video", ()):
        source = _with_video_decoded(source, **arguments)
    if decode_after_pool is not None:
        source = _decoded(source, **decode_after_pool)
    return source


def _decodes(decode: Mapping[str, Any], field: str) -> bool:
    """Whether a `decode` table takes this field."""
    if "only" not in decode:
        return True
    return not lowercase_names(decode["only"]).isdisjoint(lowercase_names(field))


def _decoded(source: Streamed, specs: Any = (), **options: Any) -> Streamed:
    if isinstance(specs, str):
        specs = [specs]
    return source.decode(*specs, **options)


def _with_image_decoded(source: Streamed, size: Any = None, **options: Any) -> Streamed:
    if isinstance(size, str):
        size = _Plain(size)
    return source.decode_image(size=size, **options)


def _with_video_decoded(source: Streamed, size: Any, start: Any = "first", **options: Any) -> Streamed:
    if isinstance(size, str):
        size = _Plain(size)
    if start not in NAMED_STARTS:
        start = _Plain(start)
    return source.decode_video(size=size, start=start, **options)


def _readings(path: str) -> list[tuple[str, list[str]]]:
    """Each way to read a path as a field and the keys within it, since a field's own name may have dots.

    >>> _readings("meta.json.width")
    [('meta.json.width', []), ('meta.json', ['width']), ('meta', ['json', 'width'])]
    """
    parts = path.split(".")
    readings = [(".".join(parts[:end]), parts[end:]) for end in range(len(parts), 0, -1)]
    return [(field, keys) for field, keys in readings if field]


@dataclass(frozen=True)
class _Value:
    """A function that gives what a sample holds at `path`."""

    path: str

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value, keys = self._field(sample)
        for key in keys:
            if isinstance(value, bytes):
                break
            if not isinstance(value, Mapping):
                raise LookupError(f"it has no {key!r} for {self.path!r}, but {value!r:.40}")
            if key not in value:
                raise LookupError(f"it has no {key!r} for {self.path!r}, only {list(value)[:20]}")
            value = value[key]
        if isinstance(value, bytes):
            raise ConfigError(
                f'{self.path!r} is still bytes. Give the source decode = true, or a spec such as "audio".'
            )
        return value

    def _field(self, sample: Mapping[str, Any]) -> tuple[Any, list[str]]:
        """The longest field that the path begins with, and the keys that are left."""
        *longer, shortest = _readings(self.path)
        field, keys = next((reading for reading in longer if reading[0] in sample), shortest)
        return sample[field_in(sample, field)], keys


class _Length(_Value):
    """The value's length: a sound's seconds, an array's last axis, the `len` of a text or list, or a number itself."""

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value = super().__call__(sample)
        is_audio_with_rate = type(value) is tuple and len(value) == 2 and hasattr(value[0], "shape")
        if is_audio_with_rate:
            return value[0].shape[-1] / value[1]
        shape = getattr(value, "shape", None)
        if shape:
            return shape[-1]  # the axis that Collate pads
        if isinstance(value, str | list):
            return len(value)
        return value


class _Plain(_Value):
    """The value in Python's own types. A row's list of numbers is an array otherwise."""

    def __call__(self, sample: Mapping[str, Any]) -> Any:
        value = super().__call__(sample)
        if hasattr(value, "tolist"):
            return value.tolist()
        return value
